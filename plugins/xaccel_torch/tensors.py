"""Conversions between torch's tensors, NumPy's arrays and a checkpoint's."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

import xaccel
from xaccel.plugin import Array, Batch, HostSlice, HostTensor
from xaccel_torch import shards
from xaccel_torch.placement import require_whole

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_IN_NUMPY = {torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.bool}
_SMALL_BYTES = 2**18
_BITS = {1: torch.uint8, 2: torch.uint16}


def autocast(device_type: str, precision: str) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device_type, HALVES[precision])


def multiplies_in_float32(device: torch.device) -> bool:
    """Whether a matrix product keeps a value that is too small for float16."""
    ones = torch.ones(32, 32, dtype=torch.float32, device=device)
    try:
        with torch.autocast(device.type, enabled=False):
            return bool(torch.mm(ones * 2.0**-30, ones).cpu().all())
    except RuntimeError:  # The script has set must_keep_origin_dtype, so CANN refuses to round.
        return False


def narrowed(leaf: Batch, has_float64: bool) -> Batch:
    """A numeric array as a tensor. float64 becomes float32, unless it is torch's default dtype."""
    if not isinstance(leaf, torch.Tensor):
        if not (isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"):
            return leaf
        leaf = _from_numpy(leaf)
    if leaf.dtype in NARROWER and not (has_float64 and torch.get_default_dtype() == torch.float64):
        return leaf.to(NARROWER[leaf.dtype])
    return leaf


def _from_numpy(array: Any) -> torch.Tensor:
    flags = array.flags
    usable = flags.writeable and array.dtype.isnative and type(array) is np.ndarray
    if not (usable and (flags.c_contiguous or flags.f_contiguous)):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except ValueError:  # A reversed axis of length 1 counts as contiguous, but not for torch.
        return torch.from_numpy(array.copy())


def fetch(tensor: torch.Tensor) -> Array:
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if plain and tensor.dtype in _IN_NUMPY:
        return tensor.numpy(force=True).copy()
    copy = _host_copy(shards.unsharded(tensor))
    return (copy.float() if _numpy_lacks(copy.dtype) else copy).numpy()


def sparse_rows(tensor: torch.Tensor) -> tuple[Array, Array] | None:
    if not (tensor.is_sparse and tensor.sparse_dim() == 1):
        return None
    rows = tensor.detach().cpu().coalesce()
    return fetch(rows.indices()[0]), fetch(rows.values())


def fetch_all(tensors: list[torch.Tensor]) -> list[Array]:
    """Those on a device travel together, as bytes, so that the host waits for it once."""
    found = list(tensors)
    places = [n for n, t in enumerate(found) if t.numel() and not (t.is_cpu or t.is_sparse)]
    if len(places) > 1:
        parts = [_as_bytes(found[n]) for n in places]
        copies = torch.cat(parts).cpu().split([len(part) for part in parts])
        for n, copy in zip(places, copies):
            found[n] = copy.clone().view(found[n].dtype).reshape(found[n].shape)
    return [fetch(tensor) for tensor in found]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def to_host(tensor: torch.Tensor) -> HostTensor:
    copy = _host_copy(shards.local(tensor))
    bits = copy.view(_BITS[copy.element_size()]) if _numpy_lacks(copy.dtype) else copy
    if tiling := shards.tiling(tensor):
        return HostSlice(dtype_name(copy), bits.numpy(), tiling, shards.group_of(tensor).rank())
    return HostTensor(dtype_name(copy), bits.numpy())


def from_host(saved: HostTensor) -> torch.Tensor:
    tensor, dtype = _from_numpy(saved.array), getattr(torch, saved.dtype)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def own_slice(saved: HostTensor, like: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a tensor that is sharded `like` another, on the host."""
    if isinstance(saved, HostSlice):
        return from_host(saved)
    rows, *columns = shards.box(like)[:2]
    return from_host(saved.block(rows, *columns) if columns else saved.rows(rows.start, rows.stop))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether every operator works on it. A lazy, sparse or quantized weight is not."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
    return ordinary and tensor.layout is torch.strided and not tensor.is_quantized


def is_small(tensor: torch.Tensor) -> bool:
    """Whether a copy of it on the device costs little, even beside a model that fills that."""
    return is_plain(tensor) and tensor.nbytes <= _SMALL_BYTES


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def take(tensor: torch.Tensor, rows: Any) -> torch.Tensor:
    if tensor.is_cpu:
        return tensor.detach().index_select(0, torch.from_numpy(rows))
    if torch.utils.data.get_worker_info() is not None:
        raise xaccel.ConfigError("A worker cannot read a tensor on the device. Pass workers=0.")
    # A copy from pageable memory would make the host wait for the device.
    index = torch.from_numpy(rows).pin_memory().to(tensor.device, non_blocking=True)
    return tensor.detach().index_select(0, index)


def stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    try:
        return torch.stack(tensors)
    except RuntimeError:  # Arithmetic lets the host's scalars mix with a device's, and this not.
        return torch.stack([tensor.cpu() for tensor in tensors])


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    require_whole(tensor)
    dense = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    # NumPy asks for huge pages, which makes a large copy much quicker than into torch's own memory.
    memory = np.empty(max(dense.numel(), 1) * dense.element_size(), np.uint8)
    copy = torch.from_numpy(memory).view(dense.dtype)[: dense.numel()].view(dense.shape)
    return copy.copy_(dense)


def _numpy_lacks(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype not in (torch.float16, torch.float32, torch.float64)


def concatenate(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1).float() for tensor in tensors])


def histogram(places: torch.Tensor, weights: torch.Tensor, size: int) -> torch.Tensor:
    # `bincount` would read its largest place back.
    bins = places.masked_fill(places != places, 0).long()
    return weights.new_zeros(size).index_add_(0, bins, weights)
