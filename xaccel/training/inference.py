"""A pass that sees each sample once on any process count, and the evaluation that is made of it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from xaccel.contract.metrics import Unmeasured
from xaccel.contract.results import EpochResult
from xaccel.contract.running_step import running
from xaccel.contract.types import Batch
from xaccel.hooks import BackendHooks
from xaccel.loading import Loader
from xaccel.loading.batch_size import measure
from xaccel.loading.loader import Purpose
from xaccel.training.accumulator import MetricAccumulator
from xaccel.training.joined_outputs import JoinedOutputs
from xaccel.training.phases import PhaseEngines
from xaccel.training.stateful_metrics import StatefulMetrics
from xaccel.training.step_random import StepRandom

_MicroBatch = tuple[int, Batch, int, int]  # The batch is None if it has no rows.


class Pass:
    """One pass over a loader's micro-batches.

    Each gets random numbers of its own, unless it is a plain batch in a process that is alone.
    """

    def __init__(
        self, host: BackendHooks, loader: Loader, random: StepRandom, *, within_fit: bool
    ) -> None:
        self.loader, self._random, self._within_fit = loader, random, within_fit
        self._ranks = host.mesh.data.size
        named = loader.lists_micro_batches or loader.sizes.micro_batch_size
        self._is_plain = self._ranks == 1 and not named and loader.has_one_micro_batch()

    @contextlib.contextmanager
    def micro_batches(self, purpose: Purpose) -> Iterator[Iterator[_MicroBatch]]:
        """This rank's: each one's number over all ranks, its batch, its rows and its samples."""
        if self._is_plain:
            yield self._numbered(purpose, None)
            return
        outer = running.micro_batches
        try:
            with self._random.seeded_pass(training=self._within_fit) as seed:
                yield self._numbered(purpose, seed)
        finally:
            running.micro_batches = outer

    def _numbered(self, purpose: Purpose, seed: int | None) -> Iterator[_MicroBatch]:
        before, read = 0, self.loader.full_pass(purpose)
        measured = ((batch, cursor.part, measure(batch, cursor.samples)) for batch, cursor in read)
        for batch, (number, out_of, more), (rows, samples) in self.loader.in_bursts(measured):
            if seed is not None:
                self._random.draw_from(seed + before + number)
                running.micro_batches, running.ranks = out_of, self._ranks
            yield before + number, batch if rows else None, rows, samples
            before += 0 if more else out_of


def evaluate(
    host: BackendHooks, phases: PhaseEngines, data: Pass, stateful: StatefulMetrics, epoch: int
) -> tuple[EpochResult, bool]:
    """The result of one pass, over all ranks, and whether its loss counted anything."""
    data.loader.check_for_evaluation()
    accumulator, start = MetricAccumulator(host, stateful), time.perf_counter()
    with data.micro_batches("evaluate") as batches, phases.mode(training=False), stateful.in_use():
        first, joined = False, JoinedOutputs()
        for number, batch, rows, samples in batches:
            running.is_first = first or not number
            first = running.is_first and not rows  # No step runs for it.
            found = phases.evaluate(batch, rows)
            if metrics := joined.add(found) if isinstance(found, Unmeasured) else found:
                accumulator.record(metrics)
                accumulator.observe([metrics])
            accumulator.totals.samples += samples
        accumulator.record(joined.take())
    data.loader.check_full_pass()
    accumulator.read_back().seconds = time.perf_counter() - start
    accumulator.totals.peak_memory = host.take_peak_memory()
    totals, ranks = accumulator.reduce_and_reset(), host.ranks
    if not totals.samples:
        raise data.loader.empty_error()
    if not totals.has_loss:
        ranks.notice("The evaluation's loss has a count of zero, so its 0.0 means nothing.")
    computed = stateful.compute("epoch")
    for name in stateful.metrics:
        if not any(key == name or key.startswith(f"{name}/") for key in computed):
            ranks.notice(f"The metric {name!r} has no value: no step returned its arguments.")
    return totals.result(epoch, True, computed), totals.has_loss
