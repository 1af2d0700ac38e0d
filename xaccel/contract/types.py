"""Names for the things whose real types only a framework or a user knows."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Union

import numpy as np

Tensor = Any
"""One of the framework's tensors, or a number or an array where that will do."""
Variable = Any
"""A tensor that an optimizer can hold: torch's parameter, or TensorFlow's or Keras's variable."""
Model = Any
"""One of the framework's models, or a Keras model or layer."""
Optimizer = Any
"""From `backend.optimizers.create`, or one of the framework's own."""
Tree = Any
"""Nested tuples, lists, mappings and dataclasses, or a single leaf."""
Batch = Tree
"""What a loader gives and a step takes."""
Sample = Tree
"""One item of a dataset."""
Dataset = Any
"""What a loader reads: arrays, a map-style dataset or a stream."""
Step = Callable[..., Tree]
"""A user's `step(model, batch)` or `step(model, batch, training)`."""
Measure = Callable[[Tree, Tree], Tree]
"""A user's loss or metric: a function of `(outputs, targets)`."""
Loss = Union[str, Measure, Mapping[str, Union[str, Measure]]]
"""A loss's name, a function, or a dict of those by the name of an output."""
Settings = dict[str, Any]
"""Hyperparameters or options, by name."""
State = Any
"""What a `state_dict` or a `get_state` returns: a tree that a checkpoint can hold."""

if TYPE_CHECKING:  # NumPy 1.19 has no such types.
    Array = np.ndarray[Any, Any]
    Indices = np.ndarray[Any, np.dtype[np.int64]]
else:
    Array = Indices = np.ndarray
