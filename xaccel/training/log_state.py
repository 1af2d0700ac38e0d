"""What logs need to know of a run. The runner keeps it, since a log may be on one rank alone."""

from __future__ import annotations

import math
import time
import uuid
from typing import Any

from xaccel.distributed.ranks import Ranks
from xaccel.storage.stored import SavedLogs, SavedTotals
from xaccel.training.totals import Totals


class LogState:
    """The same on every rank.

    Attributes:
        run_id: names the run, across its resumes. It is empty until the run has a log.
        starts: the times at which the run started, and resumed.
        resumed_at: the update of the checkpoint that it was loaded from, if any.
        latest: for each interval, what its last `update` record says of the updates in it.
    """

    def __init__(self, saved: SavedLogs | None = None, resumed_at: int | None = None) -> None:
        saved = saved or SavedLogs(run_id="", starts=[], recent={})
        self.run_id, self.starts = saved["run_id"], list(saved["starts"])
        self.resumed_at = resumed_at
        self.latest: dict[int, dict[str, Any]] = {}
        self._recent = {every: Totals(**totals) for every, totals in saved["recent"].items()}

    def start(self, ranks: Ranks, intervals: list[int]) -> None:
        """Go on with logs that have `update` records at these intervals."""
        new_id, now = ranks.from_main((uuid.uuid4().hex, time.time()))
        self.run_id = self.run_id or new_id
        self.starts.append(now)
        self._recent = {str(n): self._recent.get(str(n), Totals()) for n in intervals}

    def add(self, totals: Totals) -> None:
        for recent in self._recent.values():
            for name in recent.sums.keys() & totals.sums.keys():
                if recent.sums[name].shape != totals.sums[name].shape:  # An epoch has begun.
                    del recent.sums[name]
            recent.add(totals)

    def end_interval(self, every: int, grad_norm: float | None, loss_scale: float | None) -> None:
        totals, self._recent[str(every)] = self._recent[str(every)], Totals()
        result = totals.result(0, complete=True, computed={})
        values = {
            "recent_loss": result.loss if totals.has_loss else math.nan,
            "metrics": result.metrics,
            "grad_norm": grad_norm,
            "loss_scale": loss_scale,
            "samples_per_second": result.samples / max(result.seconds, 1e-9),
        }
        self.latest[every] = {name: value for name, value in values.items() if value is not None}

    def saved(self) -> SavedLogs:
        names = SavedTotals.__annotations__
        recent: dict[str, Any] = {
            every: {name: getattr(totals, name) for name in names}
            for every, totals in self._recent.items()
        }
        return SavedLogs(run_id=self.run_id, starts=list(self.starts), recent=recent)
