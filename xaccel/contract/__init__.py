"""What the core and a backend agree on: the engine, tensor operations and capabilities."""
