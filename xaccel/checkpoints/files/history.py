"""history.bin: a run's history, saved at a cost that does not grow with its length.

The file only grows: a checkpoint takes a hard link to an earlier one's file, and appends the new
entries. Each manifest has the size and the checksum of the part that is its own, so appending to
the file changes no earlier checkpoint.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xaccel.checkpoints.files import disk, manifest
from xaccel.storage import trees
from xaccel.storage.codec import pack, unpack_record

# Up to both limits, each save copies and writes the whole history. An ordinary run thus needs no
# hard links, and a metric that a program adds to an earlier entry is saved.
SHORT_ENTRIES = 128
SHORT_ARRAY_BYTES = 1 << 20

_LENGTH = struct.Struct("<Q")
# The earlier file was deleted, is on another disk, or has too many links.
_EXPECTED_LINK_ERRORS = (errno.ENOENT, errno.EXDEV, errno.EMLINK)


class History(trees.GrowingList):
    """A placeholder in a state for `[export(item) for item in items]`, where `items` only grows."""

    def __init__(self, items: list[Any], export: Callable[[Any], Any]) -> None:
        self.items, self._export = items, export
        self._entries: list[Any] = []
        self._last_item: object = None
        self._writer = HistoryWriter(independent=False)

    def __iter__(self) -> Iterator[Any]:
        return map(self._export, self.items)

    def for_saving(self, convert: trees.Convert) -> SavedHistory:
        """Of a long history, only the new items are exported, and their arrays are not copied."""
        if len(self.items) <= SHORT_ENTRIES and trees.array_bytes(list(self)) <= SHORT_ARRAY_BYTES:
            copy = trees.copy_for_saving(list(self), convert)
            return SavedHistory(copy, len(copy), self._writer)
        done = len(self._entries)
        if done > len(self.items) or (done and self.items[done - 1] is not self._last_item):
            self._entries, done = [], 0  # A load replaced the items, so no file can be continued.
        new = [self._export(item) for item in self.items[done:]]
        self._entries += trees.copy_for_saving(new, convert, copy_arrays=False)
        self._last_item = self.items[-1]
        return SavedHistory(self._entries, len(self._entries), self._writer)


@dataclass(frozen=True, eq=False)
class SavedHistory(trees.GrowingList):
    """The first `count` of `entries`. `writer` serves the saves outside a `CheckpointFolder`."""

    entries: list[Any]
    count: int
    writer: HistoryWriter

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries[: self.count])

    def for_saving(self, convert: trees.Convert) -> SavedHistory:
        return self


@dataclass
class _Written:
    """A history file as its writer left it, with the running hash of its contents."""

    path: Path
    history: SavedHistory
    digest: Any
    stamp: tuple[int, ...]


class HistoryWriter:
    """Alternates between two files, so that damage to a checkpoint spares the one before it.

    It appends only to files that it made, so no two runs ever append to the same one.

    Args:
        independent: whether to start a new file when the older of the two has been deleted.
            Otherwise the newer is continued, which suits saves that each delete the one before.
    """

    def __init__(self, *, independent: bool) -> None:
        self._independent = independent
        self._files: list[_Written] = []  # The older one first.
        self._warned = False

    def write(self, history: SavedHistory, partial: Path, folder: Path) -> disk.FileDigest:
        """Put the history's file in `partial`, which is about to become `folder`."""
        path = partial / manifest.HISTORY_FILE
        continued = self._link(history, path)
        start = continued.history.count if continued else 0
        digest = continued.digest.copy() if continued else hashlib.sha256()
        records = map(pack, history.entries[start : history.count])
        pieces = (piece for record in records for piece in (_LENGTH.pack(len(record)), record))
        result = disk.write(path, pieces, digest, append=continued is not None)
        written = _Written(folder / path.name, history, digest, stamp(path))
        self._files = [*(each for each in self._files if each is not continued), written][-2:]
        return result

    def wrote(self, found: tuple[int, ...]) -> bool:
        """Whether this is the stamp of a file that nothing has changed since this writer did."""
        return any(each.stamp == found for each in self._files)

    def _link(self, history: SavedHistory, path: Path) -> _Written | None:
        """Link `path` to an earlier file that holds the start of `history`, if there is one."""
        if len(self._files) < 2:
            return None
        for each in self._files[: 1 if self._independent else 2]:
            if each.history.entries is not history.entries or each.history.count > history.count:
                continue
            try:
                os.link(each.path, path)
            except OSError as error:
                if error.errno not in _EXPECTED_LINK_ERRORS and not self._warned:
                    self._warned = True
                    logging.getLogger("xaccel").warning(
                        "Cannot make a hard link to %s (%s), so a save writes the run's whole "
                        "history. Save to a file system that has hard links, or save less often.",
                        each.path,
                        error.strerror,
                    )
                continue
            if stamp(path) == each.stamp and os.access(path, os.W_OK):
                return each
            path.unlink()
        return None


def stamp(path: Path) -> tuple[int, ...]:
    """A value that changes whenever the file's contents do, and not when it is linked."""
    stat = path.lstat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def read(path: Path, expected: disk.FileDigest) -> list[Any]:
    """The entries in this checkpoint's part of the file."""
    disk.verify(path, expected, grows=True)
    entries: list[Any] = []
    with disk.reading(path), disk.open_plain(path) as file:
        while left := expected.size - file.tell():
            length = int.from_bytes(file.read(_LENGTH.size), "little")
            if length > left - _LENGTH.size:
                raise ValueError(f"entry {len(entries)} ends early")
            entries.append(unpack_record(file.read(length)))
    return entries
