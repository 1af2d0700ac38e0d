"""The process groups, the network that they use, and messages between the hosts."""
