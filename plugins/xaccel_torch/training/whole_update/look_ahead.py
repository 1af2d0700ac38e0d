"""Chooses the later updates that can run in the same call of the engine."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xaccel.plugin import Batch, LaterUpdate, tree

_MOST_UPDATES = 128
_MOST_BYTES = 2**22  # Of the batches that wait. With more, a call's overhead is negligible.


class Layout(NamedTuple):
    """Batches that have the same one suit the same graph."""

    structure: object
    tensors: list[object]
    nbytes: int


def layout_of(batch: Batch) -> Layout | None:
    """None unless it holds only dense tensors. A graph may depend on the value of anything else."""
    leaves: list[Any] = []
    structure = tree.map_leaves(leaves.append, tree.plain(batch))
    if not all(type(leaf) is Tensor and leaf.layout is torch.strided for leaf in leaves):
        return None
    tensors: list[object] = [(leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves]
    return Layout(structure, tensors, sum(leaf.nbytes for leaf in leaves))


def alike_updates(
    layout: Layout, rows: int, look_ahead: Callable[[int], list[LaterUpdate]]
) -> list[LaterUpdate]:
    """The next updates, for as long as their batches have that layout and those rows."""

    def is_alike(update: LaterUpdate) -> bool:
        return update.rows == rows and layout_of(update.batch) == layout

    most = min(_MOST_UPDATES - 1, _MOST_BYTES // (layout.nbytes + 1))
    return list(itertools.takewhile(is_alike, look_ahead(most)))
