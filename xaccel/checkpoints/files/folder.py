"""A run's folder of checkpoints."""

from __future__ import annotations

import logging
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from xaccel.arguments import whole
from xaccel.checkpoints.files import commits, disk, history, manifest, snapshots
from xaccel.checkpoints.files.locks import locked
from xaccel.errors import CheckpointError

# The serial number gives the order, since the update count repeats, and falls after a fallback.
_NAME = re.compile(r"checkpoint-[0-9]{6,}-update-[0-9]+")

_Stamp = frozenset[tuple[str, tuple[int, ...]]]


class CheckpointFolder:
    """The checkpoints of one run, of which the newest `keep` intact ones are kept (None: all).

    Anyone may list them. To add one, enter the folder, which locks out every other run:

        with CheckpointFolder("runs/digits", keep=3) as folder:
            folder.add(snapshot, updates=100)
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None) -> None:
        self.directory = Path(directory).absolute()
        self.keep = None if keep is None else whole("keep", keep)
        self._lock: ExitStack | None = None
        self._intact: dict[Path, _Stamp] = {}
        self._warned_about: set[Path] = set()
        self._history = history.HistoryWriter(independent=self.keep != 1)

    def __enter__(self) -> CheckpointFolder:
        try:
            commits.make_folders(self.directory)
            with ExitStack() as stack:
                stack.enter_context(locked(self.directory / ".xaccel-lock", self.directory))
                commits.check_renames(self.directory)
                self._tidy()
                self._lock = stack.pop_all()
        except OSError as error:
            raise CheckpointError(
                f"Cannot keep checkpoints in {self.directory}: {error}. Check the path, its "
                "permissions and the free space."
            ) from error
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def newest_first(self) -> list[Path]:
        """Return everything that is named like one of the run's checkpoints, intact or not."""
        with disk.reading(self.directory):
            names = set(os.listdir(self.directory) if self.directory.exists() else ())
        hidden = filter(None, map(commits.HIDDEN.fullmatch, names))
        names |= {match["name"] for match in hidden if match["role"] == "previous"}
        ours = sorted(filter(_NAME.fullmatch, names), key=lambda name: (_serial(name), name))
        return [self.directory / name for name in reversed(ours)]

    def add(self, snapshot: snapshots.Snapshot, updates: int) -> Path:
        """Commit `snapshot` as the newest checkpoint, then prune. Return its folder."""
        if self._lock is None:
            raise CheckpointError(f"Enter the folder {self.directory} before adding to it.")
        updates = whole("updates", updates, least=0)
        earlier = self.newest_first()
        serial = _serial(earlier[0].name) + 1 if earlier else 1
        folder = self.directory / f"checkpoint-{serial:06}-update-{updates}"
        snapshots.write(folder, snapshot, self._history)
        if self.keep is not None:
            with suppress(OSError):  # Without a stamp, pruning verifies its checksums.
                self._intact[folder] = self._stamp(folder)
            self._prune(earlier, self.keep - 1)
        return folder

    def _tidy(self) -> None:
        for match in map(commits.HIDDEN.fullmatch, os.listdir(self.directory)):
            if match and _NAME.fullmatch(match["name"]):
                with commits.claimed(self.directory / match["name"]):
                    pass  # claiming a folder clears what a killed writer left

    def _prune(self, folders: list[Path], keep: int) -> None:
        """Remove the folders that are older than the first `keep` intact ones."""
        if len(folders) <= keep:
            return
        for folder in folders:
            if keep == 0:
                self._remove(folder)
            elif self._is_intact(folder):
                keep -= 1

    def _is_intact(self, folder: Path) -> bool:
        """Check the folder's checksums, unless it is untouched since we wrote or checked it."""
        try:
            listed, stamp = manifest.load(folder), self._stamp(folder)
            if self._intact.get(folder) != stamp:
                for name, digest in listed.digests.items():
                    disk.verify(folder / name, digest, grows=name == manifest.HISTORY_FILE)
        except (CheckpointError, OSError):
            return False
        self._intact[folder] = stamp
        return True

    def _stamp(self, folder: Path) -> _Stamp:
        """Return a value that changes whenever a file in the folder does, other than by us."""

        def stamp(path: Path) -> tuple[int, ...]:
            if path.name == manifest.HISTORY_FILE:  # Later checkpoints link and append to it.
                found = history.stamp(path)
                return found[:1] if self._history.wrote(found) else found
            stat = path.lstat()
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

        return frozenset((path.name, stamp(path)) for path in folder.iterdir())

    def _remove(self, folder: Path) -> None:
        self._intact.pop(folder, None)
        try:
            with commits.claimed(folder):
                reason = snapshots.reason_to_keep(folder)
                if reason is None:
                    commits.remove(folder)
        except (CheckpointError, OSError) as error:  # the save itself worked, so the run goes on
            reason = str(error)
        if reason and folder not in self._warned_about:
            self._warned_about.add(folder)
            logging.getLogger("xaccel").warning("%s is not pruned: %s.", folder, reason)


def _serial(name: str) -> int:
    return int(name.split("-")[1])
