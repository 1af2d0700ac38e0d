"""`EpochRunner`: epochs, evaluations and checkpoints, around the loop over updates."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from xaccel.arguments import path, whole
from xaccel.callbacks.callback_list import CallbackList
from xaccel.callbacks.checkpointing import Checkpoints, Resumer, Saver
from xaccel.checkpoints import objects, transfer
from xaccel.checkpoints import optimizer_modes as modes
from xaccel.checkpoints.contents import RunCheckpoint
from xaccel.contract.engine import Engine
from xaccel.contract.types import Batch, Step, Tree
from xaccel.diagnostics import request as recording
from xaccel.distributed import restarts
from xaccel.distributed.hangs import watch
from xaccel.errors import ConfigError
from xaccel.loading import as_loader
from xaccel.storage import stored
from xaccel.training import inference, validation_sets
from xaccel.training.loop import UpdateLoop
from xaccel.training.phase_engines import Engines, PhaseEngines
from xaccel.training.recipe import Recipe, check_model
from xaccel.training.run_state import RunState, Status
from xaccel.training.schedulers import SchedulerEntry, Schedulers
from xaccel.training.stateful_metrics import StatefulMetrics
from xaccel.training.totals import EpochResult, Totals
from xaccel.training.training_data import TrainingData
from xaccel.training.validation_sets import Validation

if TYPE_CHECKING:
    from xaccel.backend import Backend


class EpochRunner(ABC):
    """Trains, evaluates and predicts. Made by `backend.runner`. Call its methods on every rank.

    An update's gradient is that of (sum of totals) / (sum of counts) over `accumulate` batches and
    all ranks, so it does not depend on how the samples were split.

    Attributes:
        backend: the backend that made it.
        model: your own model, never a wrapper.
        optimizers: a list.
        scaler: the `LossScaler`, or None.

    Example:
        ```py
        runner = backend.runner(model, optimizer, loss="cross_entropy", metrics=["accuracy"])
        history = runner.fit(train, valid, epochs=10)
        ```
    """

    def __init__(
        self,
        backend: Backend,
        recipe: Recipe,
        *,
        schedulers: Sequence[SchedulerEntry],
        extras: Mapping[str, object] | None,
        callbacks: Iterable[Any],
        progress: bool | None,
    ) -> None:
        self.backend = backend
        self.model = recipe.model
        self.optimizers = recipe.optimizers
        self.scaler = recipe.scaler
        self._recipe = recipe
        self._schedulers = Schedulers(schedulers, recipe.optimizers)
        self._callbacks = CallbackList(callbacks, progress)
        self._state = RunState()
        make_engine: Callable[[Recipe], Engine] = self._new_engine
        if request := recording.current():
            from xaccel.training.recorder import (
                Recorder,  # No other run should wait for its import.
            )

            device = "simulated " * backend.simulated + backend.name
            recorder = Recorder(backend, device, request, recipe, self._state)
            make_engine = functools.partial(recorder.watching, make_engine)
            self._callbacks.record_with(recorder)
        self._data = TrainingData(
            backend.ranks, functools.partial(as_loader, backend), backend.generators(host_only=True)
        )
        if not isinstance(extras, (Mapping, type(None))):
            raise ConfigError('extras must be a dict by name, such as {"average": average}.')
        self._extras = {} if extras is None else extras
        objects.Parts(backend, self._extras)  # Refuse now what the first save would refuse.
        self._engine: Engines = (
            PhaseEngines(backend.name, recipe, make_engine)
            if recipe.phases
            else make_engine(recipe)
        )
        if recipe.stateful_metrics and not self._engine.observes:
            raise ConfigError(f"{backend.name} has no stateful metrics. Use predict, or a Sum.")
        self._loop = UpdateLoop(
            backend, recipe, self._engine, self._state, self._data, self._schedulers
        )
        self._stateful = self._loop.metrics.stateful
        self._started = self._training = False
        self._callbacks.bind(self)

    @abstractmethod
    def make_engine(self, recipe: Recipe) -> Engine:
        """For backends: the tensor work for this recipe, with the model moved to the device."""

    @property
    def epoch(self) -> int:
        """The number of epochs finished."""
        return self._state.epoch

    @property
    def updates(self) -> int:
        """The number of updates applied."""
        return self._state.updates

    @property
    def history(self) -> list[EpochResult]:
        """One result for each finished epoch, or each period of `evaluate_every` updates."""
        return list(self._state.history)

    @property
    def _history(self) -> Sequence[EpochResult]:
        """Not a copy, so that our callbacks cost the same late in a run as early."""
        return self._state.history

    def stop(self) -> None:
        """Make `fit` or `train_epoch` return after this update. One rank's call stops all."""
        self._loop.stop_asked = True

    def status(self) -> Status:
        """The epoch so far. It involves no other rank, but waits for the device: call it rarely."""
        totals, mine = Totals(), self._loop.metrics.read_back()
        for part in (self._state.totals, mine):
            totals.add(part)
        samples = totals.samples + mine.samples * (self.backend.world_size - 1)
        return Status(totals.mean("loss"), samples, self._data.cursor.left)

    def train_epoch(
        self, loader: Iterable[Batch], *, max_updates: int | None = None
    ) -> EpochResult:
        """Train to the end of the epoch, or pause after `max_updates` more updates.

        After a pause, the next call goes on with the same epoch. `loader` may be any iterable of
        batches. The runner sets its epoch.
        """
        more = math.inf if max_updates is None else whole("max_updates", max_updates)
        self._loop.stop_asked = False
        with self._loop.interrupt.deferring(), self._attached(loader):
            self._train(until=self.updates + more)
            if not self._data.finished:
                return self._state.totals.result(self.epoch, False, self._stateful.compute("epoch"))
            self._end_period(None, None)
            return self._end_epoch(None)

    def fit(
        self,
        train: Iterable[Batch],
        valid: Validation | None = None,
        *,
        epochs: int | None = None,
        updates: int | None = None,
        evaluate_every: int | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> list[EpochResult]:
        """Train until `epochs` epochs or `updates` updates are done in all, whichever is first.

        It resumes from `checkpoints` if that holds any. It evaluates on `valid` after each epoch,
        or every `evaluate_every` updates, and returns a result for each such period, the resumed
        ones included. A last period that was cut short is evaluated too, and is not `complete`.

        `valid` may be several loaders by name. `result.valid` is then the first's, and its
        `metrics` also hold each set's, as `<name>/loss` and so on.
        """
        if epochs is None and updates is None:
            raise ConfigError("fit needs to know when to end. Give epochs or updates.")
        last_epoch = math.inf if epochs is None else whole("epochs", epochs)
        last_update = math.inf if updates is None else whole("updates", updates)
        every = None if evaluate_every is None else whole("evaluate_every", evaluate_every)
        if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
            raise ConfigError(f"Pass checkpoints=xaccel.Checkpoints({checkpoints!r}).")
        self._callbacks.check_fit(self, valid)
        for loader in () if valid is None else validation_sets.loaders_of(valid):
            as_loader(self.backend, loader).check_for_evaluation()
        saver = None
        if checkpoints is not None:
            kind = Resumer if recording.current() else Saver
            saver = kind(checkpoints, self._checkpoint(), reload=self._loop.torn)
            saver.check_fit(self, valid)
        with self._loop.interrupt.deferring(), self._callbacks.closing_logs():
            self._loop.stop_asked = False
            self._note_start()
            with self._callbacks.during_fit(self, saver), self._attached(train):
                while True:
                    self._end_what_is_due(valid, every, saver)
                    done = self.epoch >= last_epoch or self.updates >= last_update
                    if done or self._loop.stopping:
                        break
                    self._train(until=min(last_update, self._period_end(every)))
            return [*self.history, *self._unfinished_period(valid, saver)]

    def evaluate(self, loader: Iterable[Batch]) -> EpochResult:
        """The loss and the metrics over `loader`, with each sample counted once."""
        self._loop.start_logs(self._callbacks.log_intervals())
        result = self._evaluate(loader)[0]
        self._callbacks.on_evaluate(self, result)
        return result

    def predict(
        self, loader: Iterable[Batch], step: Step | None = None, *, pad: float | None = None
    ) -> Tree:
        """The outputs as NumPy arrays, in dataset order, on every rank.

        `step(model, batch)` gives a batch's outputs. Without it, the batch is the model's inputs.
        `pad` fills outputs whose other axes differ by batch, on the right, as generated tokens do.
        """
        if not isinstance(pad, (numbers.Real, type(None))):
            raise ConfigError(f"pad must be the number to fill with, not {pad!r}.")
        self._data.release(loader)
        backend = self.backend
        with modes.evaluating(backend, self.optimizers), self._callbacks.during_evaluation(self):
            return inference.predict(
                backend, backend.ranks, self._engine, as_loader(backend, loader), step, pad
            )

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save everything that the run needs to continue, mid-epoch too."""
        transfer.write(
            self.backend.ranks, path("directory", directory), self._checkpoint().capture()
        )

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Continue from a checkpoint, or from the newest in a `Checkpoints` folder.

        If anything is wrong with it, this raises `CheckpointError` and nothing changes.
        """
        if self._training:
            raise ConfigError(
                "A callback cannot load. Call stop(), and load once fit has returned."
            )
        self._note_start()
        contents = self._checkpoint()
        contents.restore(contents.read(path("directory", directory)))

    def _new_engine(self, recipe: Recipe) -> Engine:
        engine = self.make_engine(recipe)
        if recipe.whole_update and not engine.compiles_updates:
            raise ConfigError(
                f"{self.backend.name} has no way to compile a whole update. Use compile=True."
            )
        if self.backend.is_main:
            engine.on_compile = self._callbacks.on_compile
        return engine

    def _checkpoint(self) -> RunCheckpoint:
        # Not kept: a cycle would leave a paused loader's workers to the garbage collector.
        required = {
            stored.MODEL: self.model,
            **{stored.OPTIMIZER.format(place=n): each for n, each in enumerate(self.optimizers)},
            **{stored.EXTRA.format(name=name): extra for name, extra in self._extras.items()},
            **self._schedulers.by_name,
            stored.RUN_STATE: self._state,
            stored.TRAINING_DATA: self._data,
        }
        scaler = {stored.SCALER: self.scaler} if self.scaler else {}
        metrics = {stored.METRICS: self._stateful} if self._stateful.tallies else {}
        optional = {**scaler, **metrics, **self._callbacks.with_state()}
        return RunCheckpoint(self.backend, required, optional, self._loop)

    def _metric_names(self, valid: Validation) -> list[str] | None:
        return validation_sets.metric_names(self._recipe, valid)

    def _note_start(self) -> None:
        if not self._started:
            objects.note_start(self.backend, {**self._extras, stored.MODEL: self.model}, again=True)
            self._callbacks.check_ranks(self.backend.ranks)
            self._started = True
        self._loop.start_logs(self._callbacks.log_intervals())

    @contextlib.contextmanager
    def _attached(self, loader: Iterable[Batch]) -> Iterator[None]:
        if not self.optimizers:
            raise ConfigError("This runner has no optimizer. Give backend.runner one to train.")
        check_model(self.backend, self.model, self.optimizers)  # Parameters can be replaced.
        self._note_start()
        self._loop.require_whole()
        self._data.attach(loader, self.epoch)
        self.backend.split_random_streams(self.model)
        self.backend.optimizers.set_epoch(self.optimizers, self.epoch)
        self._loop.catch_up(self._callbacks.update_intervals())
        restarts.warn_if_starting_over(self.updates, self.backend.local_rank)
        self._training = True
        try:
            with watch.training(self.updates), self._callbacks.during_training(self, self._loop):
                yield
        finally:
            self._training = False

    def _train(self, until: float) -> None:
        if not (self._state.epoch_started or self._loop.stopping):
            self._state.epoch_started = True  # Already, in case a callback saves.
            try:
                self._callbacks.on_epoch_start(self)
            except BaseException:
                self._state.epoch_started = False
                raise
        self._loop.run(until, functools.partial(self._callbacks.on_update, self))

    def _period_end(self, every: int | None) -> float:
        started = self.updates - self._state.period.updates
        return math.inf if every is None else (started // every + 1) * every

    def _end_what_is_due(
        self, valid: Validation | None, every: int | None, saver: Resumer | None
    ) -> None:
        due = self._data.finished if every is None else self.updates >= self._period_end(every)
        evaluation = self._end_period(valid, saver) if due else None
        if self._data.finished:
            self._end_epoch(evaluation)
        (self._loop.stopping,) = self.backend.ranks.any(self._loop.stop_asked)

    def _end_period(self, valid: Validation | None, saver: Resumer | None) -> EpochResult | None:
        history = self._state.history
        if self._state.period.begun:  # Or else it has ended already.
            result, has_loss = self._period_result(valid, complete=True)
            history.append(result)
            self._state.period = Totals()
            self._stateful.end("period")
            if has_loss:
                self._schedulers.end_period(result.valid or result)
            self._announce(result, saver)
        return history[-1].valid if history else None

    def _unfinished_period(
        self, valid: Validation | None, saver: Resumer | None
    ) -> list[EpochResult]:
        if not self._state.period.begun:
            return []
        with self.backend.generators([self.model]).preserved():  # An unbroken run has no such pass.
            result, _ = self._period_result(valid, complete=False)
        self._announce(result, saver)
        return [result]

    def _announce(self, period: EpochResult, saver: Resumer | None) -> None:
        if period.valid:
            self._callbacks.on_evaluate(self, period.valid)
            if saver:
                saver.keep_if_best(self, period.valid, last=not period.complete)

    def _period_result(
        self, valid: Validation | None, *, complete: bool
    ) -> tuple[EpochResult, bool]:
        """The period's result, and whether it has a loss to go by: its validation's, if any."""
        period, epoch = self._state.period, self._current_epoch()
        result = period.result(epoch, complete, self._stateful.compute("period"))
        if valid is None:
            return result, period.has_loss
        evaluation, has_loss = validation_sets.validate(valid, self._evaluate)
        return dataclasses.replace(result, valid=evaluation), has_loss

    def _end_epoch(self, evaluation: EpochResult | None) -> EpochResult:
        state = self._state
        result = state.totals.result(self.epoch, True, self._stateful.compute("epoch"))
        result = dataclasses.replace(result, valid=evaluation)
        self._data.end_epoch()
        self._stateful.end("epoch")
        state.epoch, state.totals, state.epoch_started = state.epoch + 1, Totals(), False
        self.backend.optimizers.set_epoch(self.optimizers, self.epoch)
        self._schedulers.end_epoch()
        self._callbacks.on_epoch_end(self, result)
        return result

    def _evaluate(self, loader: Iterable[Batch]) -> tuple[EpochResult, bool]:
        if self._recipe.step is None and self._recipe.loss is None and not self._recipe.phases:
            raise ConfigError("To evaluate, give backend.runner a loss or a step.")
        self._data.release(loader)
        backend = self.backend
        stateful = StatefulMetrics(backend, self._recipe.stateful_metrics)
        with modes.evaluating(backend, self.optimizers), self._callbacks.during_evaluation(self):
            return inference.evaluate(
                backend,
                backend.ranks,
                self._engine,
                as_loader(backend, loader),
                self._loop.sizing,
                stateful,
                self._current_epoch(),
            )

    def _current_epoch(self) -> int:
        """The epoch that trained the weights last."""
        begun = self._state.totals.begun or self._loop.metrics.totals.begun
        return self.epoch if begun else max(self.epoch - 1, 0)
