"""Where other code joins the training loop: `Callback`, and the `Observer` of an update's parts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from xaccel.contract.engine import Update, UpdateResult
from xaccel.contract.results import EpochResult, Status
from xaccel.contract.types import Batch, Model, Optimizer


class Runner(Protocol):
    """What xaccel's own callbacks use of the `EpochRunner` that they are given. All is public."""

    backend: Any
    logger: Any
    model: Model
    optimizers: list[Optimizer]

    @property
    def epoch(self) -> int: ...
    @property
    def updates(self) -> int: ...
    @property
    def last_result(self) -> EpochResult | None: ...
    def metric_names(self, valid: Iterable[Batch]) -> list[str] | None: ...
    def status(self) -> Status: ...
    def stop(self) -> None: ...


class Callback:
    """Runs on every rank, outside compiled code. Define only the methods that you need.

    `runner` is the `EpochRunner`. If the callback has `state_dict` and `load_state_dict`, each
    rank's state is saved in checkpoints.

    Example:
        ```py
        class Report(xaccel.Callback):
            def on_epoch_end(self, runner, result):
                runner.backend.print(result.epoch, result.loss)
        ```
    """

    def check_fit(self, runner: Any, valid: Iterable[Batch] | None) -> None:
        """Before `fit` does anything. Raise `ConfigError` if this callback cannot serve it."""

    def on_epoch_start(self, runner: Any) -> None:
        """Before an epoch's first batch, and not again when that epoch resumes."""

    def on_update(self, runner: Any) -> None:
        """After each update that was applied."""

    def on_evaluate(self, runner: Any, result: EpochResult) -> None:
        """After each evaluation."""

    def on_epoch_end(self, runner: Any, result: EpochResult) -> None:
        """After each epoch, and after the evaluation that `fit` follows it with."""

    def during_fit(self, runner: Any) -> contextlib.AbstractContextManager[object]:
        """A context that `fit` enters once it has resumed, and leaves when its training ends."""
        return contextlib.nullcontext()

    def during_evaluation(self, runner: Any) -> contextlib.AbstractContextManager[object]:
        """A context around each pass that evaluates or predicts. `on_evaluate` comes after it."""
        return contextlib.nullcontext()


class Observer(Callback):
    """A callback that also sees inside each update, as `EMA`, `Profiler` and the recorder do."""

    def attach(self, runner: Runner) -> None:
        """As the runner is made. Raise `ConfigError` if this observer cannot serve it."""

    def during_training(self, runner: Runner) -> contextlib.AbstractContextManager[object]:
        """A context around the training of each `fit` and `train_epoch`."""
        return contextlib.nullcontext()

    def before_update(self, runner: Runner) -> None:
        """Before an update's micro-batches are read. The ranks have the same weights by then."""

    def around_phase(
        self, phase: str, run: Callable[[Update], UpdateResult], update: Update
    ) -> UpdateResult:
        """Return `run(update)`, which is the engine's work. An ordinary run's `phase` is ""."""
        return run(update)

    def after_update(self, runner: Runner) -> None:
        """The last part of an update that was applied, before any `on_update` is called."""
