"""torch.optim and the vendors' optimizers."""
