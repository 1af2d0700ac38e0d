"""The conformance suite's models on TensorFlow, as Keras layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from xaccel.plugin import Array, Batch, Model, Optimizer, Tensor
from xaccel.testing import Kit
from xaccel_tf.backend import TensorFlowBackend


# Keras names a layer after its class, and TensorFlow refuses a name with a leading underscore.
class Weighted(tf.keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, weight: Array, compute: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.kernel = self.add_weight(name="kernel", shape=np.shape(weight), initializer="zeros")
        self.kernel.assign(np.asarray(weight, np.float32))
        self._compute = compute

    def call(self, inputs: Tensor) -> Tensor:
        return self._compute(inputs, self.kernel)


class Chain(tf.keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, parts: list[Model]) -> None:
        super().__init__()
        self.parts = parts
        self.built = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        for part in self.parts:
            inputs = part(inputs, training=training)
        return inputs


class TfKit(Kit):
    backend: TensorFlowBackend

    def linear(self, weight: Array) -> Model:
        return Weighted(weight, tf.matmul)

    def embedding(self, table: Array) -> Model:
        return Weighted(table, lambda ids, rows: tf.gather(rows, ids))

    def dropout(self, rate: float) -> Model:
        return tf.keras.layers.Dropout(rate)

    def batch_norm(self, features: int) -> Model:
        layer = tf.keras.layers.BatchNormalization()
        layer.build(tf.TensorShape([None, features]))
        return layer

    def chain(self, first: Model, *layers: Any) -> Model:
        return Chain([first, *layers])

    def parts(self, chain: Model) -> list[Model]:
        return list(chain.parts)

    def freeze(self, model: Model) -> None:
        model.trainable = False

    def call(self, model: Model, inputs: Tensor, training: bool) -> Tensor:
        return model(inputs, training=training)

    def sum(self, tensor: Tensor, axis: int | None = None) -> Tensor:
        return tf.reduce_sum(
            tf.cast(tensor, "float32" if tensor.dtype.is_floating else "int64"), axis
        )

    def rows(self, tensor: Tensor) -> Tensor:
        return tf.shape(tensor)[0]

    def values(self, model: Model) -> list[Array]:
        return [self.backend.to_numpy(variable) for variable in model.trainable_variables]

    def own_step(
        self,
        scaler: Any,
        optimizers: Optimizer,
        loss: Callable[[], Tensor],
        clip_norm: float | None = None,
    ) -> bool:
        listed = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
        groups = [group for each in listed for group in self.backend.optimizers.parameters(each)]

        def gradients() -> Any:
            with self.backend.autocast():
                with tf.GradientTape() as tape:
                    scaled = scaler.scale(loss())
                return tape.gradient(scaled, [variable for group in groups for variable in group])

        # Tracing for a single step is slow, and only a lower precision needs a graph.
        run = gradients if self.backend.precision == "fp32" else tf.function(gradients)
        return bool(scaler.step(optimizers, run(), clip_norm=clip_norm))

    def own_sgd(self, model: Model, lr: float) -> Optimizer:
        return tf.keras.optimizers.SGD(lr)

    def own_loader(self, arrays: tuple[Any, ...], batch_size: int) -> Iterable[Batch]:
        dataset: Iterable[Any] = tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)
        return dataset

    def is_on_device(self, value: Tensor) -> bool:
        return isinstance(value, tf.Tensor)
