"""Nested batches: tuples, named tuples, lists, mappings and dataclasses, with arrays as leaves."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from xaccel.contract.types import Batch, Tensor, Tree
from xaccel.errors import DataError


def is_array(value: object) -> bool:
    """Whether `value` is an array or a tensor, of any framework, with at least one axis."""
    return len(getattr(value, "shape", ())) > 0


def is_text_column(value: object) -> bool:
    """Whether `value` holds one string for each sample. Such a column is a leaf."""
    if type(value) not in (list, tuple):
        return False
    assert isinstance(value, Sequence)
    return len(value) > 0 and all(isinstance(item, (str, bytes)) for item in value)


def moves_itself(value: object) -> bool:
    """Whether `value` has a `to` method, as a PackedSequence has. It knows best how to move."""
    return callable(getattr(value, "to", None))


def children(node: Tree) -> dict[Any, Tree] | None:
    """The parts of a container by key, or None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    # A compiler can trace the first test on a tensor, and not the second.
    if hasattr(node, "__array__") or moves_itself(node) or is_text_column(node):
        return None
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Tree, parts: dict[Any, Tree]) -> Tree:
    """A container of the same type as `node` that holds `parts`."""
    if isinstance(node, (tuple, list)):
        return getattr(type(node), "_make", type(node))(list(parts.values()))
    copyable = isinstance(node, dict) or hasattr(node, "__copy__")  # Others would share their data.
    if type(node) is dict or (isinstance(node, Mapping) and not copyable):
        return parts
    # A copy keeps what a constructor would lose, such as a BatchEncoding's offsets.
    twin = copy.copy(node)
    for key, part in parts.items():
        if isinstance(twin, MutableMapping):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def map_leaves(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Apply `function` to each leaf, and keep the structure."""
    kind = type(tree)
    if hasattr(kind, "shape"):
        return function(tree)
    if (kind is tuple or kind is list) and tree and hasattr(type(tree[0]), "shape"):
        # The usual batch, quickly.
        return kind(
            [function(x) if hasattr(type(x), "shape") else map_leaves(function, x) for x in tree]
        )
    parts = children(tree)
    if parts is None:
        return function(tree)
    return rebuild(tree, {key: map_leaves(function, part) for key, part in parts.items()})


def zip_leaves(function: Callable[[list[Tensor]], Tensor], trees: Sequence[Tree]) -> Tree:
    """Apply `function` to the list of matching leaves of `trees`, in the first's structure."""
    first = children(trees[0])
    if first is None:
        return function(list(trees))
    branches = [children(tree) or {} for tree in trees]
    for branch in branches:
        if branch.keys() != first.keys():
            raise DataError(
                f"One item has the parts {list(first)} and another has {list(branch)}. Give all "
                "items one structure, or pass the loader a collate function that pads them."
            )
    return rebuild(trees[0], {k: zip_leaves(function, [b[k] for b in branches]) for k in first})


def leaves(tree: Tree) -> Iterator[Tensor]:
    """Each leaf, depth first."""
    parts = children(tree)
    if parts is None:
        yield tree
    else:
        for part in parts.values():
            yield from leaves(part)


def plain(tree: Tree) -> Tree:
    """The same leaves in nothing but dicts and tuples."""
    if hasattr(type(tree), "shape"):
        return tree
    if type(tree) is tuple:
        return tuple(map(plain, tree))
    if (parts := children(tree)) is None:
        return tree
    parts = {key: plain(part) for key, part in parts.items()}
    return tuple(parts.values()) if isinstance(tree, (tuple, list)) else parts


def slice_rows(batch: Batch, rows: slice) -> Batch:
    """The given rows of each array and text column in a batch."""
    return map_leaves(lambda x: x[rows] if is_array(x) or is_text_column(x) else x, batch)
