"""A runner's callbacks, checked once and called in order."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from xaccel.arguments import choice, flag
from xaccel.callbacks import ema
from xaccel.callbacks.callback import Callback, LoopCallback
from xaccel.callbacks.checkpointing import Saver
from xaccel.contract.types import Batch
from xaccel.distributed.ranks import Ranks
from xaccel.errors import ConfigError
from xaccel.keras.layout import extends_keras
from xaccel.logs.log import Log
from xaccel.logs.progress_bar import ProgressBar, is_interactive
from xaccel.logs.stored_log import StoredLog
from xaccel.storage import stored

if TYPE_CHECKING:
    from xaccel.training.loop import UpdateLoop
    from xaccel.training.runner import EpochRunner
    from xaccel.training.totals import EpochResult

_EVENTS = ("on_epoch_start", "on_update", "on_evaluate", "on_epoch_end")


class CallbackList:
    def __init__(self, callbacks: Iterable[Any], progress: bool | None) -> None:
        callbacks = () if callbacks is None else callbacks
        self._callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        for callback in self._callbacks:
            _check(callback)
        wanted = is_interactive() if progress is None else flag("progress", progress)
        if wanted and not any(isinstance(each, ProgressBar) for each in self._callbacks):
            self._callbacks.insert(0, ProgressBar())
        ema.require_one_average(self._callbacks)
        self._in_loop = [each for each in self._callbacks if isinstance(each, LoopCallback)]

    def record_with(self, recorder: Callback) -> None:
        """Put `recorder` in place of the stored logs, whose curves belong to the real run."""
        kept = [each for each in self._callbacks if not isinstance(each, StoredLog)]
        self._callbacks = [*kept, recorder]

    def bind(self, runner: EpochRunner) -> None:
        for callback in self._in_loop:
            callback._bind(runner)

    def check_ranks(self, ranks: Ranks) -> None:
        ema.require_same_average(self._callbacks, ranks)

    def check_fit(self, runner: EpochRunner, valid: Iterable[Batch] | None) -> None:
        self._call("check_fit", runner, valid)

    def log_intervals(self) -> list[int] | None:
        """For each log that has `update` records, the updates between them. None without logs."""
        logs = [each for each in self._callbacks if isinstance(each, Log)]
        return sorted({each._every for each in logs if each._every}) if logs else None

    def update_intervals(self) -> list[int]:
        """Callbacks can look at the model, or stop the run, only at multiples of these."""
        intervals = []
        for callback in self._callbacks:
            method = getattr(callback, "on_update", Callback.on_update)
            method = getattr(method, "__func__", method)
            if method in (Log.on_update, Saver.on_update):
                intervals.append(callback._every)
            elif method not in (Callback.on_update, ProgressBar.on_update):
                intervals.append(1)
        return sorted(set(filter(None, intervals)))

    def on_compile(self) -> None:
        for callback in self._callbacks:
            if isinstance(callback, ProgressBar):
                callback._say_compiling()

    @contextlib.contextmanager
    def closing_logs(self) -> Iterator[None]:
        """A scope around the whole of `fit`, its last evaluation included."""
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                if isinstance(callback, StoredLog):
                    stack.enter_context(callback._whole_fit())
            yield

    def with_state(self) -> dict[str, Any]:
        """The callbacks that a checkpoint saves, by names that other kinds do not affect."""
        seen: collections.Counter[str] = collections.Counter()
        named: dict[str, Any] = ema.saved_average(self._callbacks)
        for callback in self._callbacks:
            if hasattr(callback, "state_dict"):
                kind = type(callback).__name__
                named[stored.CALLBACK.format(kind=kind, place=seen[kind])] = callback
                seen[kind] += 1
        return named

    @contextlib.contextmanager
    def during_fit(self, runner: EpochRunner, saver: Callback | None) -> Iterator[None]:
        """`saver` starts first, to resume the others, and hears of events last, to save them."""
        savers = [saver] if saver else []
        with contextlib.ExitStack() as stack:
            for callback in savers + self._callbacks:
                if hasattr(callback, "during_fit"):
                    stack.enter_context(callback.during_fit(runner))
            before, self._callbacks = self._callbacks, self._callbacks + savers
            try:
                yield
            finally:
                self._callbacks = before

    @contextlib.contextmanager
    def during_training(self, runner: EpochRunner, loop: UpdateLoop) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._in_loop:
                stack.enter_context(each._during_training(runner))
                for hooks, hook in (
                    (loop.before_update, each._before_update),
                    (loop.finish_update, each._finish_update),
                ):
                    hooks.append(functools.partial(hook, runner))
                    stack.callback(hooks.pop)
            yield

    @contextlib.contextmanager
    def during_evaluation(self, runner: EpochRunner) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                if hasattr(callback, "during_evaluation"):
                    stack.enter_context(callback.during_evaluation(runner))
            yield

    def on_epoch_start(self, runner: EpochRunner) -> None:
        self._call("on_epoch_start", runner)

    def on_update(self, runner: EpochRunner) -> None:
        self._call("on_update", runner)

    def on_evaluate(self, runner: EpochRunner, result: EpochResult) -> None:
        self._call("on_evaluate", runner, result)

    def on_epoch_end(self, runner: EpochRunner, result: EpochResult) -> None:
        self._call("on_epoch_end", runner, result)

    def _call(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(*arguments)


def _check(callback: Any) -> None:
    name = type(callback).__name__
    if extends_keras(callback, "Callback"):
        raise ConfigError(
            f"{name} is a Keras callback, which only Keras's fit can call. Use one from "
            "xaccel.callbacks, fit(checkpoints=...) or a schedule, or write an xaccel.Callback."
        )
    methods = (*_EVENTS, "check_fit", "during_fit", "during_evaluation", "state_dict")
    if isinstance(callback, type) or not any(hasattr(callback, each) for each in methods):
        raise ConfigError(
            f"{callback!r} is not a callback. Give an object with any of {', '.join(_EVENTS)}. "
            "Checkpoints go to fit(checkpoints=...)."
        )
    for method in dir(type(callback)):
        if method.startswith("on_"):  # A misspelt event would never be called.
            choice(f"event of the callback {name}", method, _EVENTS)
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ConfigError(f"Give the callback {name} both state_dict and load_state_dict.")
