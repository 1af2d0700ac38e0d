"""Moves the training loss and metrics from each rank's device into the run's totals."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from xaccel.contract.engine import UpdateResult
from xaccel.hooks import BackendHooks
from xaccel.training import output_losses
from xaccel.training.accumulator import MetricAccumulator
from xaccel.training.run_state import RunState
from xaccel.training.stateful_metrics import StatefulMetrics


class RunMetrics(MetricAccumulator):
    """This rank's since the last `flush`."""

    def __init__(self, host: BackendHooks, state: RunState, stateful: StatefulMetrics) -> None:
        super().__init__(host, stateful)
        self._state = state
        self._started: float | None = None  # When the time that is not yet counted began.

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """The scope of training, whose time and peak memory are counted too."""
        self._started = time.perf_counter()
        try:
            with self.stateful.in_use():
                yield
        finally:
            self._started = None

    def record_update(self, result: UpdateResult, samples: int, every_phase_applied: bool) -> None:
        self.totals.samples += samples
        if result.applied:
            self.totals.updates += result.updates
        if not every_phase_applied:
            self.totals.skipped += 1
        self.grad_norm = result.grad_norm
        for metrics in result.metrics:
            self.record(metrics)

    def flush(self) -> None:
        """On every rank: add to the totals of the epoch, the period and the logs."""
        mine, state = self.read_back(), self._state
        if self._started is not None:
            started, self._started = self._started, time.perf_counter()
            mine.seconds += self._started - started
            mine.peak_memory = self._host.take_peak_memory()
        totals = self.reduce_and_reset()
        state.totals.add(totals)
        state.period.add(totals)
        output_losses.require_equal_shares(state.totals.means)
        state.logs.add(totals)
