"""`Callback`: where other code joins the training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xaccel.contract.types import Batch

if TYPE_CHECKING:
    from xaccel.training.runner import EpochRunner
    from xaccel.training.totals import EpochResult


class Callback:
    """Runs on every rank, outside compiled code. Define only the methods that you need.

    If it has `state_dict` and `load_state_dict`, each rank's state is saved in checkpoints.

    Example:
        ```py
        class Report(xaccel.Callback):
            def on_epoch_end(self, runner, result):
                runner.backend.print(result.epoch, result.loss)
        ```
    """

    def check_fit(self, runner: EpochRunner, valid: Iterable[Batch] | None) -> None:
        """Before `fit` does anything. Raise `ConfigError` if this callback cannot serve it."""

    def on_epoch_start(self, runner: EpochRunner) -> None:
        """Before an epoch's first batch, and not again when that epoch resumes."""

    def on_update(self, runner: EpochRunner) -> None:
        """After each update that was applied."""

    def on_evaluate(self, runner: EpochRunner, result: EpochResult) -> None:
        """After each evaluation."""

    def on_epoch_end(self, runner: EpochRunner, result: EpochResult) -> None:
        """After each epoch, and after the evaluation that `fit` follows it with."""

    def during_fit(self, runner: EpochRunner) -> contextlib.AbstractContextManager[object]:
        """A context that `fit` enters once it has resumed, and leaves when its training ends."""
        return contextlib.nullcontext()

    def during_evaluation(self, runner: EpochRunner) -> contextlib.AbstractContextManager[object]:
        """A context around each pass that evaluates or predicts. `on_evaluate` comes after it."""
        return contextlib.nullcontext()


class LoopCallback(Callback):
    """A built-in callback that also takes part in the update itself."""

    def _bind(self, runner: EpochRunner) -> None:
        """As the runner is made. Raise `ConfigError` if this callback cannot serve it."""

    def _during_training(self, runner: EpochRunner) -> contextlib.AbstractContextManager[object]:
        """A context around the training of each `fit` and `train_epoch`."""
        return contextlib.nullcontext()

    def _before_update(self, runner: EpochRunner) -> None:
        """Before an update's batches are read. The ranks have the same weights by then."""

    def _finish_update(self, runner: EpochRunner) -> None:
        """The last part of an update that was applied, before any callback hears of it."""
