"""The loader for data that can only be iterated, other libraries' loaders included."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from xaccel import tree
from xaccel.errors import DataError
from xaccel.loading.loader import Cursor, Loader, Purpose, mismatch, same_data_error
from xaccel.loading.stream_reader import StreamReader
from xaccel.sampler import ShardedSampler
from xaccel.sharding import Sharding

if TYPE_CHECKING:
    from xaccel.backend import Backend
    from xaccel.order import Indices


class StreamLoader(Loader):
    """With `split`, every rank reads the same stream and takes its rows of each global batch."""

    def __init__(
        self, backend: Backend, reader: StreamReader, *, split: bool, workers: int, prefetch: int
    ) -> None:
        super().__init__(backend, prefetch)
        self.kind = "stream of samples" if reader.sharding else "stream of batches"
        self._reader = reader
        self._split = split
        self._workers = workers
        self._in_memory = type(reader.data) in (list, tuple)
        self._rows = Sharding(1, backend.rank, backend.world_size)

    def empty_error(self) -> DataError:
        if isinstance(self._reader.data, Iterator):
            return DataError(
                "The iterator gave no batches: it is empty, or an earlier pass used it up. Give "
                "an object whose __iter__ starts afresh, such as a list or a dataset."
            )
        if self._reader.sharding and self._reader.sharding.drop_last:
            return DataError("The stream does not fill one batch, so drop_last leaves nothing.")
        return super().empty_error()

    def check_end(self, cursor: Cursor) -> None:
        lengths = self._backend.ranks.share(cursor.position) if self._split else []
        if len(set(lengths)) > 1:
            raise _unlike_streams(f"they have the lengths {lengths}")

    def indices(self) -> Indices | None:
        for part in self._parts():
            if isinstance(part, ShardedSampler) and not self._split:
                epoch, indices = part.epoch, np.fromiter(part, np.int64)
                part.set_epoch(epoch)
                return indices
        return None

    def _read(self, start: Cursor, purpose: Purpose) -> Iterator[tuple[Any, Cursor]]:
        backend, reader, moves = self._backend, self._reader, purpose in ("own loop", "train")
        if moves:
            for part in self._parts():
                if hasattr(part, "set_epoch"):
                    part.set_epoch(start.epoch)
        if reader.must_skip(start):
            backend.ranks.notice(
                f"The {self.kind} has no state_dict, so its first {start.position} items are read "
                "again and skipped."
            )
        read = functools.partial(reader.read, start, moves)
        pieces = backend.iterate_in_worker(read, self._prefetch) if self._workers else read()
        if purpose != "own loop" and backend.world_size > 1:
            ahead = list(itertools.islice(pieces, 1))
            self._compare_ranks([first for _, first, _ in ahead], start)
            pieces = itertools.chain(ahead, pieces)
        length = self._length()
        cut = self._split and not reader.sharding and backend.world_size > 1
        for batch, _, (epoch, position, _, stream) in pieces:
            left = None if length is None else length - position
            yield self._cut(batch) if cut else batch, Cursor(epoch, position, left, stream)

    def _cut(self, batch: Any) -> Any:
        columns = [x for x in tree.leaves(batch) if tree.is_array(x) or tree.is_text_column(x)]
        lengths = {len(column) for column in columns}
        if len(lengths) != 1:
            raise DataError(
                f"A batch cannot be split among the ranks: its arrays have {sorted(lengths)} rows. "
                "Give each rank a stream of its own, and pass shard=False."
            )
        return tree.slice_rows(batch, self._rows.share(lengths.pop()))

    def _compare_ranks(self, first: list[Any], start: Cursor) -> None:
        backend, alike = self._backend, self._all_ranks_have(first)
        if self._split and not alike and self._reader.sharding:
            raise _unlike_streams("they start with different samples")
        if self._split and not alike:
            self._split = False
            backend.ranks.notice(
                "The ranks' streams hold different batches, so each rank keeps its own whole. "
                "Pass shard=False to say so, or give all ranks one stream to have it split."
            )
        elif not self._split:
            dataset = backend.whole_dataset(self._reader.data)
            if self._all_ranks_have(self._sample(dataset)) and dataset is not None:
                raise same_data_error(
                    "Use backend.loader(dataset, ...), or give your DataLoader "
                    "sampler=backend.sampler(dataset, ...)."
                )
            if alike and first and not start.position:
                backend.ranks.notice(
                    "Every rank has the same first batch. If they all have the same data, each "
                    "sample counts once for every rank: let backend.loader(...) split it."
                )

    def _sample(self, dataset: Any) -> Any:
        """Enough of a map-style dataset to tell it from another rank's."""
        if dataset is None or not len(dataset):
            return None
        with self._reader.generators.set_aside():
            self._reader.generators.seed(0)
            size = len(dataset)
            return size, [dataset[index] for index in (0, size // 2, size - 1)]

    def _parts(self) -> list[Any]:
        """The stream, and whatever inside a `DataLoader` may have an epoch."""
        data = self._reader.data
        batches = getattr(data, "batch_sampler", None)
        inner = [getattr(data, "sampler", None), getattr(batches, "sampler", None)]
        parts = [data, getattr(data, "dataset", None), batches, *inner]
        return list({id(part): part for part in parts}.values())

    def _length(self) -> int | None:
        if not self._reader.sharding:
            with contextlib.suppress(TypeError):  # Streams define __len__ only to raise this.
                return len(self._reader.data)
        return None

    def _describe(self, cursor: Cursor) -> dict[str, Any]:
        sharding = self._reader.sharding
        return {
            "stream": cursor.stream or {"state": self._reader.state()},
            "length": self._length(),
            "seed": self._reader.seed,
            "global_batch_size": sharding and sharding.batch,
            "separate_streams": 1 if self._split else self._backend.world_size,
        }

    def _resume(self, cursor: Cursor, state: Mapping[str, Any]) -> Cursor:
        backend, reader = self._backend, self._reader
        saved, split = state["separate_streams"], self._split
        if cursor.position:
            for key, now in (("length", self._length()), ("seed", reader.seed)):
                if state[key] != now:
                    raise mismatch(key, state[key], now)
            if reader.stateful != (state["stream"]["state"] is not None):
                raise mismatch("having a state_dict", not reader.stateful, reader.stateful)
            if reader.sharding and state["global_batch_size"] != reader.sharding.batch:
                backend.ranks.notice(
                    f"The global batch size has changed from {state['global_batch_size']} to "
                    f"{reader.sharding.batch}. The epoch continues from sample {cursor.position}."
                )
        if saved == backend.world_size or (saved == 1 and split):
            return cursor._replace(stream=state["stream"])
        # With as many batches as before, the global batches are the same, and so is the position.
        if cursor.position and (state["length"] is None or reader.stateful):
            raise mismatch("number of separate streams", saved, backend.world_size)
        return cursor._replace(stream=state["stream"]) if cursor.position else cursor


def _unlike_streams(how: str) -> DataError:
    return DataError(
        f"The loader splits one stream among the ranks, but theirs differ: {how}. Give every rank "
        "the same stream, or pass shard=False if each rank has one of its own."
    )
