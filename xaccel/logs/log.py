"""`Log`: the records of a run's loss and metrics, made on the main rank."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xaccel.arguments import whole
from xaccel.callbacks.callback import Callback
from xaccel.contract.types import Tree
from xaccel.errors import ConfigError

if TYPE_CHECKING:
    from xaccel.training.runner import EpochRunner
    from xaccel.training.totals import EpochResult

Record = dict[str, Any]


class Log(Callback):
    """Calls `function(record)` on the main rank, with the dict that `JsonLines` would write.

    There is a `train` record after each epoch, and a `valid` record after each evaluation. A
    resumed run makes the records since its checkpoint again.

    Args:
        every: also make an `update` record every so many updates.

    Example:
        ```py
        records = []
        runner = backend.runner(model, optimizer, step, callbacks=[Log(records.append, every=50)])
        ```
    """

    def __init__(self, function: Callable[[Record], object], *, every: int | None = None) -> None:
        if not callable(function):
            raise ConfigError(f"Log needs a function that takes a record, not {function!r:.80}.")
        self._function = function
        self._every = None if every is None else whole("every", every)

    def on_update(self, runner: EpochRunner) -> None:
        if self._every and runner.updates % self._every == 0 and runner.backend.is_main:
            recent = runner._state.logs.latest.get(self._every, {})
            loss = runner.status().loss if runner._state.totals.has_loss else math.nan
            values = {"loss": loss, **_rates(runner), **recent}
            self._report(runner, "update", runner.epoch, values)

    def on_evaluate(self, runner: EpochRunner, result: EpochResult) -> None:
        if runner.backend.is_main:
            self._report(runner, "valid", result.epoch, _values(result))

    def on_epoch_end(self, runner: EpochRunner, result: EpochResult) -> None:
        if runner.backend.is_main:
            values = {**_values(result), "skipped": result.skipped, **_rates(runner)}
            self._report(runner, "train", result.epoch, values)

    def _report(self, runner: EpochRunner, event: str, epoch: int, values: Record) -> None:
        self._write(event, epoch, runner.updates, values)

    def _write(self, event: str, epoch: int, updates: int, values: Record) -> None:
        record = {"event": event, "epoch": epoch, "updates": updates, "time": time.time()}
        self._function(_as_json({**record, **values}))


def scalars(event: str, values: Record) -> dict[str, float]:
    """A record's numbers, by the names of their curves."""
    named = {**values, **values.get("metrics", {})}
    return {f"{event}/{name}": x for name, x in named.items() if isinstance(x, (int, float))}


def _values(result: EpochResult) -> Record:
    names = ("loss", "metrics", "samples", "seconds", "peak_memory")
    return {name: getattr(result, name) for name in names if getattr(result, name) is not None}


def _rates(runner: EpochRunner) -> dict[str, float]:
    """The rates that the next update will use."""
    get_rates = runner.backend.optimizers.get_rates
    rates = [rate for optimizer in runner.optimizers for rate in get_rates(optimizer)]
    return {f"lr_{place}" if place else "lr": rate for place, rate in enumerate(rates)}


def _as_json(value: Any) -> Tree:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
