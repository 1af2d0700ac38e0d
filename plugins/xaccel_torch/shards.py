"""The tensors of a model that `backend.shard` has divided: DTensors, split along their rows.

With tensor parallelism their mesh has an axis before that one, which may split either dimension.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from xaccel.plugin import Ranks, Tiling

# Ours by id, each with the group of all its ranks. A DTensor on any other is refused.
_meshes: dict[int, tuple[Any, Any]] = {}
_used = _watched = False
_REPLACED, _GATHERED_FROM = "_xaccel_replaced", "_xaccel_gathered_from"
_FIRST_ROW = "_xaccel_first_row"


def add_mesh(mesh: Any, group: Any = None) -> None:
    _meshes[id(mesh)] = mesh, mesh.get_group() if group is None else group


def in_use() -> bool:
    """Whether `backend.shard` has replaced any parameter in this process."""
    return _used


def is_dtensor(value: object) -> bool:
    """Its module is slow to import, and nothing is one until it has been."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_ours(value: Any) -> bool:
    """Whether `value` is one of our sharded tensors, or was computed from one."""
    return bool(_meshes) and is_dtensor(value) and id(value.device_mesh) in _meshes


def count(value: Any) -> int:
    """Among how many ranks `value` is divided, or 0 if it is not one of our sharded tensors."""
    if not is_ours(value):
        return 0
    placements = value.placements
    is_tiled = placements[-1].is_shard(0) and not placements[0].is_partial()
    return int(group_of(value).size()) if is_tiled else 0


def tiling(value: Any) -> Tiling | None:
    return tiling_of(value) if count(value) else None


def tiling_of(tensor: Any) -> Tiling:
    """That of a tensor which is known to be sharded."""
    *parts, blocks = tensor.device_mesh.shape
    split = (parts[0], getattr(tensor.placements[0], "dim", None)) if parts else ()
    return Tiling.among(tuple(tensor.shape), blocks, *split)


def box(tensor: Any) -> tuple[slice, ...]:
    """The index of this rank's elements in the whole tensor."""
    if not count(tensor):
        return tuple(slice(0, length) for length in tensor.shape)
    return tiling_of(tensor).box(group_of(tensor).rank())


def is_duplicate(tensor: Any) -> bool:
    """Whether a lower rank of its group has the same elements, so that a sum leaves these out."""
    return bool(count(tensor)) and tiling_of(tensor).is_duplicate(group_of(tensor).rank())


def step(length: int, ranks: int) -> int:
    """How many rows each rank holds. The last ranks may get fewer, or none."""
    return max(-(-length // ranks), 1)


def span(length: int, mesh: Any) -> tuple[int, int]:
    """Where this rank's rows start and stop."""
    rows, rank = step(length, mesh.size()), mesh.get_local_rank()
    return min(rank * rows, length), min((rank + 1) * rows, length)


def local(tensor: Any) -> Any:
    """This rank's rows, in the tensor's own memory. Any other tensor comes back as it is."""
    if not count(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def from_local(rows: Tensor, like: Any) -> Any:
    """The tensor that is sharded `like` another, and of which this rank holds `rows`."""
    layout = like.device_mesh, like.placements
    return type(like).from_local(rows, *layout, shape=like.shape, stride=like.stride())


def unsharded(tensor: Any, ranks: Ranks | None = None) -> Any:
    """All of it, in new memory. Every rank must call it. `ranks` is as for `all_gather`."""
    if not count(tensor):
        return tensor
    mesh, tiles, part = tensor.device_mesh, tiling_of(tensor), local(tensor).detach()
    if mesh.shape[-1] > 1:
        blocks = joined(padded(part, tiles.step), 0, mesh.get_group(mesh.ndim - 1), ranks)
        part = blocks[: tiles.part_shape[0]]
    if tiles.axis is not None:
        return joined(part, tiles.axis, mesh.get_group(0), ranks)
    # A view would take the padding along into a file.
    return part if mesh.shape[-1] > 1 and len(part) == len(blocks) else part.clone()


def joined(mine: Tensor, axis: int, group: Any, ranks: Ranks | None = None) -> Tensor:
    """The ranks' tensors, which have one shape, one after the other along `axis`."""
    whole = mine.new_empty((group.size() * len(mine), *mine.shape[1:]))
    if mine.numel():
        all_gather(whole, mine.contiguous(), group, ranks)
    return torch.cat(whole.view(group.size(), *mine.shape).unbind(), axis) if axis else whole


def all_gather(whole: Tensor, mine: Tensor, group: Any, ranks: Ranks | None = None) -> None:
    """Fill `whole` with every rank's `mine`, in order. A CPU is quickest with the job's `ranks`."""
    if whole.is_cpu and ranks is not None and ranks.size == group.size():
        own, all_bytes = (each.view(-1).view(torch.uint8).numpy() for each in (mine, whole))
        np.concatenate(ranks.swap([own] * ranks.size), out=all_bytes)
        return
    if whole.is_cpu:  # gloo's own all-gather goes through a second buffer, and takes twice as long.
        parts = whole.view(group.size(), *mine.shape).unbind()
        parts[group.rank()].copy_(mine)
        sent = [dist.broadcast(p, None, group, True, group_src=n) for n, p in enumerate(parts)]
        for work in sent:
            work.wait()
        return
    # torch 2.13 has renamed it, and deprecates the old name.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(whole, mine, group=group)


def padded(rows: Tensor, length: int) -> Tensor:
    missing = length - len(rows)
    return torch.cat([rows, rows.new_zeros((missing, *rows.shape[1:]))]) if missing else rows


def group_of(tensor: Any) -> Any:
    """That of the ranks which hold one copy of it."""
    return _meshes[id(tensor.device_mesh)][1]


@contextlib.contextmanager
def watching_outputs() -> Iterator[None]:
    """Inside, the layers that tensor parallelism has split give every rank their whole outputs."""
    global _watched
    before, _watched = _watched, True
    try:
        yield
    finally:
        _watched = before


def outputs_are_watched() -> bool:
    return _watched


def mark_replaced(parameter: Tensor) -> None:
    global _used
    _used = True
    setattr(parameter, _REPLACED, True)


def is_replaced(parameter: Tensor) -> bool:
    """Whether `backend.shard` has put another in its place."""
    return hasattr(parameter, _REPLACED)


def mark_gathered(gathered: Tensor, parameter: Tensor) -> None:
    setattr(gathered, _GATHERED_FROM, parameter)


def parameter_of(leaf: Tensor) -> Tensor:
    """The parameter that ends up with the gradient which a backward pass gives to `leaf`."""
    return getattr(leaf, _GATHERED_FROM, leaf)


def mark_table(parameter: Tensor, first: int) -> None:
    setattr(parameter, _FIRST_ROW, first)


def is_table(parameter: Tensor) -> bool:
    """Whether `backend.shard_tables` has split it. Its gradient is then a plain sparse tensor."""
    return hasattr(parameter, _FIRST_ROW)


def first_row(parameter: Tensor) -> int:
    """The first that this rank holds of a table."""
    return getattr(parameter, _FIRST_ROW, 0)
