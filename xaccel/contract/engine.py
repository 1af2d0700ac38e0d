"""`Engine`: the tensor work of one runner, which its backend supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Optional

from xaccel.contract.metrics import Metrics
from xaccel.contract.types import Batch, Step, Tensor, Tree
from xaccel.contract.watching import Culprit, GradientWatcher
from xaccel.errors import ConfigError

WindowItem = tuple[Optional[Batch], int, bool]
"""The arguments of `Engine.add`."""


class Engine(ABC):
    """For backends: runs steps, and turns their gradients into updates.

    A window is the batches that are accumulated for one update. The loss and the metrics come back
    as tensors that hold no graph and that nothing changes later. A `Sum` is int64 or float32. No
    method but `apply` may read from the device, and that only with a scaler.
    """

    observes = False
    """Whether it returns an `Observation` as it does the rest, so that metrics may be stateful."""
    takes_turns = False
    """Whether it keeps gradients from `Recipe.resting`, so that a runner may have phases."""
    compiles_updates = False
    """Whether it heeds `Recipe.whole_update`."""
    most_updates = 1
    """How many `run_updates` can take. It is asked only with no scaler, in a process alone."""
    on_compile: Callable[[], None] = staticmethod(lambda: None)
    """To call before a compilation that may be long. The core sets it."""
    applying = False
    """Set by `run_window` before the weights can change. The core clears it."""

    def run_window(self, batches: Iterator[WindowItem]) -> tuple[list[Metrics | None], bool]:
        """One update: `add` for each batch, and then `apply`. Return what they returned.

        Override it to run the whole update as one graph. The batches are read as they are needed.
        """
        metrics = [self.add(*item) for item in batches]
        self.applying = True
        return metrics, self.apply()

    @abstractmethod
    def training(self) -> AbstractContextManager[object]:
        """A scope around many updates. The first makes the ranks' weights equal to rank 0's."""

    @abstractmethod
    def add(self, batch: Batch, rows: int, last: bool) -> Metrics | None:
        """Add a batch's gradient to the window.

        Every rank ends every window with exactly one call in which `last` is true. A rank that has
        no batch for that call passes None, and gets None.
        """

    def skip_batch(self) -> None:  # noqa: B027
        """Called in place of `add`, `evaluate` or a predictor, for a batch with no rows here.

        Other ranks may have some. An engine whose steps may call `gather` keeps count by it.
        """

    @abstractmethod
    def apply(self) -> bool:
        """Finish the window, and return whether its update was applied.

        The gradient is that of (sum of totals) / (sum of counts) over the window and the ranks,
        and zero if the count is. It is unscaled, checked if there is a scaler, clipped, applied by
        all optimizers or none, and cleared. The core then moves the scale and the schedules.
        """

    @abstractmethod
    def discard(self) -> None:
        """Forget a window that an error cut short."""

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[object]:
        """A scope around `evaluate` and `predictor`, in which every rank has rank 0's model."""

    @abstractmethod
    def evaluate(self, batch: Batch, rows: int) -> Metrics:
        """A batch's loss and metrics, without gradients. Other ranks may not be calling it."""

    @abstractmethod
    def predictor(self, step: Step | None) -> Callable[[Tree], Tree]:
        """The function from a batch to its outputs. Other ranks may not be calling it."""

    def take_peak_memory(self) -> int | None:
        """The most bytes in use on the device since the last call, where that is known."""
        return None

    def want_grad_norm(self, wanted: bool) -> None:  # noqa: B027
        """Whether a log will record the next update. A run calls it before all updates, or none."""

    def take_grad_norm(self) -> Tensor | None:
        """If it was wanted, the L2 norm of the gradient just applied, unscaled and not clipped."""
        return None

    def carry_flags(self, flags: Callable[[], tuple[bool, ...]]) -> None:  # noqa: B027
        """An offer to send what `flags()` gives with each update's gradients, after its steps."""

    def take_carried_flags(self) -> tuple[bool, ...] | None:
        """For each flag that the last update carried, whether any rank had it set. Or None."""
        return None

    def run_updates(
        self, batches: list[tuple[Batch, int]], rates: list[list[list[float]]]
    ) -> Iterator[Metrics]:
        """If `most_updates` is above 1: apply an update for each of the first `(batch, rows)`.

        It may take as few as it likes, or none. `rates[n]` has each optimizer's for update `n`.
        An update counts once its result is yielded, and `applying` must be set until then.
        """
        return iter(())

    def watch_gradients(self, watcher: GradientWatcher) -> None:
        """From now on, show `watcher` each update's gradients: reduced, unscaled and not clipped.

        Call it before `run_window` returns. By default, recording a run is refused.
        """
        raise ConfigError("This backend has no way to record a run. Leave out --record.")

    def find_culprit(self, batches: Iterator[WindowItem]) -> Culprit | None:
        """After a run has diverged: go through its last window again, and change nothing."""
        return None


def skipping_empty(engine: Engine, window: Iterable[WindowItem]) -> Iterator[WindowItem]:
    """The items that `engine` is to add. It is told of the others as their turn comes."""
    for batch, rows, last in window:
        if rows or last:
            yield batch, rows, last
        else:
            engine.skip_batch()
