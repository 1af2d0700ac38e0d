"""`compile="update"`: forward, backward, clipping, the optimizer and the metrics as one graph.

In `update`, torch.compile captures the step, and guards it against changes in Python. `graph` is
the rest of the update, on the optimizers' own `state`. `program` traces the two together and
compiles them, and `cuda_graph` may replay the result.
"""
