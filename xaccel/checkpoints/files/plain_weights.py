"""Weights outside a checkpoint: one safetensors file, or numbered ones with an index."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from xaccel.checkpoints.files import commits, disk
from xaccel.errors import CheckpointError
from xaccel.storage import tensor_files
from xaccel.storage.strict_json import expect
from xaccel.storage.tensors import HostTensor

# Hugging Face's names.
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NUMBERED = "model-{:05}-of-{:05}.safetensors"
FILE_BYTES = 5 * 10**9


def is_there(path: Path) -> bool:
    return path.is_file() or (path / _SINGLE).exists() or (path / _INDEX).exists()


def read(path: Path) -> dict[str, HostTensor]:
    """The tensors of a file, or of a model's folder. Their values are read when asked for."""
    if not path.is_dir() or (path / _SINGLE).exists():
        return disk.open_lazily(path / _SINGLE if path.is_dir() else path)
    with disk.reading(path / _INDEX):
        index = json.loads((path / _INDEX).read_bytes())
        names = set(expect(index, {"weight_map": {str: str}}, "the index")["weight_map"].values())
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a file outside its folder")
    return {key: t for name in sorted(names) for key, t in disk.open_lazily(path / name).items()}


def write(folder: Path, tensors: Mapping[str, HostTensor]) -> list[str]:
    """Add the tensors to a folder that has no weights yet, and return the new files' names."""
    parts: list[dict[str, HostTensor]] = [{}]
    filled = 0
    for key, tensor in tensors.items():
        if parts[-1] and filled + tensor.nbytes > FILE_BYTES:
            parts, filled = [*parts, {}], 0
        parts[-1][key], filled = tensor, filled + tensor.nbytes
    names = [_NUMBERED.format(n + 1, len(parts)) for n in range(len(parts))]
    contents = dict(zip(names if len(parts) > 1 else [_SINGLE], parts))
    if taken := [name for name in (_SINGLE, _INDEX, *contents) if os.path.lexists(folder / name)]:
        raise CheckpointError(f"{folder / taken[0]} exists. Delete it, or choose another folder.")
    written = {name: tensor_files.serialize(part) for name, part in contents.items()}
    if len(parts) > 1:  # It comes last, so that a reader finds all the files or none.
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {key: name for name, part in contents.items() for key in part},
        }
        written[_INDEX] = iter([memoryview(json.dumps(index, indent=2).encode())])
    try:
        commits.make_folders(folder)
        with tempfile.TemporaryDirectory(prefix=".xaccel-export-", dir=folder) as partial:
            for name, pieces in written.items():
                disk.write(Path(partial, name), pieces)
            for name in written:
                Path(partial, name).rename(folder / name)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write to {folder}: {error}. Check the path, its permissions and the space."
        ) from error
    return list(written)
