"""The process's random generators, seeded, saved and restored as one."""

from __future__ import annotations

import contextlib
import ctypes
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


class RandomSource(ABC):
    """One global generator. It must pickle, since loader workers get it."""

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed it with a number below 2**32."""

    @abstractmethod
    def get_state(self) -> State:
        """Its state, as numbers, bytes and tuples that `==` can compare."""

    def _watched_state(self) -> State:
        """`get_state`, for a caller that asks again and again."""
        return self.get_state()

    @abstractmethod
    def set_state(self, state: State) -> None:
        """Return it to a state from `get_state`."""


class PythonRandom(RandomSource):
    _last: tuple[bytes, State] = (b"", None)

    def _watched_state(self) -> State:
        """Making 625 ints is slow, so first see whether the generator's memory has changed."""
        source: Any = getattr(random.getstate, "__self__", None)
        if _PYTHON_BYTES < _MT19937_BYTES or type(source) is not random.Random:
            return self.get_state()
        words = ctypes.string_at(id(source) + object.__basicsize__, _PYTHON_BYTES)
        if words != self._last[0] or vars(source)["gauss_next"] != self._last[1][2]:
            self._last = words, self.get_state()
        return self._last[1]

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def get_state(self) -> State:
        return random.getstate()

    def set_state(self, state: State) -> None:
        version, words, gauss = state  # It checks all but the last.
        random.setstate((version, words, None if gauss is None else float(gauss)))


class NumpyRandom(RandomSource):
    _last: tuple[bytes, State] = (b"", None)

    def _watched_state(self) -> State:
        """NumPy is slow to give its state, so first see whether its memory has changed."""
        bits = getattr(np.random, "get_bit_generator", object)()
        if not isinstance(bits, np.random.MT19937):
            return self.get_state()
        words = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        if words != self._last[0] or self._last[1][3]:  # A spare normal is kept elsewhere.
            self._last = words, self.get_state()
        return self._last[1]

    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    def get_state(self) -> State:
        state: State = np.random.get_state()
        return (state[0], state[1].astype("<u4").tobytes(), *state[2:])

    def set_state(self, state: State) -> None:
        name, keys, position, has_gauss, gauss = state
        self._last = (b"", None)
        np.random.set_state((name, np.frombuffer(keys, "<u4"), position, has_gauss, gauss))


class Generators:
    """Several generators by name."""

    def __init__(self, sources: Mapping[str, RandomSource]) -> None:
        self.sources = dict(sources)

    def seed(self, seed: int) -> None:
        for source in self.sources.values():
            source.seed(seed)

    def get_state(self) -> dict[str, State]:
        return {name: source.get_state() for name, source in self.sources.items()}

    def watched_state(self) -> dict[str, State]:
        """`get_state`, for a caller that asks again and again."""
        return {name: source._watched_state() for name, source in self.sources.items()}

    def set_state(self, state: Mapping[str, State]) -> None:
        """Restore each generator that `state` names."""
        for name in self.sources.keys() & state.keys():
            self.sources[name].set_state(state[name])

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
