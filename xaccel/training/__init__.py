"""The epoch loop. It drives a backend's `Engine`, and never looks inside a tensor."""
