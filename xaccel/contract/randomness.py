"""The process's random generators, seeded, saved and restored as one."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xaccel.contract.types import State
from xaccel.storage.validation import malformed

_MT19937_BYTES = 624 * 4 + 4  # Its words, and its place among them.
# What CPython keeps inside a generator's own object, after the header.
_PYTHON_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
_PYTHON: Any = getattr(random.getstate, "__self__", None)
_numpy_bits: Any = getattr(np.random, "get_bit_generator", lambda: None)
_GOLDEN_RATIO = 0x9E3779B9


class RandomSource(ABC):
    """One global generator. It must pickle, since loader workers get it."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed it with a number below 2**32."""

    @abstractmethod
    def get_state(self) -> State:
        """Its state, as numbers, bytes and tuples that `==` can compare."""

    @abstractmethod
    def set_state(self, state: State) -> None:
        """Return it to a state from `get_state`."""

    def snapshot(self) -> State:
        """Its state for `restore`. It is taken in every update, so must not wait for a device."""
        return self.get_state()

    def restore(self, snapshot: State) -> None:
        """Return it to a `snapshot`."""
        self.set_state(snapshot)

    def reseed(self, seed: int) -> None:
        """`seed`, before a micro-batch. Override it if that can be quicker."""
        self.seed(seed)


class _MersenneTwister(RandomSource):
    """Reading its state takes long, so `snapshot` first sees whether its memory has changed."""

    _last: tuple[bytes, State] = (b"", None)

    def _unless_unchanged(self, memory: bytes, *, stale: bool) -> State:
        if stale or memory != self._last[0]:
            self._last = memory, self.get_state()
        return self._last[1]


@functools.lru_cache(maxsize=4)
def _memory_of(generator: Any) -> Any:
    """A view of a Mersenne Twister's words, or None. The cache keeps the generator alive."""
    if isinstance(generator, np.random.MT19937):
        return (ctypes.c_char * _MT19937_BYTES).from_address(generator.ctypes.state_address)
    if type(generator) is random.Random and _PYTHON_BYTES >= _MT19937_BYTES:
        return (ctypes.c_char * _PYTHON_BYTES).from_address(id(generator) + object.__basicsize__)
    return None


class PythonRandom(_MersenneTwister):
    def seed(self, seed: int) -> None:
        random.seed(seed)

    reseed = seed

    def get_state(self) -> State:
        return random.getstate()

    def set_state(self, state: State) -> None:
        version, words, gauss = state  # It checks all but the last.
        random.setstate((version, words, None if gauss is None else float(gauss)))

    def snapshot(self) -> State:
        if (memory := _memory_of(_PYTHON)) is None:
            return self.get_state()
        stale = self._last[1] is None or _PYTHON.gauss_next != self._last[1][2]
        return self._unless_unchanged(memory.raw, stale=stale)


class NumpyRandom(_MersenneTwister):
    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    reseed = seed

    def get_state(self) -> State:
        state: State = np.random.get_state()
        return (state[0], state[1].astype("<u4").tobytes(), *state[2:])

    def set_state(self, state: State) -> None:
        name, keys, *rest = state
        self._last = (b"", None)
        np.random.set_state((name, np.frombuffer(keys, "<u4").tolist(), *rest))  # A list is faster.

    def snapshot(self) -> State:
        if (memory := _memory_of(_numpy_bits())) is None:
            return self.get_state()
        stale = self._last[1] is None or self._last[1][3]  # A spare normal is kept elsewhere.
        return self._unless_unchanged(memory.raw, stale=stale)

    def restore(self, snapshot: State) -> None:
        last = self._last
        self.set_state(snapshot)
        if last[1] is snapshot:
            self._last = last


class Generators:
    """Several generators by name."""

    def __init__(self, sources: Mapping[str, RandomSource]) -> None:
        self.sources = dict(sources)

    def to_undo(self) -> Generators:
        """Those whose draws the runner undoes after an error. An engine may undo others itself."""
        return self

    def seed(self, seed: int) -> None:
        for source in self.sources.values():
            source.seed(seed)

    def get_state(self) -> dict[str, State]:
        return {name: source.get_state() for name, source in self.sources.items()}

    def reseed(self, seed: int) -> None:
        """Before a micro-batch. Each gets another seed, since several have the same algorithm."""
        for source in self.sources.values():
            source.reseed(seed % 2**32)
            seed += _GOLDEN_RATIO

    def snapshot(self) -> list[State]:
        """Their states for `restore`, taken quickly. Those of the host's can be compared."""
        return [source.snapshot() for source in self.sources.values()]

    def restore(self, snapshot: list[State]) -> None:
        for source, state in zip(self.sources.values(), snapshot):
            source.restore(state)

    def set_state(self, state: Mapping[str, State]) -> None:
        """Restore each generator that `state` names."""
        for name, source in self.sources.items():
            if name in state:
                source.set_state(state[name])

    def validate(self, state: Mapping[str, State]) -> None:
        """Raise `CheckpointError` if `set_state` would fail."""
        with self.preserved():
            try:
                self.set_state(state)
            except Exception as error:
                raise malformed(f"a random generator refuses its state with {error!r}") from error

    def reseed_for_rank(self, rank: int) -> None:
        """Move each generator to a stream of this rank's own. Rank 0 keeps the one it has."""
        if rank:
            for source in self.sources.values():
                source.seed(derive_seed(source.get_state(), rank))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo, on leaving, whatever was drawn or seeded inside."""
        state = self.get_state()
        try:
            yield
        finally:
            self.set_state(state)

    @contextlib.contextmanager
    def seeded(self, *parts: object) -> Iterator[None]:
        """Inside, what is drawn depends on nothing but `parts`. It is undone on leaving."""
        with self.preserved():
            self.seed(derive_seed(*parts))
            yield


def derive_seed(*parts: object) -> int:
    """A seed below 2**32 that depends on nothing but `parts`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")
