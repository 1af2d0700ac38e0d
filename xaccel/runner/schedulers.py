"""The framework's own learning-rate schedulers, stepped for each epoch or each update."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from xaccel.arguments import choice
from xaccel.errors import ConfigError
from xaccel.optimizers import RECORDS


class Schedulers:
    def __init__(self, pairs: Sequence[tuple[Any, str]]) -> None:
        if not isinstance(pairs, (list, tuple)) or not all(map(_is_pair, pairs)):
            raise ConfigError(
                'schedulers must be a list of (scheduler, "epoch" | "update") pairs, where each '
                "scheduler has a step method. xaccel.schedules go to optimizers.create instead."
            )
        for scheduler, per in pairs:
            name = type(scheduler).__name__
            choice("scheduler interval", per, ("epoch", "update"))
            if per == "update" and _needs_loss(scheduler):
                raise ConfigError(f'{name} needs a loss, so pair it with "epoch".')
            record = RECORDS.get(getattr(scheduler, "optimizer", self))
            if record and record.schedule:
                raise ConfigError(
                    f"{name}'s optimizer has a schedule already. Keep one of the two."
                )
        self.by_name = {f"scheduler {i} {type(s).__name__}": s for i, (s, _) in enumerate(pairs)}
        self._per_update = [scheduler for scheduler, per in pairs if per == "update"]
        self._per_epoch = [scheduler for scheduler, per in pairs if per == "epoch"]

    def end_update(self) -> None:
        for scheduler in self._per_update:
            scheduler.step()

    def end_epoch(self, loss: float) -> None:
        for scheduler in self._per_epoch:
            scheduler.step(*([loss] if _needs_loss(scheduler) else []))


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, (list, tuple)) and len(pair) == 2 and hasattr(pair[0], "step")


def _needs_loss(scheduler: Any) -> bool:
    """Whether `step` needs an argument, as ReduceLROnPlateau's does."""
    parameters = inspect.signature(scheduler.step).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
