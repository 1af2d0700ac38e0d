"""Where a feature's values wait, between the one reading of the files and their writing.

They go to scratch files. Text goes there as codes, so DuckDB counts and sorts only
the values that are distinct in each block of rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xaccel.data.converting.database import Database, InputFile

Array = Any


class Loaded(ABC):
    """One feature of one mapping.

    Attributes:
        slots: how many values a row has: one, or as many as a multi-hot feature may have.
        files: each with its row count, and the place in it of the feature's column.
    """

    def __init__(self, database: Database, name: str, slots: int, path: Path) -> None:
        self.database, self.name, self.slots, self.path = database, name, slots, path
        self.files: list[tuple[InputFile, int, int]] = []

    @property
    def rows(self) -> int:
        return sum(count for _, count, _ in self.files)

    @abstractmethod
    def append(self, slots: list[Any]) -> None:
        """Add a block of rows, as an Arrow column for each slot."""

    def describe(self, row: int) -> str:
        """The file, row and column of a value, and the value as it was written."""
        for file, count, place in self.files:
            if row < count:
                return self.database.describe(file, row, place, self.name)
            row -= count
        raise IndexError(row)

    def _read(self, dtype: type, counts: Iterable[int]) -> Iterator[Array]:
        offset = 0
        for count in counts:
            block: Array = np.fromfile(self.path, dtype, count * self.slots, offset=offset)
            offset += block.nbytes
            yield block.reshape(-1, self.slots)


class Numbers(Loaded):
    """In float64, with NaN for what is no number."""

    def append(self, slots: list[Any]) -> None:
        _append(self.path, np.stack([numbers(slot.combine_chunks()) for slot in slots], 1))

    def blocks(self, size: int) -> Iterator[Array]:
        return self._read(np.float64, [size] * -(-self.rows // size))


class Texts(Loaded):
    """Each block of rows adds an entry for each of its distinct values. Its codes choose one.

    Attributes:
        entries: how many there are.
    """

    def __init__(self, database: Database, name: str, slots: int, path: Path) -> None:
        super().__init__(database, name, slots, path)
        self.entries = 0
        self._blocks: list[tuple[int, int]] = []  # The rows and the first entry of each.
        self._entries_file = path.with_suffix(".arrows")

    def append(self, slots: list[Any]) -> None:
        joined = pa.concat_arrays([chunk for slot in slots for chunk in slot.chunks])
        encoded = joined.dictionary_encode(null_encoding="encode")
        codes, values = numbers(encoded.indices), encoded.dictionary
        places = np.arange(self.entries, self.entries + len(values))
        columns = [_integers(places), values, _integers(np.bincount(codes))]
        batch = pa.record_batch(columns, ["place", "value", "count"])
        if not self._blocks:
            _append(self._entries_file, batch.schema.serialize())
        _append(self._entries_file, batch.serialize())
        _append(self.path, codes.reshape(self.slots, -1).T.ravel())
        self._blocks.append((len(slots[0]), self.entries))
        self.entries += len(values)

    def read_entries(self) -> Any:
        """An Arrow stream of each entry's `place`, `value` and `count`. A blank is NULL."""
        return pa.ipc.open_stream(pa.OSFile(str(self._entries_file)))

    def blocks(self, ids: Array) -> Iterator[Array]:
        """The rows' ids, from each entry's."""
        all_codes = self._read(np.int32, (rows for rows, _ in self._blocks))
        return (ids[first:].take(codes) for codes, (_, first) in zip(all_codes, self._blocks))


def numbers(array: Any) -> Array:
    """Arrow's integers or doubles, without NULLs. Its own `to_numpy` would import pandas."""
    values = np.frombuffer(array.buffers()[1], str(array.type), array.offset + len(array))
    return values[array.offset :]


def _append(path: Path, data: Any) -> None:
    with path.open("ab") as file:  # A wide table has more columns than files may be open.
        file.write(data)


def _integers(array: Array) -> Any:
    """`pa.array` would import pandas, which takes as long as reading 100 MB."""
    buffer = pa.py_buffer(array.astype(np.int64, copy=False))
    return pa.Array.from_buffers(pa.int64(), len(array), [None, buffer])
