"""Keeps the ranks' collectives in one order, whatever each rank's batch makes it run.

FSDP needs every rank in every collective, and cannot tell whose weights it is given. So a pass
follows a plan: the collectives that the same pass needed last time. A rank "stands in" for those
that it does not need itself: it sends its rows of the weights, or zeros for the gradients. That is
all that a rank without rows ever does. None of it needs a message between the ranks.

A rank that needs one which the plan lacks stands in to the plan's end. There the ranks tell each
other on the host what they want, and agree on one collective at a time. What was really needed is
the next plan.
"""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import ClassVar

import xaccel
from xaccel.plugin import Ranks


class Point(enum.IntEnum):
    """Where ranks meet. Of several that they wait at, the first here is reached first."""

    GATHER = 0  # The step has called `backend.gather`.
    BATCH = 1
    EMPTY_BATCH = 2
    END = 3


class Collective:
    """One unit's all-gather or reduce-scatter. Every rank makes them in the same order."""

    _numbers = itertools.count(len(Point))
    _by_number: ClassVar[MutableMapping[int, Collective]] = weakref.WeakValueDictionary()
    highest = len(Point)

    def __init__(self, name: str, stand_in: Callable[[], None]) -> None:
        self.name, self.stand_in, self.number = name, stand_in, next(self._numbers)
        self._by_number[self.number], Collective.highest = self, self.number

    @classmethod
    def numbered(cls, number: int) -> Collective:
        return cls._by_number[number]


Plans = dict[tuple[Hashable, int], list[Collective]]


class CollectiveOrder:
    """One rank's place in a pass. Each meeting ends a plan, and starts the pass's next."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.end()

    def begin(
        self, plans: Plans | None, name: Hashable, guess: Sequence[Collective], *, backward: bool
    ) -> None:
        """Start a pass, by its `plans` or else by `guess`. With None, the ranks agree on each."""
        self.in_pass, self.backward = True, backward
        self._plans, self._name, self._meetings = plans, name, 0
        self._open_plan(() if plans is None else guess)

    def end(self) -> None:
        self.begin(None, None, (), backward=False)
        self.in_pass = False

    def wait_for(self, collective: Collective) -> None:
        """Return when every rank is about to make this collective."""
        if collective in self._plan[self._place :]:
            self._stand_in_until(self._plan.index(collective, self._place))
            self._needed |= 1 << self._place
            self._place += 1
        else:
            self._agree_one_by_one(collective.number)

    def meet(self, point: Point) -> Point:
        """Serve the other ranks until all are at some point, and return the first of those."""
        reached = Point(self._agree_one_by_one(point))
        if self._plans is not None:
            kept = [each for place, each in enumerate(self._plan) if self._needed >> place & 1]
            self._plans[self._name, self._meetings] = kept + self._added
        self._meetings += 1
        self._open_plan(())
        return reached

    def _open_plan(self, guess: Sequence[Collective]) -> None:
        self._plan = (self._plans or {}).get((self._name, self._meetings), list(guess))
        self._place = self._needed = 0
        self._added: list[Collective] = []

    def _stand_in_until(self, place: int) -> None:
        while self._place < place:
            self._plan[self._place].stand_in()
            self._place += 1

    def _agree_one_by_one(self, request: int) -> int:
        self._stand_in_until(len(self._plan))
        while True:
            requests = self._exchange(request)
            wanted = [Collective.numbered(each) for each in requests if each >= len(Point)]
            if not wanted:
                return requests[0]
            if not self.in_pass and len(requests) > 1:
                raise xaccel.ConfigError(
                    f"Only some ranks have called {wanted[0].name} by itself. Call the sharded "
                    "model as a whole, on every rank."
                )
            chosen = wanted[-1 if self.backward else 0]
            self._added.append(chosen)
            if chosen.number == request:
                return request
            chosen.stand_in()

    def _exchange(self, request: int) -> list[int]:
        """The ranks' distinct requests, in order. It also pools what they needed of the plan."""
        width = Collective.highest + 1
        mine = (self._needed << width | 1 << request).to_bytes(
            (width + len(self._plan) + 7) // 8, "big"
        )
        bits = int.from_bytes(self._ranks.union(mine), "big")
        self._needed = bits >> width
        return [number for number in range(width) if bits >> number & 1]
