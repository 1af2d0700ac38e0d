"""Trees of state: which values they may hold, and how they are copied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, Optional

import numpy as np

from xaccel.errors import CheckpointError
from xaccel.storage.tensors import HostTensor

MAX_DEPTH = 64

# Types are matched exactly, because a subclass would not come back as itself.
IMMUTABLE = (type(None), bool, int, float, str, bytes)
COLLECTIONS = (list, tuple, set, frozenset)
MAPPINGS = (dict, OrderedDict, Counter)
ARRAY_KINDS = "biufcSUmM"


Convert = Callable[[Any], Optional[HostTensor]]


class GrowingList(ABC):
    """A placeholder in a tree for a list that may be too long to copy at each save."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def for_saving(self, convert: Convert) -> Any:
        """Return what to save in its place."""


def copy_for_saving(tree: Any, convert: Convert, *, copy_arrays: bool = True) -> Any:
    """Return a copy of `tree` that can be saved, and that later changes to `tree` do not reach.

    `convert` turns a leaf of unknown type into a HostTensor with its own memory, or returns None
    if it does not know the type either. HostTensors already in the tree are kept, not copied.
    """

    def copy(leaf: Any, path: str) -> Any:
        if is_array(leaf):
            return leaf.copy() if copy_arrays else leaf
        if isinstance(leaf, GrowingList):
            return leaf.for_saving(convert)
        tensor = leaf if isinstance(leaf, HostTensor) else convert(leaf)
        if tensor is None:
            raise unsupported(leaf, path)
        return tensor

    return _rebuild(tree, copy, "state", 0)


def map_tensors(tree: Any, convert: Callable[[HostTensor], Any]) -> Any:
    """Return `tree` in new containers, with `convert(tensor)` in place of each HostTensor."""

    def restore(leaf: Any, _: str) -> Any:
        if isinstance(leaf, GrowingList):
            return map_tensors(list(leaf), convert)
        return convert(leaf) if isinstance(leaf, HostTensor) else leaf

    return _rebuild(tree, restore, "state", 0)


def array_bytes(tree: Any) -> int:
    """Return the total size of the tree's arrays."""
    sizes: list[int] = []
    _rebuild(tree, lambda leaf, _: sizes.append(getattr(leaf, "nbytes", 0)), "state", 0)
    return sum(sizes)


def is_array(value: Any) -> bool:
    """Return whether `value` is a NumPy array or scalar that is nothing but its bytes."""
    if type(value) is not np.ndarray and not isinstance(value, np.generic):
        return False
    # Dtypes that other packages register, such as TensorFlow's bfloat16, have isbuiltin 2.
    return value.dtype.kind in ARRAY_KINDS and value.dtype.isbuiltin != 2


def unsupported(value: Any, path: str) -> CheckpointError:
    """Return the error for a value that no tree may hold."""
    dtype = f" with dtype {value.dtype}" if isinstance(value, (np.ndarray, np.generic)) else ""
    return CheckpointError(
        f"Cannot save {path}, which is of type {type(value).__qualname__}{dtype}. A checkpoint "
        "holds no pickles: use numbers, strings, bytes, arrays and tensors, in lists, tuples, "
        "sets and dicts."
    )


def check_depth(path: str, depth: int) -> None:
    """Refuse a tree that is absurdly deep, as one that contains itself is."""
    if depth > MAX_DEPTH:
        raise CheckpointError(
            f"Cannot save {path[:100]}...: it contains itself, or is nested more than "
            f"{MAX_DEPTH} deep. Flatten it."
        )


def path_to(path: str, key: object) -> str:
    """Return how messages name the item `key` of the container at `path`."""
    try:
        return f"{path}[{key!r}]"
    except ValueError:  # Python refuses to print an int with thousands of digits
        return f"{path}[...]"


def _rebuild(tree: Any, leaf: Callable[[Any, str], Any], path: str, depth: int) -> Any:
    def child(value: Any, key: object) -> Any:
        return _rebuild(value, leaf, path_to(path, key), depth + 1)

    check_depth(path, depth)
    kind: Any = dict if type(tree) is defaultdict else type(tree)
    if kind in IMMUTABLE:
        return tree
    if kind in MAPPINGS:
        return kind({child(key, key): child(value, key) for key, value in tree.items()})
    if kind in COLLECTIONS or kind is deque:
        items = [child(item, index) for index, item in enumerate(tree)]
        return deque(items, tree.maxlen) if kind is deque else kind(items)
    return leaf(tree, path)
