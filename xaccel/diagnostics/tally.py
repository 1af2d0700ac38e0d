"""Statistics by name, which combine over batches and ranks in any order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from xaccel.contract.types import Array, State
from xaccel.diagnostics.record import Rows, stack_rows
from xaccel.distributed.ranks import Ranks


class Tally:
    """Each row is `sums` numbers that are added, and then some of which the largest is kept."""

    def __init__(self, sums: int) -> None:
        self._sums = sums
        self.rows: Rows = {}

    def add(self, name: str, values: Sequence[float] | Array) -> None:
        new = np.array(values, np.float64)
        if (old := self.rows.get(name)) is not None:
            cut = self._sums
            new = np.concatenate([old[:cut] + new[:cut], np.maximum(old[cut:], new[cut:])])
        self.rows[name] = new

    def over_ranks(self, ranks: Ranks) -> Rows:
        """Every rank must call it."""

        def merge(parts: Iterator[State]) -> State:
            total = Tally(self._sums)
            for names, matrix in parts:
                for name, row in zip(names, matrix):
                    total.add(name, row)
            return stack_rows(total.rows)

        return dict(zip(*ranks.combine(stack_rows(self.rows), merge)))
