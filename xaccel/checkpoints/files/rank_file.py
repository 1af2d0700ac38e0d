"""Many ranks' states in one file, of which each rank reads only its own."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xaccel.checkpoints.files import disk
from xaccel.storage.packing import unpack, unpack_record

# Up to this many, the ranks' states are part of the state, as format 1 has it.
FEW_RANKS = 16

_COUNT = struct.Struct("<Q")
_INDEX = struct.Struct("<QQ32s")  # A state's offset, length and checksum.


@dataclass(frozen=True)
class PackedRanks:
    """Stands in a state for the list of the ranks' states, which are never decoded to be saved."""

    states: list[bytes]

    def serialize(self) -> Iterator[bytes]:
        yield _COUNT.pack(len(self.states))
        offset = _COUNT.size + len(self.states) * _INDEX.size
        for state in self.states:
            yield _INDEX.pack(offset, len(state), hashlib.sha256(state).digest())
            offset += len(state)
        yield from self.states


def rank_states(packed: list[bytes]) -> Any:
    """What to put in a state's `ranks`, given each rank's state as `pack` gives it."""
    return PackedRanks(packed) if len(packed) > FEW_RANKS else list(map(unpack, packed))


def read(path: Path, expected: disk.FileDigest, rank: int | None) -> tuple[list[Any], int]:
    """Every rank's state, or only the one that falls to `rank`, and how many there are."""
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
