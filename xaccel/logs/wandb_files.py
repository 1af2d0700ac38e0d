"""Reads the file of an offline W&B run, for which the client has no public reader."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_SIGNATURE = b":W&B\xe1\xbe\x00"  # With the format's version.
_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


def stored_rows(path: Path) -> list[dict[str, Any]] | None:
    """The top-level values of each logged row that reached the disk. None in an unknown format."""
    from wandb.proto.wandb_internal_pb2 import Record

    with path.open("rb") as file:
        if not _SIGNATURE.startswith(file.read(_HEADER)):
            return None
        rows = (Record.FromString(data).history.item for data in _records(file))
        return [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row}
            for row in rows
            if row
        ]


def _records(file: BinaryIO) -> Iterator[bytes]:
    """LevelDB's log format: chunks that never cross a block, each after a header."""
    record = b""
    while len(header := file.read(_HEADER)) == _HEADER:
        size = int.from_bytes(header[4:6], "little")
        if len(chunk := file.read(size)) < size:
            return
        record += chunk
        if header[6] in _ENDS_A_RECORD:
            yield record
            record = b""
        if (padding := -file.tell() % _BLOCK) < _HEADER:
            file.read(padding)
