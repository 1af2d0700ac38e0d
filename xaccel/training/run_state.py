"""How far a run has come: its counters, its running totals and its history."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from xaccel.checkpoints.files import History
from xaccel.contract.types import State
from xaccel.storage.stored import RUN_STATE, SavedResult, SavedRun, SavedTotals
from xaccel.storage.validation import validate
from xaccel.training import output_losses
from xaccel.training.log_state import LogState
from xaccel.training.totals import EpochResult, Totals


@dataclass(frozen=True)
class Status:
    """A look at the epoch under way from one rank, for progress bars and logs.

    Attributes:
        loss: the epoch's so far. Other ranks' latest batches are not in it.
        samples: the epoch's so far, taking the other ranks to have read as many as this one.
        batches_left: in this epoch, if the loader can tell.
    """

    loss: float
    samples: int
    batches_left: int | None


@dataclass
class RunState:
    """The same on every rank. `period` runs from the last entry of `history`."""

    per_rank = False  # So that a save does not compare the ranks' whole histories.

    epoch: int = 0
    updates: int = 0
    epoch_started: bool = False
    totals: Totals = field(default_factory=Totals)
    period: Totals = field(default_factory=Totals)
    history: list[EpochResult] = field(default_factory=list)
    logs: LogState = field(default_factory=LogState)

    def __post_init__(self) -> None:
        self._saved_history = History(self.history, _saved_result)

    def forget_diverged_loss(self) -> bool:
        """Drop a loss that is not finite from the running totals. Return whether there was one."""
        spoilt = [t for t in (self.totals, self.period) if not math.isfinite(t.mean("loss"))]
        for totals in spoilt:
            for name in ("loss", *output_losses.terms(totals.means)):
                del totals.means[name]
        return bool(spoilt)

    def state_dict(self) -> SavedRun:
        self._saved_history.items = self.history
        saved = SavedRun(
            epoch=self.epoch,
            updates=self.updates,
            epoch_started=self.epoch_started,
            totals=_fields(self.totals, SavedTotals),
            period=_fields(self.period, SavedTotals),
            history=cast(list[SavedResult], self._saved_history),
        )
        if self.logs.run_id:
            saved["logs"] = self.logs.saved()
        return saved

    def load_state_dict(self, state: SavedRun) -> None:
        validate(state, SavedRun, repr(RUN_STATE))
        self.epoch, self.updates = state["epoch"], state["updates"]
        self.totals, self.period = Totals(**state["totals"]), Totals(**state["period"])
        self.logs = LogState(state.get("logs"), resumed_at=self.updates)
        self.epoch_started = state.get("epoch_started", self.totals.begun)
        self.history = [_result(entry) for entry in state["history"]]


def _fields(thing: object, saved: type) -> State:
    """The fields that the format names, so that renaming one is an error and not a new format."""
    return {name: getattr(thing, name) for name in saved.__annotations__}


def _saved_result(result: EpochResult) -> SavedResult:
    saved: SavedResult = _fields(result, SavedResult)
    return {**saved, "valid": _saved_result(result.valid) if result.valid else None}


def _result(entry: Mapping[str, Any]) -> EpochResult:
    return EpochResult(**{**entry, "valid": entry["valid"] and _result(entry["valid"])})
