"""Finds a variable that is not finite, and the Keras layer that first gives such a value."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from xaccel.plugin import Culprit, Model, Tensor, Variable
from xaccel_tf.gradients import all_finite
from xaccel_tf.optimizers.optimizer import lazy_tables
from xaccel_tf.tracing import Traced
from xaccel_tf.weights import as_variable

_PIECES = 16
_graphs: dict[tuple[int, ...], Traced] = {}


def maybe_non_finite(variables: list[Variable]) -> list[int]:
    """The indices of the variables whose sum is not finite, perhaps only because it overflowed.

    It is one graph, so that no variable leaves the device.
    """
    floats = [place for place, variable in enumerate(variables) if variable.dtype.is_floating]
    key = tuple(id(variables[place]) for place in floats)
    if key not in _graphs:
        kept = [weakref.ref(variables[place]) for place in floats]  # The graph goes when they do.

        def trace(_: object) -> list[Tensor]:
            return [tf.math.is_finite(_sum(variable())) for variable in kept]

        _graphs[key] = Traced(trace)
        for place in floats:
            weakref.finalize(variables[place], _graphs.pop, key, None)
    finite = _graphs[key](()) if floats else ()
    return [place for place, is_finite in zip(floats, finite) if not is_finite]


def _sum(variable: Variable) -> Tensor:
    if id(variable) not in lazy_tables or not variable.shape.rank:
        return tf.reduce_sum(variable)
    rows, total = variable.shape[0], tf.zeros((), variable.dtype)
    step = rows // _PIECES + 1
    for start in range(0, rows, step):
        with tf.control_dependencies([total]):  # One piece at a time.
            total += tf.reduce_sum(variable.sparse_read(tf.range(start, min(start + step, rows))))
    return total


class _Call(NamedTuple):
    layer: Model
    inputs: list[Tensor]
    outputs: list[Tensor]


def trace_suspects(
    layers: list[Model], loss_of: Callable[[], Tensor], suspects: list[Culprit]
) -> Tensor:
    """In a graph: fill `suspects`, forward pass first, and return whether each is at fault."""
    calls: list[_Call] = []
    with _recording_calls(layers, calls), tf.GradientTape() as tape:
        loss = loss_of()
    weights = [_floats(list(map(as_variable, call.layer.weights))) for call in calls]
    wanted = [(call.inputs, own, call.outputs) for call, own in zip(calls, weights)]
    found: list[tuple[Culprit, Tensor]] = []
    for call, own in zip(calls, weights):
        at_fault = ~all_finite([loss]) & all_finite(call.inputs) & ~all_finite(call.outputs)
        by_weights = at_fault & ~all_finite(own)
        found.append((Culprit(call.layer.name, False, bad_weights=True), by_weights))
        found.append((Culprit(call.layer.name, False), at_fault))
    found.append((Culprit(None, False), ~all_finite([loss])))
    gradients = tape.gradient(loss, wanted) if calls else []
    for call, (inputs, own, outputs) in zip(calls, gradients):
        at_fault = all_finite(outputs) & ~all_finite([*inputs, *own])
        found.append((Culprit(call.layer.name, True), at_fault))
    found.append((Culprit(None, True), ~all_finite(tf.nest.flatten(gradients))))
    suspects[:] = [culprit for culprit, _ in found]
    return tf.stack([at_fault for _, at_fault in found])


@contextlib.contextmanager
def _recording_calls(layers: list[Model], calls: list[_Call]) -> Iterator[None]:
    def recorded(layer: Model, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def run(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            calls.append(_Call(layer, _floats([args, kwargs]), _floats(outputs)))
            return outputs

        return run

    attributes: list[Any] = list(map(vars, layers))
    before = [own.get("call") for own in attributes]
    for layer, own in zip(layers, attributes):
        own["call"] = recorded(layer, layer.call)
    try:
        yield
    finally:
        for own, call in zip(attributes, before):
            del own["call"]
            own.update({"call": call} if call else {})


def _floats(nested: Any) -> list[Tensor]:
    dense = [x for x in tf.nest.flatten(nested) if isinstance(x, (tf.Tensor, tf.Variable))]
    return [each for each in dense if each.dtype.is_floating]
