"""`Engine`: the tensor work of a runner, which its backend supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from xaccel.contract.metrics import Metrics, Unmeasured
from xaccel.contract.types import Batch, Step, Tensor, Tree
from xaccel.contract.watching import Culprit, GradientWatcher


class MicroBatch(NamedTuple):
    """For backends: this rank's rows for one forward pass.

    Attributes:
        batch: None if this rank has no rows, although other ranks may have some.
        last: whether it is this rank's last in the update. Another rank may have more.
        number: its place among the update's micro-batches over all ranks, from 0.
        global_batch: which of the update's global batches it is from, from 0.
        out_of: how many micro-batches that global batch has, over all ranks.
    """

    batch: Batch
    rows: int
    last: bool
    number: int = 0
    global_batch: int = 0
    out_of: int = 1


class LaterUpdate(NamedTuple):
    """For backends: an update of one micro-batch, with each optimizer's learning rates for it."""

    batch: Batch
    rows: int
    rates: list[list[float]]


class Update(NamedTuple):
    """For backends: what `Engine.update` is to do. Only `micro_batches` must be heeded.

    Attributes:
        micro_batches: at least one. Iterate once, and run each before taking the next: the
            runner reads data and seeds the generators in between.
        all_ranks_busy: True if every rank is known to have rows in every micro-batch.
        wants_grad_norm: whether a log records this update. None if none ever will.
        on_gradients: in a run that is recorded, to be called before `update` returns with the
            gradients: reduced, unscaled and not clipped.
        look_ahead: given if no callback or log comes between this update and the next.
            `look_ahead(n)` returns up to `n` of the next, which the engine may run in this call.
        expected: how many micro-batches this rank is likely to have.
        may_have_unfrozen: whether the script's own code has run since the last update, on any rank.
        replay: the run has diverged on these micro-batches. Run them again, change nothing, and
            return the `culprit`.
    """

    micro_batches: Iterable[MicroBatch]
    all_ranks_busy: bool = False
    wants_grad_norm: bool | None = None
    look_ahead: Callable[[int], list[LaterUpdate]] | None = None
    expected: int = 1
    may_have_unfrozen: bool = False
    on_gradients: GradientWatcher | None = None
    replay: bool = False


class UpdateResult(NamedTuple):
    """For backends: what `Engine.update` did.

    Attributes:
        metrics: the loss and the metrics of each micro-batch that had rows.
        applied: False if the update was skipped because a gradient overflowed on any rank.
        grad_norm: if it was wanted, the gradient's L2 norm, unscaled and not clipped.
        updates: 1, and one more for each of `look_ahead`'s that was applied too.
    """

    metrics: Sequence[Metrics]
    applied: bool
    grad_norm: Tensor | None = None
    updates: int = 1
    culprit: Culprit | None = None


class UpdateInterrupted(BaseException):
    """For backends: raise it `from` an error that came once the weights may have begun to change.

    The user gets the original error, and the runner knows that it cannot simply try again.
    `updates` is how many this call had finished before the one that failed.
    """

    def __init__(self, updates: int = 0) -> None:
        super().__init__()
        self.updates = updates


class Engine(ABC):
    """For backends: runs the steps of one phase, and turns their gradients into updates.

    The loss and the metrics come back as tensors that hold no graph and that nothing changes later.
    A `Sum` is int64 or float32. Nothing may be read back from an accelerator, except for whether a
    scaled gradient overflowed.
    """

    @abstractmethod
    def mode(self, training: bool) -> AbstractContextManager[object]:
        """The scope of many calls of `update`, or else of `evaluate` or `predict`.

        Every rank enters it. The first gives every rank rank 0's weights, and each one that is not
        for training gives them rank 0's buffers too.
        """

    @abstractmethod
    def update(self, update: Update) -> UpdateResult:
        """Train on the micro-batches. Every rank calls it, even one that has no rows.

        The gradient is that of (sum of totals) / (sum of counts) over the micro-batches and the
        ranks, with 1 for a count of zero. A mean over nothing adds no total. The gradient is
        unscaled, checked if there is a scaler, clipped, and applied by all of the optimizers or by
        none. If by none, even after an error, no gradient is left, and batch norms' running
        statistics are as they were.
        """

    @abstractmethod
    def evaluate(self, batch: Batch, rows: int) -> Metrics | Unmeasured | None:
        """A batch's loss and metrics, without gradients, or None for a `batch` that is None.

        Ranks may call it, and `predict`, different numbers of times.
        """

    @abstractmethod
    def predict(self, batch: Batch, step: Step | None) -> Tree:
        """The outputs of `step`, or else of the model. None for a `batch` that is None."""
