"""`npu_device.distribute`. Where real ranks would hang, these raise."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xaccel_sim.tf_npu.adapter import Adapter

_DTYPES = (tf.int8, tf.int32, tf.float16, tf.float32, tf.bfloat16)
_WORLD = "hccl_world_group"


class Distribute:
    """Before `as_default`, and in one process, each function leaves its input as it is."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def all_reduce(
        self,
        values: Any,
        reduction: str = "mean",
        fusion: int = 1,
        fusion_id: int = -1,
        group: str = _WORLD,
    ) -> Any:
        if self._size() == 1:
            return values
        if reduction not in ("mean", "sum", "max", "min", "prod"):
            raise ValueError(f"HcomAllReduce has no reduction {reduction!r}")
        many = isinstance(values, (list, tuple))
        given = list(values) if many else [values]
        combine = getattr(np, "sum" if reduction == "mean" else reduction)
        # There is no sparse path: converting an IndexedSlices makes it dense.
        tensors = [tf.convert_to_tensor(value) for value in given if value is not None]
        reduced = self._collective(reduction, group, tensors, lambda arrays: combine(arrays, 0))
        if reduction == "mean":
            reduced = [tensor / self._size() for tensor in reduced]  # An int32 becomes float64.
        results = [None if value is None else reduced.pop(0) for value in given]
        return results if many else results[0]

    def broadcast(
        self,
        values: Any,
        root_rank: int = 0,
        fusion: int = 2,
        fusion_id: int = 0,
        group: str = _WORLD,
    ) -> None:
        if self._size() > 1:
            variables = list(values) if isinstance(values, (list, tuple)) else [values]
            tensors = [variable.read_value() for variable in variables]
            kind = f"broadcast from {root_rank}"
            roots = self._collective(kind, group, tensors, lambda arrays: arrays[root_rank])
            for variable, value in zip(variables, roots):
                variable.assign(value)

    def shard_and_rebatch_dataset(self, dataset: Any, global_bs: int) -> tuple[Any, int]:
        handle, size = self._adapter.global_npu_ctx(), self._size()
        if global_bs % size:
            raise ValueError(f"Batch size must be divisible by num npus: {size}")
        return dataset.shard(size, handle.worker_id if handle else 0), global_bs // size

    def _size(self) -> int:
        handle = self._adapter.global_npu_ctx()
        return handle.workers_num if handle else 1

    def _collective(
        self, kind: str, group: str, tensors: list[Any], combine: Callable[[Any], Any]
    ) -> list[Any]:
        handle = self._adapter.global_npu_ctx()
        assert handle is not None
        peers, runs = handle._group, itertools.count()
        if group != _WORLD:
            raise ValueError(f"There is no group {group!r}")
        for tensor in tensors:
            if tensor.dtype not in _DTYPES:
                raise TypeError(f"HCCL does not take {tensor.dtype.name}")

        def run(*arrays: Any) -> list[Any]:
            assert peers is not None
            compiled = "compiled now" if next(runs) == 0 else "compiled earlier"
            what = f"{kind} of {[(a.dtype.name, a.shape) for a in arrays]}, {compiled}"
            wide = [a if a.dtype.kind == "i" else a.astype(np.float32) for a in arrays]
            labels, *columns = itertools.zip_longest(*peers.exchange([np.array(what), *wide]))
            if len(set(map(str, labels))) > 1:
                raise RuntimeError(f"HCCL would hang: the ranks run {list(map(str, labels))}")
            return [combine(np.stack(c)).astype(a.dtype) for c, a in zip(columns, arrays)]

        results = tf.nest.flatten(tf.numpy_function(run, tensors, [t.dtype for t in tensors]))
        return [tf.ensure_shape(result, t.shape) for result, t in zip(results, tensors)]
