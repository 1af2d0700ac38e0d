"""What goes into a checkpoint, and how it comes back. `xaccel.storage` has the files."""
