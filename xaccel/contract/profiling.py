"""A device's profiler, and the marks that name the parts of an update in its trace."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from xaccel import heartbeat


class DeviceProfiler(ABC):
    """For backends: what `callbacks.Profiler` drives. An error becomes a warning."""

    limitation: str | None = None
    """What the user should know that its traces lack."""

    @abstractmethod
    def recording(self, folder: Path) -> AbstractContextManager[object]:
        """Record inside this scope. On leaving it, write the trace into `folder`, which exists."""

    @abstractmethod
    def mark(self, name: str) -> AbstractContextManager[object]:
        """A scope that has this name in the trace."""


_UNMARKED = contextlib.nullcontext()
# A framework's profiler belongs to the whole process, and only one can record at a time.
_recording: DeviceProfiler | None = None


def mark(name: str) -> AbstractContextManager[object]:
    """For backends: a scope that has this name in the trace, while a `Profiler` is recording."""
    heartbeat.step()
    return _UNMARKED if _recording is None else _recording.mark(name)


@contextlib.contextmanager
def recording(profiler: DeviceProfiler, folder: Path) -> Iterator[None]:
    global _recording
    if _recording is not None:
        raise RuntimeError("Another Profiler is recording. Give each its own updates.")
    with profiler.recording(folder):
        try:
            _recording = profiler
            yield
        finally:
            _recording = None
