"""The variables of a Keras model or a `tf.Module`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from xaccel.plugin import RandomSource, Weights, is_keras, keras_generators, keras_weights


def as_variable(value: object) -> Any:
    """The `tf.Variable` that `value` is, or that a Keras 3 variable wraps; otherwise None."""
    if not isinstance(value, tf.Variable) and hasattr(value, "trainable"):
        value = getattr(value, "_value", None)
    return value if isinstance(value, tf.Variable) else None


def is_model(model: Any) -> bool:
    """Whether `model` is a `tf.Module`, or a Keras layer that runs on TensorFlow."""
    return isinstance(model, tf.Module) or (
        is_keras(model) and isinstance(model, tf.__internal__.tracking.Trackable)
    )


class ModelWeights(Weights):
    """A Keras model's variables by their place in it, and a `tf.Module`'s by attribute."""

    def __init__(self, model: Any) -> None:
        self._model = model
        found = keras_weights(model) if is_keras(model) else _by_attribute(model)
        self._variables = {key: as_variable(variable) for key, variable in found.items()}

    def tensors(self) -> dict[str, Any]:
        return dict(self._variables)

    def layout(self) -> dict[str, tuple[tuple[int, ...], str] | None]:
        return {key: (tuple(v.shape), v.dtype.name) for key, v in self._variables.items()}

    def parameter_keys(self) -> dict[int, str]:
        return {id(variable): key for key, variable in self._variables.items()}

    def load(self, tensors: Mapping[str, Any]) -> None:
        for key, variable in self._variables.items():
            variable.assign(tf.cast(tensors[key], variable.dtype))

    def generators(self) -> dict[str, RandomSource]:
        return keras_generators(self._model) if is_keras(self._model) else {}


def _by_attribute(module: Any) -> dict[str, Any]:
    found: dict[int, tuple[str, Any]] = {}
    leaves = module._flatten(
        predicate=lambda leaf: as_variable(leaf) is not None or is_keras(leaf), with_path=True
    )
    for path, leaf in leaves:
        key = ".".join(map(str, path))
        inside = keras_weights(leaf) if is_keras(leaf) and leaf.weights else {}
        for suffix, variable in inside.items() if is_keras(leaf) else [("", leaf)]:
            found.setdefault(id(as_variable(variable)), (f"{key}.{suffix}".rstrip("."), variable))
    return dict(found.values())


def trainable(model: Any) -> list[Any]:
    """The variables that `model` trains now."""
    if is_keras(model):
        return [as_variable(variable) for variable in model.trainable_variables]
    return [as_variable(v) for v in _by_attribute(model).values() if v.trainable]


def constraints(model: Any) -> list[tuple[Any, Any]]:
    """Each trained variable that has a constraint, with that function."""
    return [(as_variable(v), v.constraint) for v in model.trainable_variables if v.constraint]
