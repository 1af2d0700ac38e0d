"""Every use of TensorFlow or Keras beyond its public API, from 2.6 to the current release.

The exception is what the core reads of a Keras model for both frameworks: its layers and settings.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl.api import StagingError
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks, ops
from tensorflow.python.ops import resource_variable_ops

from xaccel import XaccelError
from xaccel.plugin import Array, Batch, Model, Optimizer, Tensor, Variable

EagerTensor = ops.EagerTensor

Rewrite = Callable[[tf.Operation], Tensor]
"""Given an operation with one output, returns a tensor to use in its place, or None."""


def has_started() -> bool:
    """Whether TensorFlow has made a tensor or a variable in this process."""
    return context.context()._context_handle is not None


def is_alive(variable: Variable) -> bool:
    """Whether `variable` belongs to the current eager context."""
    try:
        return bool(tf.raw_ops.VarIsInitializedOp(resource=variable.handle))
    except tf.errors.OpError:
        return False


def is_trackable(value: object) -> bool:
    """Whether TensorFlow can checkpoint `value`, as it can a Keras layer that runs on it."""
    return isinstance(value, tf.__internal__.tracking.Trackable)


def members(module: Model, wanted: Callable[[object], bool]) -> Iterator[tuple[str, Any]]:
    """The dotted path and the value of each wanted attribute of a `tf.Module`, at any depth."""
    for path, member in module._flatten(predicate=wanted, with_path=True):
        yield ".".join(map(str, path)), member


def wrapped_value(variable: object) -> object:
    """What a Keras 3 variable holds. Its public `value` may be a cast copy."""
    return getattr(variable, "_value", None)


def own_generator(layer: Model) -> object:
    """The `tf.random.Generator` that each of Keras 2.6's image augmentation layers has."""
    return getattr(layer, "_rng", None)


def built_for(optimizer: Optimizer) -> list[Variable] | None:
    """The variables that a Keras 3 optimizer was built for."""
    return getattr(optimizer, "_trainable_variables", None)


def build_optimizer(optimizer: Optimizer, variables: list[Variable]) -> None:
    """Make a Keras optimizer's state. Keras 2.6 has no public way."""
    if hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(variables)
    elif not optimizer.built:
        optimizer.build(variables)


def marked(attribute: str) -> contextlib.AbstractContextManager[None]:
    """A scope whose traced ops carry a boolean attribute, for a device's compiler to find."""
    attributes = {attribute: tf.compat.v1.AttrValue(b=True)}
    scope: contextlib.AbstractContextManager[None]
    scope = tf.compat.v1.get_default_graph()._attr_scope(attributes)
    return scope


@contextlib.contextmanager
def naming_gradients(scope: str, forward_scope: str) -> Iterator[None]:
    """`tf.name_scope` for a tape's gradients, which otherwise take their forward ops' scope."""
    graph = tf.compat.v1.get_default_graph()
    name_scope = graph.name_scope

    def renamed(name: str | None) -> Any:
        if name and name.startswith("gradient_tape/"):
            name = f"{scope}/{name.replace(f'/{forward_scope}/', '/', 1)}"
        return name_scope(name)

    graph.name_scope = renamed
    try:
        with tf.name_scope(scope):
            yield
    finally:
        del graph.name_scope


def constant(array: Array) -> Tensor:
    """`tf.constant`, without the dispatch that costs more than copying a small batch."""
    current = context.context()
    current.ensure_initialized()
    return EagerTensor(array, current.device_name or None)  # It would look "" up, which is slow.


def zero_variable(shape: Any, dtype: tf.DType) -> Variable:
    """A variable, made during a trace. `tf.function` would trace again if it saw one being made."""
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(tf.zeros(shape, dtype), trainable=False)


def view(tensor: Tensor) -> Array:
    """A tensor's or a variable's numbers as NumPy, uncopied. The caller must not write to them."""
    array: Array = (
        tensor if type(tensor) is EagerTensor else tf.convert_to_tensor(tensor)
    )._numpy()
    return array


def layout(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """An eager tensor's dtype and shape, quick to get and to hash."""
    return tensor._datatype_enum(), tensor._shape_tuple()


def flat_caller(concrete: Any) -> Callable[[list[Tensor]], Batch]:
    """Calls a concrete function on tensors known to fit. Checking them doubles a small step."""
    captured = concrete.captured_inputs
    atomic = sys.modules.get("tensorflow.python.eager.polymorphic_function.atomic_function")
    explaining = getattr(atomic, "InterpolateRuntimeError", None)
    call = getattr(context.context(), "call_function", None)
    if call is None or explaining is None:  # Older releases.
        return lambda tensors: concrete._call_flat(tensors, captured)
    name, count = concrete.name, len(concrete.outputs)

    def run(tensors: list[Tensor]) -> Batch:
        try:
            return call(name, tensors + captured, count)
        except tf.errors.OpError:
            with explaining(concrete._inference_function):  # It names the line that made the op.
                raise

    return run


def autographed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function with its control flow on tensors converted, as `tf.function` does."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted: Callable[..., Any] = tf.__internal__.autograph.tf_convert(function, enabled)

    @functools.wraps(converted)
    def run(*arguments: Any, **keywords: Any) -> Any:
        try:
            return converted(*arguments, **keywords)
        except StagingError as error:  # What AutoGraph makes of a class that it does not know.
            if isinstance(error.__context__, XaccelError):
                raise error.__context__ from None
            raise

    return run


def inner_result(tensor: Tensor) -> Tensor:
    """For a result of a nested `tf.function`, the tensor that the function's own graph returns."""
    called = tensor.graph._get_function(tensor.op.get_attr("f").name)
    return called.graph.outputs[tensor.value_index]


def watch_ops(callback: Callable[..., Any]) -> None:
    """Call `callback(op_type, ...)` after every operation of this thread, from now on."""
    op_callbacks.add_op_callback(callback)


@contextlib.contextmanager
def rewriting(rewrite: Rewrite) -> Iterator[None]:
    """Offer `rewrite` each operation that is traced inside. Gradients remain the original's."""

    def callback(
        op_type: str,
        inputs: Tensor,
        attrs: Any,
        outputs: Tensor,
        op_name: Any = None,
        graph: Any = None,
    ) -> Any:
        if graph is None:
            return outputs
        if len(outputs) != 1:
            return list(outputs)  # It arrives as a tuple, but the op's caller expects a list.
        with _tapes().stop_recording():
            replacement = rewrite(outputs[0].op)
        return [outputs[0] if replacement is None else replacement]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def is_taped(tensor: Tensor) -> bool:
    """Whether a `tf.GradientTape` is recording what is done with `tensor`."""
    return bool(_tapes().should_record_backprop([tensor]))


def _tapes() -> Any:
    from tensorflow.python.eager import tape

    if not hasattr(tape, "stop_recording"):
        from tensorflow.python.eager import record as tape
    return tape


def eager_seeds() -> tuple[int | None, random.Random | None]:
    """The global seed, and the generator from which each eager random op gets its own."""
    current = context.context()
    return current._seed, getattr(current, "_rng", None)


def set_eager_seeds(seed: int | None, generator: random.Random | None) -> None:
    """As `tf.random.set_seed`, but keeping the kernels, and so every optimised function."""
    current = context.context()
    current._seed, current._rng = seed, generator


def forget_kernels() -> None:
    """Drop the cached kernels, each of which holds a random op's position in its stream."""
    seed, generator = eager_seeds()
    tf.random.set_seed(seed)
    set_eager_seeds(seed, generator)


def enable_collectives(workers: list[str], rank: int) -> None:
    """Start this process's collective server, as `MultiWorkerMirroredStrategy` does.

    The strategy itself also starts a service that swallows SIGTERM, and that hangs a rank which
    exits after rank 0.
    """
    current = context.context()
    current.configure_collective_ops(
        collective_leader="/job:worker/replica:0/task:0",
        device_filters=(f"/job:worker/task:{rank}",),
    )
    server = tf.train.ServerDef(
        cluster=tf.train.ClusterSpec({"worker": workers}).as_cluster_def(),
        default_session_config=current.config,
        job_name="worker",
        task_index=rank,
        protocol="grpc",
    )
    current.enable_collective_ops(server)
    current.ensure_initialized()
