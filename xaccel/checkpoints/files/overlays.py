"""A saved model that holds only the tensors in which it differs from another, its base."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from xaccel.checkpoints.files.snapshots import Snapshot
from xaccel.storage.slices import LazyTensor
from xaccel.storage.tensors import HostTensor
from xaccel.storage.validation import malformed

_HALVES = ("float16", "bfloat16")


def with_whole_models(snapshot: Snapshot, names: Iterable[str]) -> Snapshot:
    """`snapshot`, in which each of these models has all of its base's entries, in their dtypes."""
    bases = snapshot.state.get("bases", {})
    models, others = dict(snapshot.models), dict(snapshot.state["models"])
    for name in bases.keys() & set(names):
        base, own = snapshot.models.get(bases[name]), snapshot.models.get(name)
        if base is None or own is None or own.keys() - base.keys():
            raise malformed(f"{name!r} does not fit its base, {bases[name]!r}")
        models[name] = {**base, **{key: _rounded(own[key], base[key].dtype) for key in own}}
        others[name] = others[bases[name]]
    return dataclasses.replace(snapshot, models=models, state={**snapshot.state, "models": others})


def _rounded(tensor: HostTensor, dtype: str) -> HostTensor:
    """A float32 tensor as the nearest in half precision, as a device rounds it."""
    if isinstance(tensor, LazyTensor) and tensor.dtype == "float32" and dtype in _HALVES:
        return LazyTensor(
            dtype, tensor.shape, lambda *span: _rounded(tensor.rows(*span), dtype).array
        )
    if tensor.dtype == "float32" and dtype == "float16":
        return HostTensor(dtype, tensor.array.astype(np.float16))
    if tensor.dtype == "float32" and dtype == "bfloat16":
        bits = tensor.array.reshape(-1).view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # A tie goes to the even one.
        return HostTensor(dtype, nearest.astype(np.uint16).reshape(tensor.shape))
    return tensor
