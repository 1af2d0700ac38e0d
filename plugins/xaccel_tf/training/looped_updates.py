"""Several updates in one call of a compiled graph, which loops over their stacked batches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from xaccel.plugin import Array, Batch, LaterUpdate, Metrics, Tensor, tree
from xaccel_tf import internals
from xaccel_tf.optimizers.optimizer import Optimizer, ParamGroup
from xaccel_tf.tracing import EXACT_SHAPES, Traced

_MOST_UPDATES = 32
_MOST_BYTES = 2**22  # Of the stacked batches. With more, a call's overhead is negligible.


class LoopedUpdates:
    """One looping graph for each layout of batch. `update(batch, rows)` traces an update."""

    def __init__(self, update: Callable[[Batch, int], Metrics], optimizers: list[Any]) -> None:
        self._update = update
        # Only xaccel's own optimizers have schedules, whose rates are inputs of the graph.
        self._is_ours = [isinstance(each, Optimizer) for each in optimizers]
        ours = itertools.compress(optimizers, self._is_ours)
        self._groups = [group for each in ours for group in each.param_groups]
        self._loops: dict[Hashable, _Loop] = {}

    def forget(self) -> None:
        self._loops.clear()

    def prepare(
        self, batch: Batch, rows: int, look_ahead: Callable[[int], list[LaterUpdate]]
    ) -> Callable[[], list[Metrics]] | None:
        """The call that runs this update, and the next ones for as long as they share its layout.

        None if a loop cannot take this batch.
        """
        layout, arrays = _flattened(batch, rows)
        if layout is None or (layout not in self._loops and len(self._loops) >= EXACT_SHAPES):
            return None
        capacity = min(_MOST_UPDATES, _MOST_BYTES // max(sum(each.nbytes for each in arrays), 1))
        if capacity < 2:
            return None
        batches, rates = [arrays], [[group["lr"] for group in self._groups]]
        for later in look_ahead(capacity - 1):
            other, arrays = _flattened(later.batch, later.rows)
            if other != layout:
                break
            batches.append(arrays)
            rates.append([r for own in itertools.compress(later.rates, self._is_ours) for r in own])
        if layout not in self._loops:
            self._loops[layout] = _Loop(self._update, self._groups, batch, rows, capacity)
        return functools.partial(self._loops[layout].run, batches, rates)


class _Loop:
    def __init__(
        self,
        update: Callable[[Batch, int], Metrics],
        groups: list[ParamGroup],
        batch: Batch,
        rows: int,
        capacity: int,
    ) -> None:
        self._update, self._groups, self._rows, self._capacity = update, groups, rows, capacity
        self._template = batch
        self._traced = Traced(self._trace, jit_compile=True)
        self._structure: Metrics = {}  # An update's loss and metrics, with 0 for each tensor.

    def run(self, batches: list[list[Array]], rates: list[list[float]]) -> list[Metrics]:
        count, spare = len(batches), self._capacity - len(batches)
        columns = [np.stack([*column, *column[:1] * spare]) for column in zip(*batches)]
        table = np.array(rates + rates[:1] * spare, np.float32)
        inputs = tuple(map(internals.constant, [np.array(count, np.int32), table, *columns]))
        # Copied, since the outputs are views of tensors that may be freed.
        results = [list(each[:count].copy()) for each in self._traced(inputs)]
        if all(x == 0 for metric in self._structure.values() for x in metric):  # Nothing is nested.
            parts = iter(results)
            by_name = [map(type(m), *(next(parts) for _ in m)) for m in self._structure.values()]
            return [dict(zip(self._structure, metrics)) for metrics in zip(*by_name)]
        return [_filled(self._structure, list(values)) for values in zip(*results)]

    def _trace(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        count, rates, *columns = inputs

        def one(rates: Tensor, *leaves: Tensor) -> list[Tensor]:
            for place, group in enumerate(self._groups):
                group.trace_rate(rates[place])
            metrics = self._update(_filled(self._template, list(leaves)), self._rows)
            self._structure = tree.map_leaves(lambda leaf: leaf if leaf is None else 0, metrics)
            return [tf.convert_to_tensor(x) for x in tree.leaves(metrics) if x is not None]

        specs = [tf.TensorSpec(each.shape[1:], each.dtype) for each in (rates, *columns)]
        update = tf.function(one, autograph=False).get_concrete_function(*specs)

        def body(n: Tensor, results: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            values = update(*(tf.gather(each, n) for each in (rates, *columns)))
            pairs = zip(results, values)
            return n + 1, [
                tf.tensor_scatter_nd_update(all_, [[n]], [value]) for all_, value in pairs
            ]

        empty = [tf.zeros([self._capacity, *x.shape], x.dtype) for x in update.structured_outputs]
        _, results = tf.while_loop(lambda n, _: n < count, body, (0, empty), parallel_iterations=1)
        for place, group in enumerate(self._groups):  # The host's schedule moves on from there.
            group.trace_rate(rates[0, place])
        return list(results)


def _flattened(batch: Batch, rows: int) -> tuple[Hashable, list[Array]]:
    """A batch's layout, or None unless it holds only tensors of numbers, and its arrays."""
    usual = type(batch) is tuple and all(type(each) is internals.EagerTensor for each in batch)
    leaves = batch if usual else list(tree.leaves(batch))
    if not usual and any(type(each) is not internals.EagerTensor for each in leaves):
        return None, []
    arrays = list(map(internals.view, leaves))
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in arrays):
        return None, []
    structure = None if usual else repr(tree.map_leaves(lambda _: None, batch))
    return (structure, rows, *[(each.dtype, each.shape) for each in arrays]), arrays


def _filled(template: Any, leaves: list[Any]) -> Any:
    remaining = iter(leaves)
    return tree.map_leaves(lambda leaf: leaf if leaf is None else next(remaining), template)
