"""The loop over updates. Each is counted whole, or not at all."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterator

from xaccel import heartbeat
from xaccel.callbacks.signals import DeferredInterrupt
from xaccel.checkpoints import optimizer_modes as modes
from xaccel.contract.engine import Engine, WindowItem, skipping_empty
from xaccel.contract.metrics import Metrics
from xaccel.contract.types import Optimizer
from xaccel.errors import DivergedError, XaccelError
from xaccel.hooks import BackendHooks
from xaccel.training import divergence, output_losses
from xaccel.training.accumulator import MetricAccumulator
from xaccel.training.bursts import Bursts
from xaccel.training.phase_engines import Engines, PhaseEngines
from xaccel.training.recipe import Recipe
from xaccel.training.run_state import RunState
from xaccel.training.schedulers import Schedulers
from xaccel.training.sizing import Sizing
from xaccel.training.stateful_metrics import StatefulMetrics
from xaccel.training.training_data import TrainingData

_MOST_UPDATES_WITHOUT_A_SAMPLE = 100
_SHARES_CHECKED_AT = 16  # So that a dict of losses which cannot be exact does not cost an epoch.


class UpdateLoop:
    """Runs updates on `data`, and counts them in `state`.

    Attributes:
        stop_asked: whether this rank wants to stop after the update under way.
        stopping: whether any rank does, as they last agreed.
        torn: whether an update was half applied, so that only a checkpoint can put things right.
        before_update: called before each update is tried.
        finish_update: called as the last part of each update that is applied.
    """

    def __init__(
        self,
        host: BackendHooks,
        recipe: Recipe,
        engine: Engines,
        state: RunState,
        data: TrainingData,
        schedulers: Schedulers,
    ) -> None:
        self._host, self._recipe, self._engine = host, recipe, engine
        self._state, self._data, self._schedulers = state, data, schedulers
        self.metrics = MetricAccumulator(
            host, host.ranks, StatefulMetrics(host, recipe.stateful_metrics)
        )
        losses = recipe.loss.values() if isinstance(recipe.loss, dict) else [recipe.loss]
        self.sizing = Sizing(host.ranks, named_loss=all(isinstance(each, str) for each in losses))
        self.interrupt = DeferredInterrupt()
        self.stop_asked = self.stopping = self.torn = False
        self._log_intervals: list[int] = []
        self._has_logs: bool | None = None
        self._loss_scale: float | None = None
        self.before_update: list[Callable[[], None]] = []
        self.finish_update: list[Callable[[], None]] = []
        self._clock: float | None = None
        self._callback_intervals = [1]
        self._bursts = Bursts(host.optimizers, recipe.optimizers, state, data, self.metrics)
        self.set_alarm(0, None)
        # Through a proxy, since a cycle would leave a paused loader's workers to the collector.
        engine.carry_flags(functools.partial(UpdateLoop._flags, weakref.proxy(self)))

    def start_logs(self, intervals: list[int] | None) -> None:
        """Take the main rank's intervals: a log may exist there alone, yet is over all ranks."""
        if self._has_logs is None:
            intervals = self._host.ranks.from_main(intervals)
            self._has_logs, self._log_intervals = intervals is not None, intervals or []
            self._continue_logs()

    def catch_up(self, callback_intervals: list[int]) -> None:
        """As a call starts: take in what the last one left, if an error or Ctrl-C ended it."""
        ranks = self._host.ranks
        self._callback_intervals = ranks.combine(callback_intervals, _united)
        self.stopping, unflushed = ranks.any(self.stop_asked, self.metrics.totals.begun)
        if unflushed:
            self.flush_metrics()
        elif self._state.forget_diverged_loss():
            ranks.notice("The saved loss of this epoch is not finite, so it starts afresh.")

    def run(self, until: float, on_update: Callable[[], None]) -> None:
        """Update until the epoch ends, `until` updates are done in all, or a stop is asked."""
        data, state = self._data, self._state
        self._clock, next_flush = time.perf_counter(), 0
        in_bursts, has_peers = self._may_burst(), self._host.ranks.size > 1
        try:
            training_modes = modes.training(self._host, self._recipe.optimizers)
            with self._engine.training(), training_modes, self.metrics.stateful.in_use():
                while state.updates < until and not (self.stopping or data.finished):
                    self.interrupt.check()
                    if (in_bursts and self._update_many(until)) or self._update():
                        if state.updates >= next_flush:
                            next_flush = self._flush_if_due()
                        on_update()
                    # The ranks' clocks differ, so they agree on the alarm too.
                    carried = self._carried_flags() if has_peers else None
                    self.stopping, rings = data.agree(self.stop_asked, self._rings(), carried)
                    if rings and self._alarm is not None:
                        self._alarm()
                self._check_progress()
        finally:
            self._clock = None

    def set_alarm(self, seconds: float, action: Callable[[], None] | None) -> None:
        """Have every rank call `action` after the first update that ends so long from now."""
        self._alarm, self._alarm_time = action, time.monotonic() + seconds

    def flush_metrics(self) -> None:
        """Move every rank's metrics from its device into the epoch's and the period's totals."""
        mine = self.metrics.read_back()
        if self._clock is not None:
            started, self._clock = self._clock, time.perf_counter()
            mine.seconds += self._clock - started
            mine.peak_memory = self._engine.take_peak_memory()
        totals = self.metrics.reduce_and_reset()
        self._state.totals.add(totals)
        self._state.period.add(totals)
        output_losses.require_equal_shares(self._state.totals.means)
        self._state.logs.add(totals)

    def require_whole(self) -> None:
        if self.torn:
            raise XaccelError(
                "An update was interrupted while it was being applied, so the weights, the "
                "optimizer and the counters disagree. Load a checkpoint, or make a new runner."
            )

    def before_save(self) -> None:
        """Raise rather than displace a sound checkpoint. The save itself checks the weights."""
        self.require_whole()
        self.flush_metrics()
        divergence.require_finite_loss(self._state)
        divergence.require_sound_buffers(self._host, self._recipe.model)
        self.metrics.stateful.gather()

    def after_load(self) -> None:
        modes.stop_training(self._host, self._recipe.optimizers)
        self.torn = False
        self._continue_logs()

    def _continue_logs(self) -> None:
        if self._has_logs or self._state.logs.run_id:
            self._state.logs.start(self._host.ranks, self._log_intervals)

    def _rings(self) -> bool:
        return self._alarm is not None and time.monotonic() >= self._alarm_time

    def _flags(self) -> tuple[bool, ...]:
        return self.stop_asked, self._rings(), *self._data.outlook()

    def _carried_flags(self) -> tuple[bool, ...] | None:
        """They left before the callbacks ran, so they are too old if one could have called stop."""
        carried, updates = self._engine.take_carried_flags(), self._state.updates
        return carried if all(updates % every for every in self._callback_intervals) else None

    def _may_burst(self) -> bool:
        """Whether the host has no part in an ordinary update, so that several can be one call."""
        recipe = self._recipe
        alone = self._host.ranks.size == recipe.accumulate == 1 and recipe.scaler is None
        hooked = self.before_update or self.finish_update or self._schedulers.step_each_update
        unwatched = not hooked and 1 not in self._callback_intervals
        return self._engine.most_updates > 1 and alone and unwatched and self._data.can_peek

    def _update_many(self, until: float) -> bool:
        """As many updates in one call as come before the host is needed. Return whether any did."""
        engine, updates = self._engine, self._state.updates
        assert isinstance(engine, Engine)
        intervals = [*self._callback_intervals, divergence.UPDATES_BETWEEN_CHECKS]
        ends = [until, updates + self._bursts.length, *(_next(updates, n) for n in intervals)]
        ends += [_SHARES_CHECKED_AT] * (updates < _SHARES_CHECKED_AT)
        # An update that a log records is run alone, for its gradient's norm.
        ends += [_next(updates, every) - 1 for every in self._log_intervals]
        if not (batches := self._data.peek(int(min(ends)) - updates, self.sizing)):
            return False
        if self._log_intervals:
            engine.want_grad_norm(False)
        try:
            found = self._bursts.run(engine, batches)
        except BaseException as error:
            self._abandon_update(error)
            raise
        self.sizing.review(found)
        self.metrics.observe(found)
        return bool(found)

    def _update(self) -> bool:
        """One update's batches, and all the counting that follows. Return whether it applied."""
        data, engine = self._data, self._engine
        try:
            for hook in self.before_update:
                hook()
            if not data.has_window():
                return False
            if self._log_intervals:
                engine.want_grad_norm(bool(self._records_due(self._state.updates + 1)))
                self._loss_scale = self._recipe.scaler.value if self._recipe.scaler else None
            batches = data.window(self._recipe.accumulate, self.sizing)
            if isinstance(engine, PhaseEngines):
                return self._run_phases(engine, list(batches))
            found, applied = engine.run_window(skipping_empty(engine, batches))
            self.metrics.record_window(found, data.samples, applied)
            self._commit(applied)
            engine.applying = applied
            self._count_step(self._recipe.optimizers, applied)
            engine.applying = False
        except BaseException as error:
            self._abandon_update(error)
            raise
        self.sizing.review(found)
        if applied:
            self.metrics.observe(found)
        return applied

    def _run_phases(self, engines: PhaseEngines, batches: list[WindowItem]) -> bool:
        """The update counts unless every phase that was due overflowed."""
        results: list[Metrics | None] = []
        steps = []
        for turn, found, applied in engines.run_phases(batches, self._state.updates):
            self.torn |= applied  # Until the last has run: no error may make a phase run twice.
            results += found if applied else ()
            steps.append(applied)
            try:
                engines.count_skips(turn.phase.name, applied)
            except DivergedError as error:
                self._name_culprit(error)
                raise
            self._count_step(turn.optimizers, applied)
        applied = any(steps) or not steps
        self.metrics.record_window(results, self._data.samples, applied)
        self.metrics.totals.skipped += applied and not all(steps)
        self._commit(applied)
        self.torn = engines.applying = False
        self.sizing.review(results)
        self.metrics.observe(results)
        return applied

    def _commit(self, applied: bool) -> None:
        self._data.commit_window()
        self._state.updates += applied
        heartbeat.reach_update(self._state.updates)
        for hook in self.finish_update if applied else ():
            hook()

    def _count_step(self, optimizers: list[Optimizer], applied: bool) -> None:
        if applied:
            self._host.optimizers.count_update(optimizers)
            self._schedulers.end_update(optimizers)
        if self._recipe.scaler is not None:
            try:
                self._recipe.scaler.record(applied)
            except DivergedError as error:
                self._name_culprit(error)
                raise

    def _name_culprit(self, error: DivergedError) -> None:
        """Only for an error that every rank raises. One from a step or a callback need not be."""
        divergence.name_culprit(
            error, self._host, self._recipe.model, self._engine, self._data.latest
        )

    def _abandon_update(self, error: BaseException) -> None:
        applying, self._engine.applying = self._engine.applying, False
        self.torn |= applying and not isinstance(error, Exception)
        if applying and not self.torn:  # An optimizer may well have refused before it began.
            self._host.ranks.notice(
                "The error came while an update was being applied, so part of it may have been. "
                "To be sure of the weights, go on from a checkpoint."
            )
        self._engine.discard()
        self._data.rollback_window()

    def _flush_if_due(self) -> int:
        """Return the update at which to ask again."""
        updates, logs = self._state.updates, self._state.logs
        if due := self._records_due(updates):
            self.metrics.grad_norm = self._engine.take_grad_norm()
            self.flush_metrics()
            for every in due:
                logs.end_interval(every, self.metrics.grad_norm, self._loss_scale)
        early = [_SHARES_CHECKED_AT] if isinstance(self._recipe.loss, dict) else []
        if updates % divergence.UPDATES_BETWEEN_CHECKS == 0 or updates in early:
            self._check_progress()
        intervals = [divergence.UPDATES_BETWEEN_CHECKS, *self._log_intervals]
        intervals += [update for update in early if update > updates]
        return min(_next(updates, every) for every in intervals)

    def _records_due(self, updates: int) -> list[int]:
        return [every for every in self._log_intervals if updates % every == 0]

    def _check_progress(self) -> None:
        self.flush_metrics()
        try:
            divergence.require_finite_loss(self._state)
            divergence.require_finite_weights(self._host, self._recipe)
        except DivergedError as error:
            self._name_culprit(error)
            raise
        divergence.require_sound_buffers(self._host, self._recipe.model)
        totals = self._state.totals
        overdue = self._data.finished or totals.updates >= _MOST_UPDATES_WITHOUT_A_SAMPLE
        if overdue and not totals.samples:
            raise self._data.empty_error()


def _united(lists: Iterator[list[int]]) -> list[int]:
    return sorted({each for one in lists for each in one})


def _next(updates: int, every: int) -> int:
    return (updates // every + 1) * every
