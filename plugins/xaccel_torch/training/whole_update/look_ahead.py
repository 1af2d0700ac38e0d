"""Chooses the later updates that can run in the same call of the engine."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xaccel.plugin import Batch, LaterUpdate, tree

_MOST_UPDATES = 128
_MOST_BYTES = 2**22  # Of the batches that wait. With more, a call's overhead is negligible.


def alike_updates(
    batch: Batch, rows: int, look_ahead: Callable[[int], list[LaterUpdate]]
) -> list[LaterUpdate]:
    """The next updates, for as long as their batches suit the graph that ran `batch`."""
    if (layout := _layout(batch)) is None:
        return []
    size = sum(leaf.nbytes for leaf in tree.leaves(batch))
    later = look_ahead(min(_MOST_UPDATES - 1, _MOST_BYTES // (size + 1)))
    return list(itertools.takewhile(lambda x: x.rows == rows and _layout(x.batch) == layout, later))


def _layout(batch: Batch) -> object:
    """None unless it holds only dense tensors. A graph may depend on the value of anything else."""
    leaves: list[Any] = []
    structure = tree.map_leaves(leaves.append, tree.plain(batch))
    if not all(type(leaf) is Tensor and leaf.layout is torch.strided for leaf in leaves):
        return None
    return structure, [(leaf.shape, leaf.stride(), leaf.dtype) for leaf in leaves]
