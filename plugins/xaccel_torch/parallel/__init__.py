"""How the ranks' gradients and tensors are combined."""
