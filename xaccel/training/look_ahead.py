"""Offers an engine the next few updates, so that it can run them all in one call.

Schedules are worked out ahead. Calls are shortened while they take over a tenth of a second, since
Ctrl-C and SIGTERM wait for one to end. Data is not read early where that could draw random numbers
or overwrite a batch.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from xaccel.contract.engine import LaterUpdate
from xaccel.contract.types import Optimizer
from xaccel.hooks import BackendHooks
from xaccel.training.run_state import RunState
from xaccel.training.training_data import TrainingData

_SECONDS_A_CALL = 0.1  # A signal has to wait for the engine's call to end.
Offer = Callable[[int], list[LaterUpdate]]
"""The `look_ahead` of an `Update`."""


class LookAhead:
    """It offers more updates for as long as the engine's calls are quick."""

    def __init__(
        self, host: BackendHooks, optimizers: list[Optimizer], state: RunState, data: TrainingData
    ) -> None:
        self._factory, self._optimizers = host.optimizers, optimizers
        self._state, self._data = state, data
        self._length, self._last_call = 1, 0.0

    def until(self, host_needed_after: Callable[[int], float]) -> Offer:
        """`host_needed_after(updates done)` is the last update that one call may run."""
        self._last_call = time.perf_counter()
        return functools.partial(self._offer, host_needed_after)

    def _offer(self, host_needed_after: Callable[[int], float], most: int) -> list[LaterUpdate]:
        before, self._last_call = self._last_call, time.perf_counter()
        quick = self._last_call - before < _SECONDS_A_CALL
        self._length = min(self._length * 2, most + 1) if quick else max(self._length // 2, 1)
        done = self._state.updates
        batches = self._data.peek(int(min(self._length, host_needed_after(done) - done)) - 1)
        try:
            rates = [self._factory.rates_ahead(each, len(batches)) for each in self._optimizers]
        except Exception:  # A schedule's error is raised when its update's turn comes.
            return []
        return [LaterUpdate(*batch, list(own)) for batch, own in zip(batches, zip(*rates))]


def next_multiple(updates: int, every: int) -> int:
    """The first multiple of `every` above `updates`."""
    return (updates // every + 1) * every
