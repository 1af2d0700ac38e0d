"""What the ranks tell each other on the host, over the routes that the backend supplies."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator

from xaccel import heartbeat
from xaccel.contract.types import State
from xaccel.distributed.routes import Exchange, ExchangeRoute, MainRoute, ThroughMain
from xaccel.errors import XaccelError
from xaccel.storage import pack, unpack

# Among so few, one exchange is quicker than a trip to rank 0 and back, and each update makes one.
_FEW_RANKS = 8


class Ranks:
    """For backends: the processes of a job, as `backend.ranks`.

    Every rank must make the same calls in the same order, except for `notice`.

    Attributes:
        rank: this process's number.
        size: the number of processes.
        is_main: whether `rank` is 0.
    """

    def __init__(
        self, rank: int, size: int, exchange: Exchange, through_main: ThroughMain | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self.is_main = rank == 0
        self.same_random_state = True  # Until each has been given a random stream of its own.
        self._exchange = exchange
        self.route = (
            MainRoute(rank, size, exchange, through_main)
            if through_main
            else ExchangeRoute(rank, size, exchange)
        )

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """For each flag, whether any rank has it set."""
        heartbeat.beat()
        if self.size == 1:
            return flags
        return tuple(map(bool, self.union(bytes(flags))))

    def union(self, bits: bytes) -> bytes:
        """The bitwise or of the ranks' bytes, all of one length."""
        if self.size <= _FEW_RANKS:
            return _bitwise_or(self._exchange(bits)) if self.size > 1 else bits
        return self.route.combine(bits, _bitwise_or, same_length=True)

    def share(self, value: State) -> list[State]:
        """Every rank's value, in rank order. It may hold whatever a checkpoint can."""
        heartbeat.beat()
        if self.size == 1:
            return [value]
        return [unpack(data) for data in self.route.share(pack(value))]

    def from_main(self, value: State) -> State:
        """Rank 0's value. What the others give is ignored, and is not sent."""
        heartbeat.beat()
        if self.size == 1:
            return value
        return unpack(self.route.from_main(pack(value) if self.is_main else b""))

    def combine(self, value: State, function: Callable[[Iterator[State]], State]) -> State:
        # `function` of the ranks' small values. It may run on rank 0 alone, so it must not raise.
        heartbeat.beat()
        if self.size == 1:
            return function(iter([value]))

        def answer(payloads: Iterator[bytes]) -> bytes:
            return pack(function(map(unpack, payloads)))

        return unpack(self.route.combine(pack(value), answer, same_length=False))

    def first_unlike(self, value: Hashable) -> tuple[int, State] | None:
        # The first rank whose value is not this one's, and that value.
        def first_two(values: Iterator[State]) -> list[tuple[int, State]]:
            first = next(values)
            others = ((rank, each) for rank, each in enumerate(values, 1) if each != first)
            return [(0, first), *itertools.islice(others, 1)]

        return next((pair for pair in self.combine(value, first_two) if pair[1] != value), None)

    @contextlib.contextmanager
    def failing_together(self, kind: type[XaccelError]) -> Iterator[None]:
        """If the block fails on any rank, raise on the others too, as `kind`."""
        try:
            yield
        except Exception as error:
            self._first_failure(f"{type(error).__name__}: {error}")
            raise
        if failure := self._first_failure(None):
            raise kind(f"Rank {failure[0]} failed with {failure[1]}")

    def notice(self, message: str) -> None:
        """Warn the user once, rather than once for each rank."""
        if self.is_main:
            logging.getLogger("xaccel").warning("%s", message)

    def _first_failure(self, message: str | None) -> tuple[int, State] | None:
        return self.first_unlike(message) if self.any(message is not None)[0] else None


def _bitwise_or(payloads: Iterable[bytes]) -> bytes:
    bits = length = 0
    for payload in payloads:
        bits, length = bits | int.from_bytes(payload, "big"), len(payload)
    return bits.to_bytes(length, "big")
