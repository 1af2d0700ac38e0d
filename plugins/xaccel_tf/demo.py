"""The model that `xaccel demo` trains on TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def build_model() -> Any:
    """A small convolutional network, from 64 pixels to 10 logits."""
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            layers.Input((64,)),
            layers.Reshape((8, 8, 1)),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10),
        ]
    )
