"""Runs several updates in one call of the engine, as far as nothing needs the host between them."""

from __future__ import annotations

import time
from collections.abc import Sequence

from xaccel import heartbeat
from xaccel.contract.engine import Engine
from xaccel.contract.metrics import Metrics
from xaccel.contract.types import Optimizer
from xaccel.optim.factory import OptimizerFactory
from xaccel.training.accumulator import MetricAccumulator
from xaccel.training.run_state import RunState
from xaccel.training.training_data import Peeked, TrainingData

_SECONDS = 0.1  # A signal may have to wait for a call to end.


class Bursts:
    """Counts the updates of each call, and keeps the calls short.

    Attributes:
        length: the updates that the next call should have at most.
    """

    def __init__(
        self,
        factory: OptimizerFactory,
        optimizers: list[Optimizer],
        state: RunState,
        data: TrainingData,
        metrics: MetricAccumulator,
    ) -> None:
        self._factory, self._optimizers = factory, optimizers
        self._state, self._data, self._metrics = state, data, metrics
        self.length = 2

    def run(self, engine: Engine, batches: Sequence[Peeked]) -> list[Metrics | None]:
        """Train on as many as the engine takes, and count each. An error leaves those counted."""
        rates = [self._factory._rates_ahead(each, len(batches)) for each in self._optimizers]
        given = [(batch, rows) for batch, rows, _ in batches]
        found: list[Metrics | None] = []
        started = time.perf_counter()
        try:
            for metrics in engine.run_updates(given, list(map(list, zip(*rates)))):
                self._metrics.record_window([metrics], batches[len(found)].samples, True)
                found.append(metrics)
                self._state.updates += 1
        finally:
            if found:
                self._commit(batches[: len(found)])
        engine.applying = False
        quick = time.perf_counter() - started < _SECONDS
        self.length = min(self.length * 2, engine.most_updates) if quick else self.length // 2 or 1
        return found

    def _commit(self, done: Sequence[Peeked]) -> None:
        for optimizer in self._optimizers:
            self._factory._count_updates(optimizer, len(done))
        heartbeat.reach_update(self._state.updates)
        self._data.commit_peeked(done)
