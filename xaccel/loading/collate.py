"""The default way to make a batch of a list of samples."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xaccel.contract import tree
from xaccel.contract.types import Batch, Sample, Tensor, Tree
from xaccel.errors import DataError


@dataclass(frozen=True)
class Collate:
    """Stacks the samples' arrays and numbers, and keeps their structure. Strings stay a list."""

    stack_tensors: Callable[[list[Tensor]], Tensor]

    def __call__(self, samples: list[Sample]) -> Batch:
        first, kinds = samples[0], set(map(type, samples))
        if kinds == {tuple} and len(set(map(len, samples))) == 1:
            columns = list(map(list, zip(*samples)))
            if columns and all(map(_is_flat, columns)):
                return tuple(map(self._stack, columns))
        elif kinds == {dict} and all(sample.keys() == first.keys() for sample in samples):
            columns = [[sample[key] for sample in samples] for key in first]
            if all(map(_is_flat, columns)):
                return dict(zip(first, map(self._stack, columns)))
        return tree.zip_leaves(self._stack, [_lists_as_arrays(sample) for sample in samples])

    def _stack(self, column: list[Tensor]) -> Tree:
        first = column[0]
        if isinstance(first, (str, bytes)):
            return column
        kinds = set(map(type, column))
        if all(issubclass(kind, (bool, int, float, np.generic)) for kind in kinds):
            return np.array(column)
        if len(kinds) == 1 and hasattr(first, "shape"):
            with contextlib.suppress(RuntimeError, ValueError):  # The shapes are looked at below.
                return self._stack_arrays(column)
        if not any(hasattr(item, "shape") for item in column):
            return None if all(item is None for item in column) else column
        for item in column:
            if not hasattr(first, "shape") or getattr(item, "shape", None) != first.shape:
                raise DataError(
                    f"Samples of shape {tuple(np.shape(first))} and {tuple(np.shape(item))} do not "
                    "stack. Pass the loader a collate function that pads them. If data is a list "
                    "of whole arrays rather than of samples, make it a tuple."
                )
        return self._stack_arrays(column)

    def _stack_arrays(self, column: list[Tensor]) -> Tensor:
        return np.stack(column) if isinstance(column[0], np.ndarray) else self.stack_tensors(column)


def _is_flat(column: list[Tree]) -> bool:
    """Whether it holds only arrays and numbers, so that no sample need be walked."""
    return all(
        hasattr(kind, "shape") or kind in (bool, int, float) for kind in {*map(type, column)}
    )


class _Fields(tuple[Any, ...]):
    """A sample's tuple of strings, which would otherwise be taken for a column of text."""

    _make = tuple


def _lists_as_arrays(node: Tree) -> Tree:
    """A list of numbers, such as token ids, is one array rather than so many fields."""
    if hasattr(type(node), "shape"):
        return node
    if type(node) is tuple and tree.is_text_column(node):
        return _Fields(node)
    if isinstance(node, list) and node and all(isinstance(x, (int, float)) for x in node):
        return np.array(node)
    parts = tree.children(node)
    if parts is None:
        return node
    parts = {key: _lists_as_arrays(part) for key, part in parts.items()}
    if isinstance(node, list) and node and all(isinstance(row, list) for row in node):
        rows = list(parts.values())
        if all(tree.is_array(row) and row.shape == rows[0].shape for row in rows):
            return np.stack(rows)
    return tree.rebuild(node, parts)
