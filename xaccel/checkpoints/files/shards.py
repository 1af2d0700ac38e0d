"""Sharded tensors in a checkpoint: `shard-<n>.safetensors` holds block n of each one's rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xaccel.checkpoints.files import disk, manifest
from xaccel.storage.slices import HostSlice, LazyTensor
from xaccel.storage.strict_json import expect, expect_sizes
from xaccel.storage.tensors import DTYPES, HostTensor

_Files = Callable[[int], Mapping[str, HostTensor]]


def find_slices(tree: Any) -> dict[str, HostSlice]:
    """Each slice in dicts and lists, once, named by its path. All ranks get the same names."""
    found: dict[str, HostSlice] = {}
    seen: set[int] = set()

    def visit(node: Any, path: str) -> None:
        if isinstance(node, HostSlice) and id(node) not in seen:
            seen.add(id(node))
            found[f"{path}#{len(found)}" if path in found else path] = node
        elif isinstance(node, (dict, list, tuple)):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                visit(child, f"{path}/{key}" if path else str(key))

    visit(tree, "")
    return found


def describe(slices: Mapping[str, HostSlice], models: Mapping[str, Mapping[str, Any]]) -> Any:
    """The manifest's `shards`."""
    names = {id(each): name for name, each in slices.items()}
    return {
        "tensors": {
            name: {"dtype": each.dtype, "shape": [each.length, *each.shape[1:]], "rows": each.step}
            for name, each in slices.items()
        },
        "models": {
            model: {key: names[id(each)] for key, each in tensors.items() if id(each) in names}
            for model, tensors in models.items()
        },
    }


class Shards:
    """A checkpoint's sharded tensors, none of which is read yet.

    Attributes:
        count: the number of files.
        tensors: by the names that the state refers to.
        models: each model's, by its own keys.
    """

    def __init__(self, folder: Path, listed: manifest.Manifest) -> None:
        self._folder, self._digests, self.count = folder, listed.digests, listed.shard_count
        self._steps: dict[str, int] = {}
        self.tensors: dict[str, HostTensor] = {}
        self.models: dict[str, dict[str, HostTensor]] = {}
        if self.count:
            with disk.reading(folder / manifest.NAME):
                self._understand(expect(listed.shards, dict, "'shards'"))

    def verify(self, numbers: Iterable[int]) -> None:
        """Check these files' checksums, and that each holds exactly its own rows."""
        for number in numbers:
            path = self._folder / manifest.shard_file(number)
            disk.verify(path, self._digests[path.name])
            found = {name: (t.dtype, t.shape) for name, t in disk.open_lazily(path).items()}
            wanted = {}
            for name, tensor in self.tensors.items():
                step = self._steps[name]
                if (rows := min(step, tensor.shape[0] - number * step)) > 0:
                    wanted[name] = tensor.dtype, (rows, *tensor.shape[1:])
            with disk.reading(path):
                if found != wanted:
                    raise ValueError(f"it does not hold the slices that {manifest.NAME} lists")

    def _understand(self, fields: dict[str, Any]) -> None:
        folder = self._folder
        opened = functools.cache(lambda n: disk.open_lazily(folder / manifest.shard_file(n)))
        for name, entry in expect(fields.get("tensors"), dict, "the sharded 'tensors'").items():
            dtype = expect(expect(entry, dict, name).get("dtype"), str, f"the dtype of {name}")
            shape = tuple(expect_sizes(entry.get("shape"), f"the shape of {name}"))
            (step,) = expect_sizes([entry.get("rows")], f"the rows of {name}")
            if dtype not in DTYPES or not shape or not step or step * self.count < shape[0]:
                raise ValueError(f"its shards cannot add up to {name!r}")
            read = functools.partial(_read, opened, name, dtype, shape, step)
            self.tensors[name], self._steps[name] = LazyTensor(dtype, shape, read), step
        for model, keys in expect(fields.get("models"), dict, "the sharded 'models'").items():
            names = [expect(name, str, model) for name in expect(keys, dict, model).values()]
            if not self.tensors.keys() >= set(names):
                raise ValueError(f"model {model!r} refers to a tensor that no shard holds")
            self.models[model] = {key: self.tensors[name] for key, name in keys.items()}


def _read(
    opened: _Files, name: str, dtype: str, shape: tuple[int, ...], step: int, start: int, stop: int
) -> Any:
    parts = [
        opened(n)[name].rows(max(start - n * step, 0), min(stop - n * step, step)).array
        for n in (range(start // step, -(-stop // step)) if start < stop else ())
    ]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([np.empty((0, *shape[1:]), DTYPES[dtype].held_as), *parts])
