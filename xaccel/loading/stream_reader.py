"""Reads a stream from a cursor. A worker may get it, so it holds no backend."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from xaccel import tree
from xaccel.errors import CheckpointError
from xaccel.loading.loader import Cursor
from xaccel.randomness import Generators, derive_seed
from xaccel.sharding import Sharding


@dataclass
class StreamReader:
    """Gives a stream's batches, or this rank's part of each global batch of its samples.

    Attributes:
        sharding: None for a stream of batches.
        seed: gives the stream random generators of its own, alike on every rank. With None it
            draws from the process's, as a plain `DataLoader` does in any other loop.
    """

    data: Any
    generators: Generators
    seed: int | None = None
    sharding: Sharding | None = None
    collate: Callable[[list[Any]], Any] = list
    opened: bool = False

    @property
    def stateful(self) -> bool:
        return hasattr(self.data, "state_dict") and hasattr(self.data, "load_state_dict")

    def must_skip(self, start: Cursor) -> bool:
        """Whether the only way to `start` is to read up to it."""
        under_way = self.opened and isinstance(self.data, Iterator)
        return bool(start.position) and not self.stateful and not under_way

    def state(self) -> Any:
        """The stream's own state now, if it keeps one."""
        return copy.deepcopy(self.data.state_dict()) if self.stateful else None

    def read(self, start: Cursor, resumable: bool) -> Iterator[tuple[Any, Any, Cursor]]:
        """Each batch, with the stream's first item in it and the cursor after it."""
        saved, skip = start.stream or {}, start.position if self.must_skip(start) else 0
        random = saved.get("random") if start.position else None
        self.opened = True
        if self.stateful and saved.get("state") is not None:
            self.data.load_state_dict(saved["state"])
        if self.seed is None:
            random = random or self.generators.get_state()
            items = self._replay(skip, random) if start.position else iter(self.data)
            pieces = zip(self._batches(items, start), itertools.repeat(random))
            yield from self._with_cursors(pieces, start, resumable)
        else:
            seeded = self._isolated(skip, None if skip else random, start)
            yield from self._with_cursors(seeded, start, resumable)

    def _with_cursors(
        self, pieces: Iterator[tuple[tuple[Any, Any, int], Any]], start: Cursor, resumable: bool
    ) -> Iterator[tuple[Any, Any, Cursor]]:
        position, keeps_state = start.position, resumable and self.stateful
        for (batch, first, count), random in pieces:
            position += count
            stream = {"random": random, "state": self.state() if keeps_state else None}
            yield batch, first, Cursor(start.epoch, position, None, stream)

    def _replay(self, skip: int, random: Any) -> Iterator[Any]:
        """Open the stream with the random state that it was first opened with."""
        with self.generators.set_aside():
            self.generators.set_state(random)
            return self._open(skip)

    def _isolated(
        self, skip: int, random: Any, start: Cursor
    ) -> Iterator[tuple[tuple[Any, Any, int], Any]]:
        generators = self.generators
        with generators.set_aside():
            generators.seed(derive_seed(self.seed, start.epoch))
            generators.set_state(random or {})
            batches = self._batches(self._open(skip), start)
            random = generators.get_state()
        while True:
            with generators.set_aside():
                generators.set_state(random)
                piece = next(batches, None)
                random = generators.get_state()
            if piece is None:
                return
            yield piece, random

    def _open(self, skip: int) -> Iterator[Any]:
        items: Iterator[Any] = iter(self.data)
        skipped = sum(1 for _ in itertools.islice(items, skip))
        if skipped < skip:
            raise CheckpointError(
                f"The stream ended after {skipped} items, before the saved position of {skip}. "
                "Resume on the data that the run had."
            )
        return items

    def _batches(self, items: Iterator[Any], start: Cursor) -> Iterator[tuple[Any, Any, int]]:
        sharding = self.sharding
        if sharding is None:
            yield from ((batch, batch, 1) for batch in items)
            return
        while samples := list(itertools.islice(items, sharding.batch)):
            if sharding.drop_last and len(samples) < sharding.batch:
                return
            mine = samples[sharding.share(len(samples))]
            # How much collate draws depends on the rank's share, so it must not move the stream.
            with self.generators.set_aside():
                self.generators.seed(derive_seed(self.seed, *start[:2], sharding.rank))
                batch = self.collate(mine or samples[:1])
            start = Cursor(start.epoch, start.position + len(samples))
            yield batch if mine else tree.slice_rows(batch, slice(0)), samples[0], len(samples)
