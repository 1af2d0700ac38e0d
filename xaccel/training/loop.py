"""The loop over updates. Each is counted whole, or not at all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from xaccel import heartbeat
from xaccel.checkpoints import optimizer_modes
from xaccel.contract.engine import MicroBatch, Update, UpdateInterrupted, UpdateResult
from xaccel.contract.running_step import running
from xaccel.diagnostics import divergence
from xaccel.errors import DivergedError, XaccelError
from xaccel.events import Runner
from xaccel.hooks import BackendHooks
from xaccel.training import keras_rules, output_losses
from xaccel.training.agreement import Agreement, Plan
from xaccel.training.callback_list import CallbackList
from xaccel.training.checkpointer import Checkpointer
from xaccel.training.logger import Logger
from xaccel.training.look_ahead import LookAhead, Offer, next_multiple
from xaccel.training.phases import PhaseEngine, PhaseEngines
from xaccel.training.recipe import Recipe
from xaccel.training.run_metrics import RunMetrics
from xaccel.training.run_state import RunState
from xaccel.training.running_statistics import RunningStatistics
from xaccel.training.schedulers import Schedulers
from xaccel.training.signals import DeferredInterrupt
from xaccel.training.step_random import StepRandom
from xaccel.training.training_data import TrainingData

_UPDATES_BETWEEN_CHECKS = 2048
_FIRST_CHECK_OF_LOSS_DICTS = 16  # So that a dict of losses which cannot be exact fails early.
_MOST_UPDATES_WITHOUT_A_SAMPLE = 100


class UpdateLoop:
    """Runs updates on `data`, and counts them in `state`."""

    def __init__(
        self,
        host: BackendHooks,
        recipe: Recipe,
        phases: PhaseEngines,
        state: RunState,
        data: TrainingData,
        random: StepRandom,
        metrics: RunMetrics,
        schedulers: Schedulers,
        logger: Logger,
        callbacks: CallbackList,
    ) -> None:
        self._host, self._recipe, self._phases = host, recipe, phases
        self._state, self._data, self._metrics = state, data, metrics
        self._schedulers, self._logger, self._callbacks = schedulers, logger, callbacks
        self._random, self._statistics = random, RunningStatistics(host, recipe.model)
        self._observers, self._alone = callbacks.observers, host.mesh.data.size == 1
        self._after_script = self._any_callbacks = True
        self._frozen = keras_rules.frozen_weights(host, recipe)
        self.interrupt = DeferredInterrupt()
        self.agreement = Agreement(host.mesh.world, data, may_read_early=not self._observers)
        self._look_ahead = LookAhead(host, recipe.optimizers, state, data)

    def run(self, runner: Runner, until: float, checkpointer: Checkpointer | None) -> None:
        """Update until the epoch ends, `until` updates are done in all, or a stop is agreed."""
        state, data, agreement = self._state, self._data, self.agreement
        look_ahead = self._make_look_ahead(until, checkpointer)
        next_check = self._next_check(state.updates)
        save_is_due = checkpointer.time_is_up if checkpointer else bool
        modes = optimizer_modes.training(self._host, self._recipe.optimizers)
        with self._metrics.collecting(), self._phases.mode(training=True), modes, self._scope():
            while state.updates < until and not (agreement.stopping or data.finished):
                self.interrupt.check()
                for observer in self._observers:
                    observer.before_update(runner)
                plan = agreement.before_update()
                if plan.has_update:
                    has_record = self._logger.before_update()
                    calls_back = has_record or self._callbacks.need_every_update
                    undisturbed = not calls_back and state.updates + 1 < until
                    agreement.ask_early(save_is_due, undisturbed=undisturbed)
                    if self._update(runner, plan, has_record, look_ahead):
                        if state.updates >= next_check:
                            self._check_progress()
                            next_check = self._next_check(state.updates)
                        self._after_update(runner, checkpointer, calls_back)
                saves = agreement.after_update(save_is_due, goes_on=state.updates < until)
                if saves and checkpointer:
                    checkpointer.save()
            self._random.catch_up()
            self._check_progress()

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self._after_script = True
        (self._any_callbacks,) = self._host.ranks.any(self._callbacks.need_every_update)
        try:
            with self._statistics.following():
                yield
        finally:
            self._random.put_back()

    def _update(
        self, runner: Runner, plan: Plan, has_record: bool | None, look_ahead: Offer | None
    ) -> bool:
        """Run each phase that is due on the same micro-batches. Return whether it was applied."""
        if self._frozen and self._after_script:
            self._frozen.check()
        data, due = self._data, self._phases.due(self._state.updates)
        micro_batches: Iterable[MicroBatch] = data.micro_batches()
        hints = (
            None if has_record else look_ahead,
            data.expected_micro_batches(),
            self._after_script,
        )
        results: list[UpdateResult] = []
        if data.is_single:
            self._random.draw_as_the_script()
        try:
            if self._recipe.phases:
                micro_batches = list(micro_batches)
            for phase in due:
                wants_grad_norm = has_record if phase is self._phases.first else None
                prepared = self._prepared(micro_batches, phase)
                update = Update(prepared, plan.all_ranks_busy, wants_grad_norm, *hints)
                results.append(self._run_phase(phase, update))
                self._step_schedules(phase, results[-1])
        except BaseException as error:
            if isinstance(error, Exception) and results and len(results) == len(due):
                self._commit(runner, due, results)  # Only a schedule or the scaler has raised.
            elif data.is_single:
                self._random.undo_update()
            raise
        return self._commit(runner, due, results)

    def _after_update(
        self, runner: Runner, checkpointer: Checkpointer | None, calls_back: bool
    ) -> None:
        if calls_back:
            self._random.put_back()
        self._logger.after_update()
        for on_update in self._callbacks.on_update:
            on_update(runner)
        if checkpointer:
            checkpointer.on_update()

    def _prepared(
        self, micro_batches: Iterable[MicroBatch], phase: PhaseEngine
    ) -> Iterable[MicroBatch]:
        """The micro-batches, each with its own random numbers once the engine takes it."""

        def prepared() -> Iterator[MicroBatch]:
            seed = None if self._data.is_single else self._random.seed_of_update(phase.name)
            first = False
            for micro_batch in micro_batches:
                self._statistics.reach(micro_batch.global_batch)
                if seed is not None:
                    self._random.draw_from(seed + micro_batch.number)
                first = first or not micro_batch.number
                running.is_first, running.micro_batches = first, micro_batch.out_of
                yield micro_batch
                first = first and not micro_batch.rows  # Its step did not run.

        if self._alone and self._data.is_single:
            running.is_first = True
            return micro_batches
        running.ranks, running.made_collective = self._host.mesh.data.size, False
        self._statistics.start_update()
        return prepared()

    def _run_phase(self, phase: PhaseEngine, update: Update) -> UpdateResult:
        run = phase.engine.update
        for observer in self._observers:
            run = functools.partial(observer.around_phase, phase.name, run)
        try:
            result = run(update)
        except UpdateInterrupted as interrupted:
            causes, finished = [interrupted.__cause__ or interrupted], interrupted.updates
        else:
            self._state.half_applied |= result.applied  # Until `_commit` has counted it.
            if result.applied and not self._alone:
                self._statistics.combine(self._data.accumulate)
            if running.made_collective and running.micro_batches:
                self._data.note_collective()
            return result
        finally:
            running.micro_batches = 0
        # Our own refusals come before the failed update moves any weight.
        if finished or not isinstance(causes[0], XaccelError):
            self._state.updates += finished  # So that the count shows which batch failed.
            self._state.half_applied = True
        raise causes.pop()  # In a variable, it would form a cycle with its own traceback.

    def _step_schedules(self, phase: PhaseEngine, result: UpdateResult) -> None:
        """Move the learning rates and the loss scale on."""
        if result.applied:
            self._host.optimizers.count_update(phase.optimizers, result.updates)
            self._schedulers.end_update(phase.optimizers)
        if scaler := self._recipe.scaler:
            try:
                phase.count_skips(result.applied, scaler.max_skips)
                scaler.record(result.applied)
            except DivergedError as error:
                self._name_culprit(error)
                raise

    def _commit(self, runner: Runner, due: list[PhaseEngine], results: list[UpdateResult]) -> bool:
        """Count the update, which was applied unless every phase that was due overflowed."""
        state, whole = self._state, self._phases.combine(due, results)
        samples = self._data.commit(whole.updates - 1)
        all_applied = whole.applied if len(results) == 1 else all(r.applied for r in results)
        if whole.applied:
            state.updates += whole.updates
            for observer in self._observers:
                observer.after_update(runner)
        state.attempts += whole.updates
        state.half_applied, self._after_script = False, self._any_callbacks
        heartbeat.reach_update(state.updates)
        if self._data.is_single and isinstance(self._recipe.loss, dict):
            for metrics in whole.metrics:
                output_losses.drop_shares(metrics)
        self._metrics.record_update(whole, samples, all_applied)
        self._data.check_for_end()
        self._metrics.observe(whole.metrics)
        return whole.applied

    def _next_check(self, updates: int) -> int:
        if isinstance(self._recipe.loss, dict) and updates < _FIRST_CHECK_OF_LOSS_DICTS:
            return _FIRST_CHECK_OF_LOSS_DICTS
        return next_multiple(updates, _UPDATES_BETWEEN_CHECKS)

    def _check_progress(self) -> None:
        """Raise if the run has diverged, or its data is empty. This waits for the device."""
        host, recipe = self._host, self._recipe
        self._metrics.flush()
        try:
            self._state.require_finite_loss()
            divergence.require_finite_weights(host, recipe.model, recipe.optimizers)
        except DivergedError as error:
            self._name_culprit(error)
            raise
        divergence.require_finite_buffers(host, recipe.model)
        totals = self._state.totals
        overdue = self._data.finished or totals.updates >= _MOST_UPDATES_WITHOUT_A_SAMPLE
        if overdue and not totals.samples:
            raise self._data.empty_error()

    def _name_culprit(self, error: DivergedError) -> None:
        """Only for an error that every rank raises. One from a step or a callback need not be."""
        engines = self._phases.most_overflowed_first()
        divergence.name_culprit(error, self._host, self._recipe.model, engines, self._data.latest)

    def _make_look_ahead(self, until: float, checkpointer: Checkpointer | None) -> Offer | None:
        """None if the host has a part in every update, so that each needs a call of its own."""
        recipe, saves = self._recipe, checkpointer and checkpointer.every
        plain = recipe.whole_update and self._data.is_single and not recipe.phases
        hooks = (
            self._observers
            or self._callbacks.need_every_update
            or self._schedulers.step_each_update
        )
        if not plain or hooks or recipe.scaler or not self._data.reads_ahead_safely:
            return None
        intervals, next_check = self._logger.intervals, self._next_check

        def host_needed_after(updates: int) -> float:
            # An update that a log records runs alone, for its gradient's norm.
            records = [next_multiple(updates, every) - 1 for every in intervals]
            save = next_multiple(updates, saves) if saves else until
            return min(until, next_check(updates), save, *records)

        return self._look_ahead.until(host_needed_after)
