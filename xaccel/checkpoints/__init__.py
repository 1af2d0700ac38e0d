"""What goes into a checkpoint, and how it comes back. `files/` has the format on disk."""
