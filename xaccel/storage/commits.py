"""Replacing and removing a folder so that a kill at any point leaves it whole, or gone.

A folder is built, and taken apart, under a hidden "partial" name that nothing reads. No portable
call swaps two folders, so the old one steps aside to a hidden "previous" name, and counts as the
folder until the new one is in place.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xaccel.storage import manifest
from xaccel.storage.locks import locked

HIDDEN = re.compile(r"\.(?P<name>.+)\.xaccel-(?P<role>partial|previous|lock)")


def current(folder: Path) -> Path:
    """Return where the folder's contents are: elsewhere, if a kill cut a replacement short."""
    previous = _hidden(Path(os.path.realpath(folder)), "previous")
    return previous if previous.is_dir() and not _is_committed(folder) else folder


def is_vacant(folder: Path) -> bool:
    """Return whether `folder` is missing or empty."""
    return not folder.exists() or (folder.is_dir() and not os.listdir(folder))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the folder's only writer, and first tidy up after a writer that was killed."""
    with locked(_hidden(folder, "lock"), folder):
        _tidy(folder)
        yield


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces the claimed `folder` if the block ends well."""
    partial = _hidden(folder, "partial")
    try:
        partial.mkdir()
        if folder.exists():
            shutil.copymode(folder, partial)
        yield partial
        _sync(partial)
        if not is_vacant(folder):
            folder.rename(_hidden(folder, "previous"))
        partial.rename(folder)
        try:
            _sync(folder.parent)
        except OSError:
            folder.rename(partial)
            raise
    finally:
        with suppress(OSError):  # the next claim tries again, and reports it
            _tidy(folder)


def remove(folder: Path) -> None:
    """Delete a claimed folder."""
    partial = _hidden(folder, "partial")
    folder.rename(partial)
    _sync(folder.parent)
    shutil.rmtree(partial)


def make_folders(folder: Path) -> None:
    """Create `folder` and its parents, so that they outlast a power cut."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _hidden(folder: Path, role: str) -> Path:
    return folder.parent / f".{folder.name}.xaccel-{role}"


def _is_committed(folder: Path) -> bool:
    # After a kill, the script may have made the folder again, and put files of its own in it.
    return (folder / manifest.NAME).exists()


def _tidy(folder: Path) -> None:
    partial, previous = _hidden(folder, "partial"), _hidden(folder, "previous")
    if partial.exists():
        shutil.rmtree(partial)
    if previous.exists() and is_vacant(folder):
        previous.rename(folder)
    elif previous.exists() and _is_committed(folder):
        previous.rename(partial)
        shutil.rmtree(partial)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)
