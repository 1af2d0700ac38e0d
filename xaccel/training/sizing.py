"""Measures the runner's batches, and says so when a scalar's weight is in doubt."""

from __future__ import annotations

from collections.abc import Iterable

from xaccel.contract.metrics import Average, Metrics
from xaccel.contract.types import Batch, Loss
from xaccel.distributed.ranks import Ranks
from xaccel.loading import Cursor
from xaccel.loading.batch_size import BatchSize, measure


class Sizing:
    """A named loss counts for itself, so with one the doubt does not matter."""

    def __init__(self, ranks: Ranks, loss: Loss | None) -> None:
        self._ranks = ranks
        losses = loss.values() if isinstance(loss, dict) else [loss]
        self._quiet = all(isinstance(each, str) for each in losses)
        self._doubted: BatchSize | None = None

    def measure(self, batch: Batch, cursor: Cursor) -> BatchSize:
        size = measure(batch, cursor.samples)
        if size.doubt and not self._quiet:
            self._doubted = size
        return size

    def review(self, results: Iterable[Metrics]) -> None:
        """Call with what the batches measured since the last call gave."""
        if self._doubted is None:
            return
        size, self._doubted = self._doubted, None
        if any(isinstance(each, Average) for found in results for each in found.values()):
            self._quiet = True
            self._ranks.notice(
                f"A batch's size is ambiguous: {size.doubt}. A scalar loss or metric counts as a "
                f"mean over {size.rows} things there. To say what it is a mean over, return "
                "xaccel.Mean(total, count)."
            )
