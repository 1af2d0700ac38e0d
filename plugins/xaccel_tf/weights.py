"""The variables of a Keras model or a `tf.Module`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from xaccel import ConfigError
from xaccel.plugin import RandomSource, Weights, is_keras, keras_generators, keras_weights
from xaccel_tf.randomness import GeneratorRandom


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
        found: dict[int, tuple[str, Any]] = {}
        for path, part in _parts(model):
            # A part of a module may have no weights, but a whole model must have some.
            inside = {"": part} if not is_keras(part) else {}
            if is_keras(part) and (_weights_of(part) or part is model):
                inside = keras_weights(part)
            for key, variable in inside.items():
                tensor = as_variable(variable)
                found.setdefault(id(tensor), (f"{path}.{key}".strip("."), tensor))
        self._variables = dict(found.values())

    def tensors(self) -> dict[str, Any]:
        return dict(self._variables)

    def layout(self) -> dict[str, tuple[tuple[int, ...], str] | None]:
        return {key: (tuple(v.shape), v.dtype.name) for key, v in self._variables.items()}

    def parameter_keys(self) -> dict[int, str]:
        return {id(variable): key for key, variable in self._variables.items()}

    def finite_keys(self) -> list[str]:
        return [key for key, v in self._variables.items() if v.trainable or "moving_" in key]

    def load(self, tensors: Mapping[str, Any]) -> None:
        for key, variable in self._variables.items():
            variable.assign(tensors[key])
        self.derive_constants()

    def derive_constants(self) -> None:
        """Call after assigning weights: Keras's `Normalization` computes with copies of its own."""
        for layer in self._normalizations():
            layer.finalize_state()

    def constants(self) -> list[bytes]:
        """Those copies, which a graph keeps as they were when it was traced."""
        pairs = [(layer.mean, layer.variance) for layer in self._normalizations()]
        return [tensor.numpy().tobytes() for pair in pairs for tensor in pair]

    def generators(self) -> dict[str, RandomSource]:
        sources: dict[str, RandomSource] = {
            f"{path} {key}".strip(): source
            for path, part in _parts(self._model)
            for key, source in (keras_generators(part) if is_keras(part) else {}).items()
        }
        for place, layer in enumerate(self._layers()):
            if isinstance(getattr(layer, "_rng", None), tf.random.Generator):
                sources[f"layer {place}"] = GeneratorRandom(layer._rng)
        return sources

    def _normalizations(self) -> list[Any]:
        return [layer for layer in self._layers() if hasattr(layer, "adapt_mean")]

    def _layers(self) -> list[Any]:
        models = [part for _, part in _parts(self._model) if is_keras(part)]
        return [layer for model in models for layer in model._flatten_layers()]


def unbuilt_error() -> ConfigError:
    """The error for a model that has yet to make some of its weights."""
    return ConfigError(
        "The model makes weights when it is first called, and those would be neither trained nor "
        "saved. Start it with keras.Input(shape), or call it once on a batch, before you give it "
        "to xaccel."
    )


def _weights_of(layer: Any) -> Any:
    try:
        weights = layer.weights
    except ValueError as error:  # Keras 2.6 raises this where Keras 3 gives an empty list.
        raise unbuilt_error() from error
    if any(as_variable(weight) is None for weight in weights):
        raise ConfigError(
            "Keras 2.6 counts an adapted vocabulary among the weights, and xaccel can neither "
            "save nor share it. Build the layer with vocabulary=adapted_layer.get_vocabulary()."
        )
    return weights


def trainable(model: Any) -> list[Any]:
    """The variables that `model` trains now. Keras 3's are in their wrappers."""
    found = {
        id(as_variable(variable)): variable
        for _, part in _parts(model)
        for variable in (part.trainable_variables if is_keras(part) else [part] * part.trainable)
    }
    return list(found.values())


def _parts(model: Any) -> list[tuple[str, Any]]:
    """A Keras model itself, or a module's variables and Keras layers, by their attributes."""
    if is_keras(model):
        return [("", model)]
    found = model._flatten(
        predicate=lambda leaf: as_variable(leaf) is not None or is_keras(leaf), with_path=True
    )
    parts: list[tuple[str, Any]] = []
    for path, part in found:
        key = ".".join(map(str, path))
        # A Keras 2.6 layer is also a module, so the search goes on inside it.
        if not any(is_keras(outer) and key.startswith(f"{name}.") for name, outer in parts):
            parts.append((key, part))
    return parts
