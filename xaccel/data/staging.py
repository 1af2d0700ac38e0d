"""Write a set of files so that a reader never takes a part of it for the whole."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from xaccel.errors import DataError


@contextlib.contextmanager
def staged(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Yield a temporary file for each path, and give them their names if the block succeeds.

    Every old file goes before any new one arrives, so old and new never mix. The first path
    is the first to go and the last to arrive: while it exists, the set is whole.
    """
    suffix = f".{os.urandom(4).hex()}.partial"
    partials = [path.with_name(path.name + suffix) for path in paths]
    with contextlib.ExitStack() as cleanup:
        files: list[BinaryIO] = []
        with writing(paths[0].parent):
            for partial in partials:
                partial.parent.mkdir(parents=True, exist_ok=True)
                files.append(partial.open("xb"))
                cleanup.callback(_discard, files[-1], partial)
        yield files
        with writing(paths[0].parent):
            for file in files:
                file.flush()
                os.fsync(file.fileno())
                file.close()
            for path in paths:
                path.unlink(missing_ok=True)
            for partial, path in reversed(list(zip(partials, paths))):
                partial.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the file system as a `DataError`."""
    try:
        yield
    except OSError as error:
        reason = explain(error, "Choose a folder that is writable and has room.")
        raise DataError(f"Cannot write {error.filename or path}: {reason}") from error


def explain(error: OSError, usual_remedy: str) -> str:
    """The cause of a failure of the file system, and its remedy."""
    if error.errno == errno.EMFILE:
        return f"{error.strerror}. Each file of a dataset stays open: raise `ulimit -n`."
    return f"{error.strerror or error}. {usual_remedy}"


def _discard(file: BinaryIO, path: Path) -> None:
    # On a full disk closing fails too, and would hide the error that is already on its way.
    with contextlib.suppress(OSError):
        file.close()
    path.unlink(missing_ok=True)
