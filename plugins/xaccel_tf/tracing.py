"""Runs a function of a nested batch as a graph, which is traced once for each kind of batch."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from xaccel import DataError
from xaccel.plugin import Batch, Tensor, tree
from xaccel_tf import internals

# Fixed shapes run faster, on an NPU above all. Past this many, the axes that vary are left open.
EXACT_SHAPES = 4

Call = Callable[[list[Tensor]], Batch]


class Traced:
    """Calls `function(batch)` as a `tf.function`, and returns its tensors as NumPy.

    Numbers and columns of text in the batch become tensors. Any other value is part of the trace.
    """

    def __init__(self, function: Callable[[Batch], Batch], *, jit_compile: bool = False) -> None:
        self._function = function
        self._jit_compile = jit_compile
        self._by_layout: dict[Hashable, Call] = {}
        self._by_kind: dict[Hashable, list[tuple[list[Any], Call]]] = collections.defaultdict(list)

    def __call__(self, batch: Batch) -> Any:
        if type(batch) is tuple and all(type(x) is internals.EagerTensor for x in batch):
            tensors, layout = list(batch), tuple(map(internals.layout, batch))
            if layout not in self._by_layout:
                self._by_layout[layout] = self._call_for(batch, tensors)
            return self._by_layout[layout](tensors)
        batch = tree.map_leaves(_as_input, batch)
        tensors = tf.nest.flatten(list(filter(_is_tensor, tree.leaves(batch))), True)
        return self._call_for(batch, tensors)(tensors)

    def forget(self) -> None:
        """Trace afresh from now on."""
        self._by_layout.clear()
        self._by_kind.clear()

    def _call_for(self, batch: Batch, tensors: list[Tensor]) -> Call:
        traces = self._by_kind[_kind(batch)]
        shapes = [tensor.shape for tensor in tensors]
        for known, call in traces:
            if all(shape.is_compatible_with(other) for shape, other in zip(shapes, known)):
                return call
        if len(traces) >= EXACT_SHAPES:
            for known, _ in traces:
                shapes = [a.most_specific_compatible_shape(b) for a, b in zip(shapes, known)]
        specs = [tf.TensorSpec(shape, tensor.dtype) for shape, tensor in zip(shapes, tensors)]
        traces.append((shapes, self._trace(batch, specs)))
        return traces[-1][1]

    def _trace(self, batch: Batch, specs: list[Any]) -> Call:
        template = tree.map_leaves(lambda x: _Input(x) if _is_tensor(x) else x, batch)
        result: Batch = None

        def flat(*inputs: Tensor) -> list[Tensor]:
            nonlocal result
            remaining, outputs = iter(inputs), []

            def output(leaf: Tensor) -> Tensor:
                if not tf.is_tensor(leaf):
                    return leaf
                outputs.append(tf.convert_to_tensor(leaf))
                return _Output(len(outputs) - 1)

            filled = tree.map_leaves(
                lambda x: x.fill(remaining) if isinstance(x, _Input) else x, template
            )
            result = tree.map_leaves(output, self._function(filled))
            return outputs

        # TensorFlow warns when functions that share their code are traced often, as these all do.
        distinct = functools.partial(flat)
        distinct.__name__ = "xaccel_graph"  # type: ignore[attr-defined]
        # Ascend's adapter replaces `tf.function`, so it is looked up only now. The adapter inlines
        # nested functions only below a real call, so the first run is one.
        function = tf.function(
            distinct, input_signature=specs, autograph=False, jit_compile=self._jit_compile or None
        )
        run: Call | None = None
        rebuild: Callable[[list[Tensor]], Batch]

        def call(tensors: list[Tensor]) -> Tensor:
            nonlocal run, rebuild
            if run is not None:
                return rebuild(run(tensors))
            outputs = function(*tensors)
            run, rebuild = internals.flat_caller(function.get_concrete_function()), _builder(result)
            return rebuild(outputs)

        return call


class _Input:
    """The place of a tensor in a batch, or of a ragged or sparse one that has several parts."""

    def __init__(self, tensor: Tensor) -> None:
        composite = not isinstance(tensor, tf.Tensor)
        self._spec = tf.type_spec_from_value(tensor) if composite else None
        self._parts = len(tf.nest.flatten(tensor, expand_composites=True))

    def fill(self, inputs: Tensor) -> Tensor:
        parts = [next(inputs) for _ in range(self._parts)]
        return tf.nest.pack_sequence_as(self._spec, parts, expand_composites=True)


class _Output:
    def __init__(self, place: int) -> None:
        self.place = place


def _builder(result: Batch) -> Callable[[list[Tensor]], Batch]:
    """The function from a graph's outputs to `result` with their values, walking it only once."""
    if isinstance(result, _Output):
        return lambda outputs: internals.view(outputs[result.place])
    parts = tree.children(result)
    if parts is None:
        return lambda outputs: result
    builders = {key: _builder(part) for key, part in parts.items()}
    if isinstance(result, tuple):
        make, in_order = getattr(type(result), "_make", type(result)), list(builders.values())
        return lambda outputs: make([build(outputs) for build in in_order])
    return lambda outputs: tree.rebuild(result, {k: b(outputs) for k, b in builders.items()})


def _is_tensor(leaf: Tensor) -> bool:
    return isinstance(leaf, (tf.Tensor, tf.IndexedSlices, tf.RaggedTensor, tf.SparseTensor))


def _as_input(leaf: Tensor) -> Tensor:
    numeric = isinstance(leaf, (int, float, np.ndarray, np.generic, tf.Variable))
    if (numeric and not isinstance(leaf, bool)) or tree.is_text_column(leaf):
        return tf.convert_to_tensor(leaf)
    return leaf


def _kind(node: Batch) -> Hashable:
    """All that a trace depends on but the lengths of the tensors' axes."""
    if isinstance(node, (tf.RaggedTensor, tf.SparseTensor)):
        return (tf.type_spec_from_value(node),)
    if _is_tensor(node):
        return type(node), *((x.dtype, x.shape.rank) for x in tf.nest.flatten(node, True))
    parts = tree.children(node)
    if parts is not None:
        return type(node), *((key, _kind(part)) for key, part in parts.items())
    if not isinstance(node, Hashable):
        raise DataError(
            f"The batch holds a {type(node).__name__}, which a TensorFlow graph cannot take. Make "
            "it an array, or leave it out of the batch."
        )
    return node
