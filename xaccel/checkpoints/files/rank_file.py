"""ranks.bin: every rank's state, behind an index, so that each rank reads only its own."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xaccel.checkpoints.files import disk
from xaccel.storage.codec import record_pieces, unpack_record

_COUNT = struct.Struct("<Q")
_INDEX = struct.Struct("<QQ32s")  # A state's offset, length and checksum.


def serialize(states: list[Any]) -> Iterator[bytes | memoryview]:
    """Yield the file's bytes. A state that arrived packed from another rank is never decoded."""
    records = [[each] if isinstance(each, bytes) else record_pieces(each) for each in states]
    yield _COUNT.pack(len(records))
    offset = _COUNT.size + len(records) * _INDEX.size
    for pieces in records:
        length, digest = sum(map(len, pieces)), hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        yield _INDEX.pack(offset, length, digest.digest())
        offset += length
    for pieces in records:
        yield from pieces


def read(path: Path, expected: disk.FileDigest, rank: int | None) -> tuple[list[Any], int]:
    """Return the states, and how many were saved. With `rank`, read only `rank % count`."""
    if not rank:  # Rank 0 chooses the checkpoint for all, so it must find any damage.
        disk.verify(path, expected)
    with disk.reading(path), disk.open_plain(path) as file:

        def take(offset: int, length: int) -> bytes:
            if offset + length > min(expected.size, path.stat().st_size):
                raise ValueError("it ends early")
            file.seek(offset)
            return file.read(length)

        (count,) = _COUNT.unpack(take(0, _COUNT.size))
        if not count:
            raise ValueError("it holds no rank")
        states = []
        for place in range(count) if rank is None else [rank % count]:
            entry = take(_COUNT.size + place * _INDEX.size, _INDEX.size)
            offset, length, checksum = _INDEX.unpack(entry)
            data = take(offset, length)
            if hashlib.sha256(data).digest() != checksum:
                raise ValueError(f"the state of rank {place} differs from its checksum")
            states.append(unpack_record(data))
    return states, count
