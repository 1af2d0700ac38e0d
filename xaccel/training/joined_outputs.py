"""Joins small batches' outputs, so that an evaluation runs its loss's kernels once for many.

The named losses and metrics add up over rows, so the result is the same, up to rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from xaccel.contract.metrics import Metrics, Unmeasured
from xaccel.contract.types import Tensor, Tree

JoinRows = Callable[[list[Tensor]], Tensor]
"""Joins tensors on their first axis, in new memory."""

_MOST_BATCHES = 128
_MOST_ELEMENTS = 2**14  # In one batch's outputs. With more, the copy costs more than it saves.


def are_small(outputs: Tree, targets: Tree) -> bool:
    """Whether each is one tensor with rows, and worth joining with other batches'."""
    shape: Any = getattr(outputs, "shape", ())
    size = math.prod(shape) if shape and getattr(targets, "shape", ()) else None
    return isinstance(size, int) and size <= _MOST_ELEMENTS  # A jagged tensor's is symbolic.


class JoinedOutputs:
    """One evaluation's. A batch waits only if one of its shape has passed the loss's checks."""

    def __init__(self) -> None:
        self._layout: object = None
        self._waiting: list[Unmeasured] = []

    def add(self, batch: Unmeasured) -> Metrics:
        """The loss and the metrics of the batches that need wait no longer."""
        outputs, targets, measure = batch
        layout = outputs.shape, outputs.dtype, targets.shape, targets.dtype
        if layout != self._layout:
            if not self._waiting:  # Those that wait must all be alike, to be joined.
                self._layout = layout
            return measure([batch])
        self._waiting.append(batch)
        return self.take() if len(self._waiting) == _MOST_BATCHES else {}

    def take(self) -> Metrics:
        """The loss and the metrics of all that wait."""
        batches, self._waiting = self._waiting, []
        return batches[0].measure(batches) if batches else {}
