"""`EpochRunner`: epochs, evaluations and checkpoints, around the loop over updates."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from xaccel.arguments import flag, path, whole
from xaccel.callbacks.ema import only_ema, require_same_ema
from xaccel.checkpoints import objects, own_weights, transfer
from xaccel.checkpoints import optimizer_modes as modes
from xaccel.contract import recording
from xaccel.contract.engine import Engine
from xaccel.contract.results import EpochResult, Status
from xaccel.contract.types import Batch, Step, Tree
from xaccel.distributed import restarts
from xaccel.distributed.hangs import watch
from xaccel.errors import ConfigError
from xaccel.keras.compiled import end_fit
from xaccel.loading import Loader, as_loader
from xaccel.logs.progress_bar import ProgressBar, is_interactive
from xaccel.logs.stored_log import StoredLog
from xaccel.optim.factory import as_list
from xaccel.storage import stored
from xaccel.training import inference, keras_rules, prediction, validation_sets
from xaccel.training.callback_list import CallbackList, check_callbacks, entered
from xaccel.training.checkpointer import Checkpointer, Checkpoints
from xaccel.training.logger import Logger
from xaccel.training.loop import UpdateLoop
from xaccel.training.phases import PhaseEngine, PhaseEngines
from xaccel.training.recipe import Recipe, check_model
from xaccel.training.run_checkpoint import RunCheckpoint
from xaccel.training.run_metrics import RunMetrics
from xaccel.training.run_state import RunState
from xaccel.training.schedulers import SchedulerEntry, Schedulers
from xaccel.training.stages import Stage
from xaccel.training.stateful_metrics import StatefulMetrics
from xaccel.training.step_random import StepRandom
from xaccel.training.totals import Totals
from xaccel.training.training_data import TrainingData
from xaccel.training.validation_sets import Validation


class EpochRunner(ABC):
    """Trains, evaluates and predicts. Made by `backend.runner`. Call its methods on every rank.

    An update's gradient is that of (sum of totals) / (sum of counts) over its micro-batches.
    The ranks only share those out, so their number does not change the result.

    Before each micro-batch the generators of Python, NumPy and the framework are seeded, and
    afterwards the script gets its own random state back. Where each update is a single micro-batch,
    the step draws just as in a plain loop. A script that has its own SIGINT handler keeps it.

    A micro-batch whose count is zero adds nothing. On torch on an accelerator the count is not read
    back, so only the divisions at the end of the loss are masked. If a NaN arises anywhere else, or
    the step is compiled, `DivergedError` names this cause; with a scaler the update is skipped.

    Attributes:
        backend: the backend that made it.
        model: your own model, never a wrapper.
        optimizers: a list.
        scaler: the `LossScaler`, or None.
        logger: for logs: what they record, over all ranks.

    Example:
        ```py
        runner = backend.runner(model, optimizer, loss="cross_entropy", metrics=["accuracy"])
        history = runner.fit(train, valid, epochs=10)
        ```
    """

    def __init__(
        self,
        backend: Any,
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
        if not isinstance(extras, (Mapping, type(None))):
            raise ConfigError('extras must be a dict by name, such as {"average": average}.')
        self._extras = {} if extras is None else extras
        self._schedulers = Schedulers(
            schedulers, recipe.optimizers, backend.optimizers, self._extras.values()
        )
        objects.Parts(backend, self._extras)  # Refuse now what the first save would refuse.
        listed = _with_built_ins(check_callbacks(callbacks), progress, recipe)
        self._callbacks, self._ema = CallbackList(listed), only_ema(listed)
        keras_rules.check_runner(recipe, has_ema=self._ema is not None)
        self._state = RunState()
        self._stateful = StatefulMetrics(backend, recipe.stateful_metrics)
        self._metrics = RunMetrics(backend, recipe, self._state, self._stateful)
        self.logger = Logger(backend, recipe, self._state, self._metrics, listed)
        self._random = StepRandom(backend, recipe.model, self._state)
        self._data = TrainingData(backend, recipe, self._state, self._random)
        self._phases = self._make_engines()
        self._loop = UpdateLoop(
            backend,
            recipe,
            self._phases,
            self._state,
            self._data,
            self._random,
            self._metrics,
            self._schedulers,
            self.logger,
            self._callbacks,
        )
        self._agreement = self._loop.agreement
        self._started = self._training = self._has_one_model = False
        for observer in self._callbacks.observers:
            observer.attach(self)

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
    def last_result(self) -> EpochResult | None:
        """The last of `history`, or None. Unlike that, it costs no more late in a long run."""
        return self._state.history[-1] if self._state.history else None

    def metric_names(self, valid: Validation) -> list[str] | None:
        """What `fit` will report for `valid`, or None if a step or a stateful metric decides."""
        return validation_sets.metric_names(self._recipe, valid)

    def stop(self) -> None:
        """Make `fit` or `train_epoch` return after this update. One rank's call stops all."""
        self._agreement.stop_requested = True

    def status(self) -> Status:
        """The epoch so far. It involves no other rank, but waits for the device: call it rarely."""
        totals, mine = Totals(), self._metrics.read_back()
        for part in (self._state.totals, mine):
            totals.add(part)
        samples = totals.samples + mine.samples * (self.backend.mesh.data.size - 1)
        return Status(totals.mean("loss"), samples, self._data.cursor.left)

    def train_epoch(
        self, loader: Iterable[Batch], *, max_updates: int | None = None
    ) -> EpochResult:
        """Train to the end of the epoch, or pause after `max_updates` more updates.

        After a pause, the next call goes on with the same epoch. `loader` may be any iterable of
        batches. The runner sets its epoch.

        If the next call brings other data mid-epoch, the epoch goes on from that data's start.
        """
        more = math.inf if max_updates is None else whole("max_updates", max_updates)
        self._agreement.stop_requested = False
        if max_updates is None and not self._callbacks.has_users_own:
            self._schedulers.refuse_idle(at_any_rate=False)
        with self._loop.interrupt.deferring(), self._attached(loader):
            self._train(self.updates + more, None)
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
        self._callbacks.call("check_fit", self, valid)
        if not self._callbacks.has_users_own:
            self._schedulers.refuse_idle()
        for loader in () if valid is None else validation_sets.loaders_of(valid):
            as_loader(self.backend, loader).check_for_evaluation()
        if valid is not None:
            keras_rules.check_evaluation(self._recipe)
            validation_sets.check_names(self._recipe, valid)
        checkpointer = None
        if checkpoints is not None:
            stage = Stage(as_loader(self.backend, train), last_epoch, last_update)
            checkpointer = Checkpointer(checkpoints, self._checkpoint(), stage, self.stop)
            checkpointer.check_fit(
                valid is not None, self.metric_names(() if valid is None else valid)
            )
        with self._loop.interrupt.deferring(), self.logger.during_fit():
            self._agreement.stop_requested = False
            self._note_start()
            if checkpointer and recording.current():  # A run that is recorded saves nothing.
                checkpointer.resume()
                checkpointer = None
            saving = checkpointer.during_fit() if checkpointer else contextlib.nullcontext()
            with saving, contextlib.ExitStack() as training:
                if checkpointer and checkpointer.stage_is_over:
                    return [*self.history, *self._unfinished_period(valid, None)]
                training.enter_context(self._callbacks.during("during_fit", self))
                training.enter_context(self._attached(train))
                while True:
                    self._end_what_is_due(valid, every, checkpointer)
                    done = self.epoch >= last_epoch or self.updates >= last_update
                    if done or self._agreement.stopping:
                        break
                    self._train(min(last_update, self._period_end(every)), checkpointer)
            if done:
                self._schedulers.refuse_idle_after_fit()
            results = [*self.history, *self._unfinished_period(valid, checkpointer)]
            if self.updates:
                end_fit(self.optimizers)
            return results

    def evaluate(self, loader: Iterable[Batch]) -> EpochResult:
        """The loss and the metrics over `loader`, with each sample counted once."""
        self.logger.start()
        result = self._evaluate(loader)[0]
        self._callbacks.call("on_evaluate", self, result)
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
        with self._inferring(loader) as batches:
            return prediction.predict(self.backend, self._phases, batches, step, pad)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save everything that the run needs to continue, mid-epoch too."""
        transfer.write(
            self.backend.ranks, path("directory", directory), self._checkpoint().capture()
        )

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Continue from a checkpoint, or from the newest in a `Checkpoints` folder.

        If anything is wrong with it, this raises `CheckpointError` and nothing changes.

        A buffer that has grown loads if its module's own `load_state_dict` copes. A stateful metric
        that is new is reported from the first epoch or period that it sees whole.
        """
        if self._training:
            raise ConfigError(
                "A callback cannot load. Call stop(), and load once fit has returned."
            )
        self._note_start()
        self._checkpoint().load(path("directory", directory))

    def _make_engines(self) -> PhaseEngines:
        recipe = dataclasses.replace(self._recipe, on_compile=self.logger.on_compile)
        parts = [(p.name, p.every, recipe.for_phase(p)) for p in recipe.phases] or [("", 1, recipe)]
        return PhaseEngines(
            [PhaseEngine(name, n, own.optimizers, self.make_engine(own)) for name, n, own in parts]
        )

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
        optional: dict[str, object] = {stored.SCALER: self.scaler} if self.scaler else {}
        if self._stateful.metrics:
            optional[stored.METRICS] = self._stateful
        if self._ema:
            optional[stored.AVERAGE] = self._ema._bound()
        optional.update(self._callbacks.with_state())
        run = self._recipe, self._state, self._metrics, self.logger, self._random
        return RunCheckpoint(self.backend, *run, required=required, optional=optional)

    def _note_start(self) -> None:
        if not self._started:
            # Before the modes are noted, or a resume would take this for the run's own change.
            groups = [
                g for each in self.optimizers for g in self.backend.optimizers.parameters(each)
            ]
            self.backend.weights(self.model).set_training_modes([p for g in groups for p in g])
            things = [self.model, *self.optimizers, *self._schedulers.by_name.values()]
            named = {f"{n}": each for n, each in enumerate([*things, *self._extras.values()])}
            objects.note_start(self.backend, named, again=True)
            require_same_ema(self._ema, self.backend.ranks)
            self._started = True
        self.logger.start()

    def _require_one_model(self, loader: Iterable[Batch]) -> None:
        if not self._has_one_model:
            features = loader.features() if isinstance(loader, Loader) else None
            own_weights.require_one_model(self.backend, self.model, features)
            self._has_one_model = True

    @contextlib.contextmanager
    def _attached(self, loader: Iterable[Batch]) -> Iterator[None]:
        if not self.optimizers:
            raise ConfigError("This runner has no optimizer. Give backend.runner one to train.")
        check_model(self.backend, self.model, self.optimizers)  # Parameters can be replaced.
        self._note_start()
        self._require_one_model(loader)
        self._state.require_whole_updates()
        own_weights.note_replicated(self.backend, self.model)
        self._random.start_training()
        self._data.attach(loader, self.epoch)
        self.backend.optimizers.set_epoch(self.optimizers, self.epoch)
        self._agreement.agree_on_stopping()
        if self.backend.ranks.any(self._metrics.totals.begun)[0]:  # An error ended the last call.
            self._metrics.flush()
        elif self._state.forget_diverged_loss():
            self.backend.ranks.notice(
                "The saved loss of this epoch is not finite, so it starts afresh."
            )
        restarts.warn_if_starting_over(self.updates, self.backend.local_rank)
        self._training = True
        try:
            observing = (each.during_training(self) for each in self._callbacks.observers)
            with watch.training(self.updates), entered(observing):
                yield
        finally:
            self._training = False

    def _train(self, until: float, checkpointer: Checkpointer | None) -> None:
        if not (self._state.epoch_started or self._agreement.stopping):
            self._state.epoch_started = True  # Already, in case a callback saves.
            try:
                self._callbacks.call("on_epoch_start", self)
            except BaseException:
                self._state.epoch_started = False
                raise
        self._schedulers.refuse_idle_after_an_epoch()
        self._loop.run(self, until, checkpointer)

    def _period_end(self, every: int | None) -> float:
        started = self.updates - self._state.period.updates
        return math.inf if every is None else (started // every + 1) * every

    def _end_what_is_due(
        self, valid: Validation | None, every: int | None, checkpointer: Checkpointer | None
    ) -> None:
        due = self._data.finished if every is None else self.updates >= self._period_end(every)
        evaluation = self._end_period(valid, checkpointer) if due else None
        if self._data.finished:
            self._end_epoch(evaluation)
            if checkpointer:
                checkpointer.save()
        self._agreement.agree_on_stopping()

    def _end_period(
        self, valid: Validation | None, checkpointer: Checkpointer | None
    ) -> EpochResult | None:
        history = self._state.history
        if self._state.period.begun:  # Or else it has ended already.
            result, has_loss = self._period_result(valid, complete=True)
            history.append(result)
            self._state.period = Totals()
            self._stateful.end("period")
            if has_loss:
                self._schedulers.end_period(result.valid or result)
            self._report_period(result, checkpointer)
        return history[-1].valid if history else None

    def _unfinished_period(
        self, valid: Validation | None, checkpointer: Checkpointer | None
    ) -> list[EpochResult]:
        if not self._state.period.begun:
            return []
        with self.backend.generators([self.model]).preserved():  # An unbroken run has no such pass.
            result, _ = self._period_result(valid, complete=False)
        self._report_period(result, checkpointer)
        return [result]

    def _report_period(self, period: EpochResult, checkpointer: Checkpointer | None) -> None:
        if period.valid:
            self._callbacks.call("on_evaluate", self, period.valid)
            if checkpointer:
                checkpointer.keep_if_best(period.valid, last=not period.complete)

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
        self._callbacks.call("on_epoch_end", self, result)
        return result

    def _evaluate(self, loader: Iterable[Batch]) -> tuple[EpochResult, bool]:
        if self._recipe.step is None and self._recipe.loss is None and not self._recipe.phases:
            raise ConfigError("To evaluate, give backend.runner a loss or a step.")
        keras_rules.check_evaluation(self._recipe)
        stateful = StatefulMetrics(self.backend, self._recipe.stateful_metrics)
        epoch = self._current_epoch()
        with self._inferring(loader) as batches:
            return inference.evaluate(self.backend, self._phases, batches, stateful, epoch)

    @contextlib.contextmanager
    def _inferring(self, loader: Iterable[Batch]) -> Iterator[inference.Pass]:
        self._require_one_model(loader)
        self._data.release(loader)
        self._random.put_back()
        evaluating = modes.evaluating(self.backend, self.optimizers)
        with evaluating, self._callbacks.during("during_evaluation", self):
            batches = as_loader(self.backend, loader)
            yield inference.Pass(self.backend, batches, self._random, within_fit=self._training)

    def _current_epoch(self) -> int:
        """The epoch that trained the weights last."""
        begun = self._state.totals.begun or self._metrics.totals.begun
        return self.epoch if begun else max(self.epoch - 1, 0)


def _with_built_ins(callbacks: list[Any], progress: bool | None, recipe: Recipe) -> list[Any]:
    """The user's callbacks, with the progress bar if it is wanted, and the recorder likewise."""
    wanted = is_interactive() if progress is None else flag("progress", progress)
    if wanted and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks = [ProgressBar(), *callbacks]
    if (request := recording.current()) is None:
        return callbacks
    from xaccel.diagnostics.runner_recorder import RunnerRecorder  # Only such a run imports it.

    phases = {phase.name: as_list(phase.optimizer) for phase in recipe.phases}
    recorder = RunnerRecorder(
        request,
        phases or {"": recipe.optimizers},
        precision=recipe.precision,
        accumulate=recipe.accumulate,
        compiled=recipe.compile,
    )
    # The curves in files and trackers belong to the real run.
    return [*(each for each in callbacks if not isinstance(each, StoredLog)), recorder]
