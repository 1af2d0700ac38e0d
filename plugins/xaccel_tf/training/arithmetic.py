"""The portable losses and metrics on TensorFlow."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from xaccel import DataError, Mean
from xaccel.plugin import (
    Arithmetic,
    Average,
    Batch,
    Model,
    Probabilities,
    Tensor,
    keras,
    running,
    tree,
)
from xaccel_tf.internals import autographed
from xaccel_tf.training.activations import find_probabilities
from xaccel_tf.training.scalars import GraphScalars

_IGNORED = -100
_EPSILON = 1e-7

_ELEMENTWISE = {
    "mse": tf.math.squared_difference,
    "mae": lambda outputs, targets: tf.abs(outputs - targets),
    "accuracy": lambda outputs, targets: tf.equal(outputs > 0, targets > 0.5),
    "binary_cross_entropy": lambda outputs, targets: tf.nn.sigmoid_cross_entropy_with_logits(
        targets, outputs
    ),
}


class TensorFlowArithmetic(Arithmetic):
    """`followed` has what was found of each user's function, since the list was last cleared."""

    def __init__(self, keeping_dtypes: Callable[[], AbstractContextManager[None]]) -> None:
        self._keeping_dtypes = keeping_dtypes
        self.followed: list[GraphScalars] = []
        self._first, self._was_first = tf.Variable(1.0, trainable=False), True

    def before_graph(self) -> None:
        """Tell the graphs whether their next micro-batch is the one in which penalties count."""
        if running.is_first != self._was_first:
            self._was_first = running.is_first
            self._first.assign(float(self._was_first), read_value=False)

    def once(self, penalty: Tensor) -> Tensor:
        return penalty * tf.cast(self._first, tf.convert_to_tensor(penalty).dtype)

    def follow(self, function: Callable[..., Batch], *arguments: Any) -> tuple[Batch, GraphScalars]:
        return function(*arguments), self.unfollowed()

    def unfollowed(self) -> GraphScalars:
        self.followed.append(GraphScalars())
        return self.followed[-1]

    def forward(self, model: Model, inputs: Sequence[Tensor], training: bool) -> Batch:
        call = autographed(model.__call__)
        if keras.is_keras(model):
            return call(inputs[0] if len(inputs) == 1 else list(inputs), training=training)
        if "training" in inspect.signature(model.__call__).parameters:
            return call(*inputs, training=training)
        return call(*inputs)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Mean:
        logits, targets, counted = _by_row(logits, targets)
        return Mean(self._total(_class_losses(logits, targets, counted)), _count(counted))

    def accuracy(self, logits: Tensor, targets: Tensor) -> Mean:
        logits, targets, counted = _by_row(logits, targets)
        right = tf.equal(tf.argmax(logits, -1, output_type=tf.int32), targets)
        return Mean(_count(right), _count(counted))

    def elementwise(self, name: str, outputs: Tensor, targets: Tensor) -> Mean:
        targets = tf.reshape(_float(targets), tf.shape(outputs))
        return self.mean(_ELEMENTWISE[name](_float(outputs), targets))

    def mean(self, values: Tensor) -> Mean:
        values = _float(values)
        size = values.shape.num_elements()
        return Mean(self._total(values), tf.size(values) if size is None else size)

    def unreduced(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = _float(outputs)
        if name == "cross_entropy":
            logits, targets, counted = _by_row(outputs, targets)
            losses = _class_losses(logits, targets, counted)
            return _reshaped(losses, outputs[..., 0])
        targets = _reshaped(_float(targets), outputs)
        if name == "soft_cross_entropy":  # A class that is ruled out may have a logit of -inf.
            logs = tf.where(tf.equal(targets, 0.0), 0.0, tf.nn.log_softmax(outputs))
            return -tf.reduce_sum(targets * logs, -1)
        if name == "one_hot_accuracy":
            return tf.equal(tf.argmax(outputs, -1), tf.argmax(targets, -1))
        return _ELEMENTWISE[name](outputs, targets)

    def weighted_mean(self, values: Tensor, weights: Tensor | None, mask: Tensor | None) -> Mean:
        values = _float(values)
        if weights is not None:
            values *= _spread(_float(weights), values)
        if mask is None:
            return self.mean(values)
        mask = _spread(_float(mask), values) > 0
        return Mean(self._total(tf.where(mask, values, 0.0)), _count(mask))

    def class_indices(self, logits: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        indices = _reshaped(tf.cast(targets, tf.int32), logits[..., 0])
        if mask is None:
            return indices
        return tf.where(_spread(_float(mask), indices) > 0, indices, _IGNORED)

    def value(self, metric: Mean | Average) -> Tensor:
        value, count = _float(metric[0]), tf.stop_gradient(_float(metric[1]))
        mean = value if isinstance(metric, Average) else value / tf.where(count > 0, count, 1.0)
        return tf.where(count > 0, mean, 0.0)

    def forward_with_activations(
        self, model: Model, inputs: Sequence[Tensor], training: bool
    ) -> tuple[Batch, list[Probabilities | None] | None]:
        if tf.executing_eagerly():  # There is no graph to look at.
            return super().forward_with_activations(model, inputs, training)
        outputs = self.forward(model, inputs, training)
        return outputs, [find_probabilities(leaf) for leaf in tree.leaves(outputs)]

    def to_logits(self, activation: str, probabilities: Tensor, logits: Tensor | None) -> Tensor:
        if logits is not None:
            return _reshaped(logits, probabilities)
        if activation == "softmax":
            return tf.math.log(tf.maximum(_float(probabilities), _EPSILON))
        clipped = tf.clip_by_value(_float(probabilities), _EPSILON, 1 - _EPSILON)
        return tf.math.log(clipped) - tf.math.log(1 - clipped)

    def _total(self, values: Tensor) -> Tensor:
        with self._keeping_dtypes():  # A sum over many tokens would overflow in float16.
            return tf.reduce_sum(values)


def _class_losses(logits: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.where(counted, targets, 0), logits)
    return tf.where(counted, losses, 0.0)


def _reshaped(tensor: Tensor, like: Tensor) -> Tensor:
    reshaped = tf.reshape(tensor, tf.shape(like))
    reshaped.set_shape(like.shape)
    return reshaped


def _spread(leading: Tensor, values: Tensor) -> Tensor:
    """A mask or weights for the first axes of `values`, repeated along the others."""
    rank = values.shape.rank
    shape = tf.concat([tf.shape(leading), tf.ones([rank], tf.int32)], 0)[:rank]
    spread = tf.broadcast_to(tf.reshape(leading, shape), tf.shape(values))
    spread.set_shape(values.shape)
    return spread


def _by_row(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if targets.dtype.is_floating:
        raise DataError(f"Class targets must be integers, not {targets.dtype.name}. Convert them.")
    logits, targets = _float(logits), tf.cast(targets, tf.int32)
    if (logits.shape.rank, targets.shape.rank) != (2, 1):
        logits, targets = tf.reshape(logits, [-1, tf.shape(logits)[-1]]), tf.reshape(targets, [-1])
    return logits, targets, tf.not_equal(targets, _IGNORED)


def _float(value: Tensor) -> Tensor:
    return tf.cast(value, tf.float32)


def _count(flags: Tensor) -> Tensor:
    return tf.reduce_sum(tf.cast(flags, tf.int32))
