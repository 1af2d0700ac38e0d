"""Recognises streams whose own `state_dict` is known to lose samples."""

from __future__ import annotations

from types import ModuleType

from xaccel.contract.types import Dataset
from xaccel.keras.layout import extends_keras, overrides

_SHUFFLE_BUFFER = ("datasets.iterable_dataset", "BufferShuffledExamplesIterable")  # Hugging Face's.
_MOST_PARTS = 1000  # A longer list holds samples, and not streams.


def why_lossy(stream: Dataset) -> str | None:
    """The reason, if `stream` is such a one, or reads from one."""
    if extends_keras(stream, "Sequence", "PyDataset") and not overrides(stream, "__iter__"):
        return "cannot hold the position of Keras's iterator"
    waiting, seen = [stream], set()
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, (type, ModuleType)):
            continue
        seen.add(id(part))
        kind = type(part)
        if (kind.__module__, kind.__name__) == _SHUFFLE_BUFFER:
            return "leaves out the samples in its shuffle buffer"
        inside = part if isinstance(part, (list, tuple, dict)) else getattr(part, "__dict__", {})
        if len(inside) <= _MOST_PARTS:
            waiting += inside.values() if isinstance(inside, dict) else inside
    return None
