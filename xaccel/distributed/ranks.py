"""Messages between the ranks' hosts: `Ranks` sends values, and a `Transport` carries the bytes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from xaccel import heartbeat
from xaccel.contract.types import Array, State
from xaccel.errors import XaccelError
from xaccel.storage import pack, unpack

_LENGTH = struct.Struct("<Q")


class Transport(ABC):
    """For backends: how bytes travel between the ranks' hosts, without waiting for the device.

    Every rank calls the same methods in the same order. A job of one process calls none.
    """

    @abstractmethod
    def union(self, bits: bytes) -> bytes:
        """The bitwise or of the ranks' bytes, which are few and all of one length.

        It runs in every update, so no rank should handle a message from each of the others.
        """

    def start_union(self, bits: bytes) -> Callable[[], bytes]:
        """Begin `union`. The function that it returns must be called before any other method.

        By default all is done at once. Override it if a rank can go on working meanwhile.
        """
        result = self.union(bits)
        return lambda: result

    @abstractmethod
    def combine(self, payload: bytes, function: Callable[[Iterator[bytes]], bytes]) -> bytes:
        """On every rank, what `function` returns on rank 0, where it reads all ranks' payloads.

        They come in rank order, and may have any length, even 0. Receive a large one only when
        `function` asks for it, so that rank 0 never holds them all.
        """

    def share(self, payload: bytes) -> list[bytes]:
        """Every rank's payload, in rank order. Their lengths may differ.

        By default they go through `combine`. Override it if the library has an all-gather.
        """
        joined = self.combine(_LENGTH.pack(len(payload)) + payload, b"".join)
        payloads, end = [], 0
        while end < len(joined):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(joined, end)[0]
            payloads.append(joined[start:end])
        return payloads

    def swap(self, messages: Sequence[Array], rank: int) -> list[Array]:
        """An all-to-all of arrays of bytes: it sends one to each rank, and gets one from each.

        `rank` is this one's. By default they go through `share`, which is slow for many ranks.
        """
        shared = [self.share(message.tobytes()) for message in messages]
        return [np.frombuffer(bytearray(payload), np.uint8) for payload in shared[rank]]


class _OneProcess(Transport):
    def union(self, bits: bytes) -> bytes:
        return bits

    def combine(self, payload: bytes, function: Callable[[Iterator[bytes]], bytes]) -> bytes:
        return function(iter([payload]))


class Ranks:
    """For backends: the processes of a job, as `backend.ranks`.

    Every rank must make the same calls in the same order, except for `notice`.

    Attributes:
        rank: this process's number.
        size: the number of processes.
        is_main: whether `rank` is 0.
    """

    def __init__(self, rank: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        assert transport is not None or size == 1
        self.rank = rank
        self.size = size
        self.is_main = rank == 0
        self.same_random_state = True  # Until each has been given a random stream of its own.
        self._transport = transport if transport is not None and size > 1 else _OneProcess()
        self._later_flags: Callable[[], Sequence[bool]] | None = None
        self._later_answer = b""

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """For each flag, whether any rank has it set."""
        heartbeat.beat()
        if self.size == 1:
            return flags
        return tuple(map(bool, self.union(bytes(flags))))

    def start_any(self, *flags: bool) -> Callable[[], tuple[bool, ...]]:
        """Begin `any`, and return the function that ends it. Send nothing else in between."""
        heartbeat.beat()
        finish = self._start_union(bytes(flags))
        return lambda: tuple(map(bool, finish()))

    def any_later(self, flags: Callable[[], Sequence[bool]]) -> Callable[[], tuple[bool, ...]]:
        """`any(*flags())`, sent along with the next flags that the ranks exchange for any reason.

        The function that it returns gives the answer. It sends them itself if nothing else has.
        """

        def answer() -> tuple[bool, ...]:
            if self._later_flags is not None:
                self.union(b"")
            return tuple(map(bool, self._later_answer))

        self._later_flags = flags
        return answer

    def union(self, bits: bytes) -> bytes:
        """The bitwise or of the ranks' bytes, all of one length."""
        return self._start_union(bits)()

    def share(self, value: State) -> list[State]:
        """Every rank's value, in rank order. It may hold whatever a checkpoint can."""
        heartbeat.beat()
        if self.size == 1:
            return [value]
        return [unpack(data) for data in self._transport.share(pack(value))]

    def swap(self, arrays: Sequence[Array]) -> list[Array]:
        """Send an array to each rank, and get one from each, flat. All have one dtype."""
        heartbeat.beat()
        messages = [array.ravel().view(np.uint8) for array in arrays]
        found = messages if self.size == 1 else self._transport.swap(messages, self.rank)
        return [message.view(arrays[0].dtype) for message in found]

    def from_main(self, value: State) -> State:
        """Rank 0's value. What the others give is ignored, and is not sent."""
        heartbeat.beat()
        if self.size == 1:
            return value
        return unpack(self.combine_bytes(pack(value) if self.is_main else b"", next))

    def to_main(self, payload: bytes) -> list[bytes]:
        """On rank 0, every rank's payload in rank order. On the others, an empty list."""
        found: list[bytes] = []

        def keep(payloads: Iterator[bytes]) -> bytes:
            found.extend(payloads)
            return b""

        self.combine_bytes(payload, keep)
        return found

    def combine(self, value: State, function: Callable[[Iterator[State]], State]) -> State:
        """`function` of the ranks' small values. It runs on rank 0 alone, so it must not raise."""
        heartbeat.beat()
        if self.size == 1:
            return function(iter([value]))
        return unpack(
            self.combine_bytes(pack(value), lambda found: pack(function(map(unpack, found))))
        )

    def combine_bytes(self, payload: bytes, function: Callable[[Iterator[bytes]], bytes]) -> bytes:
        """`combine` for bytes, which are sent as they are."""

        def read_all(payloads: Iterator[bytes]) -> bytes:
            result = function(payloads)
            # A payload that `function` left unread would be taken for the next call's.
            collections.deque(payloads, maxlen=0)
            return result

        return self._transport.combine(payload, read_all)

    def first_unlike(self, value: Hashable) -> tuple[int, State] | None:
        """The first rank whose value is not this one's, and that value. None if all agree."""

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

    def _start_union(self, bits: bytes) -> Callable[[], bytes]:
        flags, self._later_flags = self._later_flags, None
        if flags is None:
            return self._transport.start_union(bits)
        finish = self._transport.start_union(bits + bytes(flags()))

        def own_part() -> bytes:
            both = finish()
            self._later_answer = both[len(bits) :]
            return both[: len(bits)]

        return own_part

    def _first_failure(self, message: str | None) -> tuple[int, State] | None:
        return self.first_unlike(message) if self.any(message is not None)[0] else None
