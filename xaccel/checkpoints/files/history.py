"""A run's history, saved at a cost that does not grow with its length.

A short one is a list in the manifest. A long one is a file that only grows: a checkpoint takes a
hard link to an earlier one's file, and adds the new entries. Each manifest has the size and the
checksum of the part that is its own, so adding to the file changes no earlier checkpoint.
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
from xaccel.storage.packing import pack, unpack_record

# Up to both limits, the history is part of the state, as format 1 has it.
SHORT_ENTRIES = 128
SHORT_ARRAY_BYTES = 1 << 20

_LENGTH = struct.Struct("<Q")
# The earlier file was deleted, is on another disk, or has too many links.
_EXPECTED_LINK_ERRORS = (errno.ENOENT, errno.EXDEV, errno.EMLINK)


class History(trees.GrowingList):
    """Stands in a state for `[export(item) for item in items]`, where `items` only grows."""

    def __init__(self, items: list[Any], export: Callable[[Any], Any]) -> None:
        self.items, self._export = items, export
        self._entries: list[Any] = []
        self._last_item: object = None
        self._writer = HistoryWriter(independent=False)

    def __iter__(self) -> Iterator[Any]:
        return map(self._export, self.items)

    def for_saving(self, convert: trees.Convert) -> list[Any] | LongHistory:
        """A copy if it is short. Otherwise only new items are read, and their arrays are shared."""
        if len(self.items) <= SHORT_ENTRIES and trees.array_bytes(list(self)) <= SHORT_ARRAY_BYTES:
            return list(trees.copy_for_saving(list(self), convert))
        done = len(self._entries)
        if done > len(self.items) or (done and self.items[done - 1] is not self._last_item):
            self._entries, done = [], 0  # Items were taken back, so no file can be continued.
        new = [self._export(item) for item in self.items[done:]]
        self._entries += trees.copy_for_saving(new, convert, copy_arrays=False)
        self._last_item = self.items[-1]
        return LongHistory(self._entries, len(self._entries), self._writer)


@dataclass(frozen=True, eq=False)
class LongHistory(trees.GrowingList):
    """The first `count` of `entries`, and the writer for saves that bring none of their own."""

    entries: list[Any]
    count: int
    writer: HistoryWriter

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries[: self.count])

    def for_saving(self, convert: trees.Convert) -> LongHistory:
        return self


@dataclass
class _Written:
    """A history file, as we left it."""

    path: Path
    entries: list[Any]
    count: int
    digest: Any
    stamp: tuple[int, ...]


class HistoryWriter:
    """Continues two files by turns, so that damage to a checkpoint spares the one before it.

    It adds only to files that it made, so no two runs ever add to the same one.

    Args:
        independent: when the file whose turn it is has gone, whether to start a new one. Otherwise
            the other is used, which suits saves that each delete the one before.
    """

    def __init__(self, *, independent: bool) -> None:
        self._independent = independent
        self._files: list[_Written] = []  # The older one first.
        self._warned = False

    def write(self, history: LongHistory, partial: Path, folder: Path) -> disk.FileDigest:
        """Put the history's file in `partial`, which is about to become `folder`."""
        path = partial / manifest.HISTORY_FILE
        continued = self._link(history, path)
        start = continued.count if continued else 0
        digest = continued.digest.copy() if continued else hashlib.sha256()
        with path.open("ab" if continued else "xb") as file:
            for entry in history.entries[start : history.count]:
                data = pack(entry)
                for piece in (_LENGTH.pack(len(data)), data):
                    digest.update(piece)
                    file.write(piece)
            file.flush()
            disk.sync(file.fileno())
            size = file.tell()
        written = _Written(folder / path.name, history.entries, history.count, digest, stamp(path))
        self._files = [*(each for each in self._files if each is not continued), written][-2:]
        return disk.FileDigest(size, digest.hexdigest())

    def wrote(self, found: tuple[int, ...]) -> bool:
        """Whether this is the stamp of a file that nothing has changed since we added to it."""
        return any(each.stamp == found for each in self._files)

    def _link(self, history: LongHistory, path: Path) -> _Written | None:
        if len(self._files) < 2:
            return None
        for each in self._files[: 1 if self._independent else 2]:
            if each.entries is not history.entries or each.count > history.count:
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
