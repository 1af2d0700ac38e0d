"""Where the ranks leave their shards, for rank 0 to move into the checkpoint that it commits.

They write in the background, where no collective may run. So a rank says that it is done through
the file system: it renames its finished file to a name that holds the size and the checksum.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path

from xaccel.checkpoints.files import commits, disk, manifest
from xaccel.errors import CheckpointError
from xaccel.storage import tensor_files
from xaccel.storage.slices import HostSlice

_FINISHED = re.compile(r"([0-9]+)-([0-9]+)-([0-9a-f]{64})")
_POLL_SECONDS = 0.05


class Staging:
    """A hidden folder beside `target`. The `token` keeps out the ranks of a job that was killed."""

    def __init__(self, target: Path, token: str, count: int) -> None:
        real = Path(os.path.realpath(target))
        self._prefix = f".{real.name}.xaccel-shards-"
        self.folder, self._count = real.parent / f"{self._prefix}{token}", count
        self._closed = threading.Event()

    def write(self, number: int, slices: Mapping[str, HostSlice]) -> None:
        """Write shard `number`, from what the rank of that number holds."""
        own = {name: s for name, s in slices.items() if s.number == number and len(s.array)}
        for stale in () if number else self.folder.parent.glob(f"{glob.escape(self._prefix)}*"):
            if stale != self.folder:
                shutil.rmtree(stale, ignore_errors=True)
        try:
            commits.make_folders(self.folder)
            size, sha256 = disk.create(self.folder / str(number), tensor_files.serialize(own))
            (self.folder / str(number)).rename(self.folder / f"{number}-{size}-{sha256}")
        except OSError as error:
            raise CheckpointError(
                f"Cannot write shard {number} in {self.folder.parent}: {error}. Earlier "
                "checkpoints are intact. Check the path, its permissions and the free space."
            ) from error

    def close(self) -> None:
        """No more shards will come."""
        self._closed.set()

    def move_into(self, partial: Path) -> dict[str, disk.FileDigest]:
        """Wait for every shard, and move them all."""
        while True:
            closed = self._closed.is_set()
            disk.refresh(self.folder)
            names = os.listdir(self.folder) if self.folder.is_dir() else []
            found = {int(match[1]): match for match in map(_FINISHED.fullmatch, names) if match}
            if not (missing := set(range(self._count)) - found.keys()):
                break
            if closed:
                raise CheckpointError(
                    f"The shard of rank {min(missing)} did not arrive in {self.folder.parent}, so "
                    "nothing was saved. Use a folder that every machine shares."
                )
            self._closed.wait(_POLL_SECONDS)
        digests = {}
        for number, match in sorted(found.items()):
            (self.folder / match[0]).rename(partial / manifest.shard_file(number))
            digests[manifest.shard_file(number)] = disk.FileDigest(int(match[2]), match[3])
        return digests

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
