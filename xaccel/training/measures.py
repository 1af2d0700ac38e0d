"""A loss or a metric of one output. The rules for shapes, weights and masks are here, once."""

from __future__ import annotations

from typing import Any, NamedTuple

from xaccel.contract import running_step
from xaccel.contract.arithmetic import IGNORED, Arithmetic, Probabilities
from xaccel.contract.metrics import (
    Average,
    MetricValue,
    Observation,
    Weigher,
    is_scalar,
    read_metric,
)
from xaccel.contract.scalars import Scalars
from xaccel.contract.types import Measure, Tensor, Tree
from xaccel.errors import ConfigError, DataError
from xaccel.keras.layout import output_mask

_Shape = tuple[Any, ...]  # None is a length that is not yet known.
# torch's loss functions, by the named loss that takes the same targets.
_LOSS_FUNCTIONS = {
    "cross_entropy": "cross_entropy",
    "binary_cross_entropy": "binary_cross_entropy",
    "binary_cross_entropy_with_logits": "binary_cross_entropy",
    "multilabel_soft_margin_loss": "binary_cross_entropy",
}


class Output(NamedTuple):
    """What a model gave, with all that decides its loss. Metrics take no weights, as in Keras.

    Attributes:
        loss: the runner's, or the name of the one that a loss function was seen to compute.
        ignored: the class index that the loss leaves out.
    """

    values: Tree
    targets: Tree
    weights: Tensor | None
    probabilities: Probabilities | None
    loss: Any
    ignored: int = IGNORED


class Measures:
    """Computes the named losses and metrics, and weighs what a user's functions return."""

    def __init__(self, arithmetic: Arithmetic, keras: bool) -> None:
        self._arithmetic = arithmetic
        self._keras = keras

    def loss(self, output: Output, rows: Tensor) -> tuple[MetricValue, Output]:
        """The loss, and the output with what a loss function has shown of it, for the metrics."""
        if isinstance(output.loss, str):
            return self._named(output.loss, output, output.weights), output
        value, scalars = self._arithmetic.follow(output.loss, output.values, output.targets)
        if output.weights is not None and not tuple(getattr(value, "shape", ())):
            raise ConfigError(
                "The batch has sample weights, but the loss function has already reduced its "
                "values, so they cannot be weighted. Return a value for each sample."
            )
        loss = self._of_function("loss", value, output, output.weights, scalars, rows)
        function, given, ignored = scalars.first_loss or ("", None, None)
        probabilities = output.probabilities
        if function == "binary_cross_entropy" and given is output.values:
            probabilities = probabilities or Probabilities(None)
        return loss, Output(  # torch 2.6 cannot compile `_replace`.
            output.values,
            output.targets,
            output.weights,
            probabilities,
            _LOSS_FUNCTIONS.get(function, output.loss),
            output.ignored if ignored is None else ignored,
        )

    def metric(self, name: str, how: str | Measure, output: Output, rows: Tensor) -> MetricValue:
        if isinstance(how, str):
            return self._named(how, output, None)
        value = how(output.values, output.targets)
        if is_scalar(value):
            raise ConfigError(
                f"The metric {name!r} returned a scalar, and batches' values need not average. "
                "Return a value for each sample, xaccel.Mean(total, count) or xaccel.Sum(array)."
            )
        return self._of_function(name, value, output, None, Scalars(), rows)

    def _of_function(
        self, name: str, value: Any, output: Output, weights: Tensor, scalars: Scalars, rows: Tensor
    ) -> MetricValue:
        shape, mask = tuple(getattr(value, "shape", ())), self._mask(output.values)
        # A Mean or a Sum says for itself what it counts, as does a mean over a mask of its own.
        if mask is not None and not isinstance(value, tuple) and not _leads(mask, shape):
            terms = () if shape else scalars.form(value).terms
            if not (terms and all(term.from_data for term in terms)):
                raise ConfigError(
                    f"The outputs have a Keras mask, but the function for {name!r} does not return "
                    "a value for each position, so the padding would count. Return such values, "
                    "or xaccel.Mean(total, count) over the positions that count."
                )
        if shape:
            return self._mean(value, weights, mask)
        return read_metric(name, value, self.weigher(scalars, rows))

    def weigher(self, scalars: Scalars, rows: Tensor) -> Weigher:
        """For the scalars that one call of a user's function returned."""

        def weigh(name: str, returned: Tensor, value: Tensor) -> MetricValue:
            if running_step.running.gathered_with_gradient:  # Each rank may have the same one.
                return Average(value, rows)
            form = scalars.form(returned)
            if form.penalty is not None:
                value = value + (self._arithmetic.once(form.penalty) - form.penalty)
            return scalars.weigh(form, value, rows, is_loss=name == "loss")

        return weigh

    def observe(self, output: Output, *, with_targets: bool) -> Observation:
        mask = self._mask(output.values)
        if with_targets:
            return Observation(output.values, output.targets, mask)
        return Observation((output.values,), None, mask)

    def scores(self, output: Output) -> Observation:
        """What `"auc"` ranks: logits where they are known, since probabilities round to ties."""
        values, targets = _tensors("auc", output)
        shape, given, mask = tuple(values.shape), tuple(targets.shape), self._mask(values)
        found = output.probabilities or Probabilities(None)
        if len(shape) > 1 and shape[-1] != 1:
            exclusive = output.loss == "cross_entropy" or found.activation == "softmax"
            if exclusive and _same(shape, given):
                return Observation(self._logits("softmax", output), targets[..., 1], mask)
            if _fits(shape[:-1], given):
                if output.ignored != IGNORED:
                    targets = self._arithmetic.class_indices(values, targets, mask)
                    mask = targets != output.ignored
                return Observation(self._logits("softmax", output), targets, mask)
        if found.activation == "sigmoid" and found.logits is not None:
            values = self._logits("sigmoid", output)
        return Observation(values, targets, mask)

    def _named(self, name: str, output: Output, weights: Tensor | None) -> MetricValue:
        (values, targets), arithmetic = _tensors(name, output), self._arithmetic
        shape, given, mask = tuple(values.shape), tuple(targets.shape), self._mask(values)
        if name in ("cross_entropy", "accuracy") and len(shape) > 1 and shape[-1] != 1:
            if name == "cross_entropy":
                values = self._logits("softmax", output)
            if _fits(shape[:-1], given):
                if output.ignored != IGNORED:
                    indices = arithmetic.class_indices(values, targets, mask)
                    targets, mask = indices, indices != output.ignored
                return self._of_classes(name, values, targets, weights, mask)
            if _same(shape, given) and (name == "cross_entropy" or self._is_one_hot(output)):
                kind = "one_hot_accuracy" if name == "accuracy" else "soft_cross_entropy"
                return self._mean(arithmetic.unreduced(kind, values, targets), weights, mask)
        if name == "cross_entropy":
            raise DataError(
                f"cross_entropy got logits of shape {shape} and targets of shape {given}. It needs "
                "two or more classes on the logits' last axis, and for each of the other positions "
                "a class index, or a probability for each class."
            )
        if not (_fits(shape, given) or _fits(given, shape)):
            raise DataError(
                f"{name} got outputs of shape {shape} and targets of shape {given}, and never "
                "broadcasts. Make the shapes equal."
            )
        if name in ("binary_cross_entropy", "accuracy"):
            values = self._logits("sigmoid", output)
        if weights is None and mask is None:
            return arithmetic.elementwise(name, values, targets)
        return self._mean(arithmetic.unreduced(name, values, targets), weights, mask)

    def _of_classes(
        self, name: str, logits: Tensor, targets: Tensor, weights: Tensor, mask: Tensor
    ) -> MetricValue:
        arithmetic = self._arithmetic
        in_floats = self._keras and "float" in str(targets.dtype)  # Keras takes those too.
        if in_floats or mask is not None or weights is not None:
            targets = arithmetic.class_indices(logits, targets, mask)
        if name == "accuracy":
            return arithmetic.accuracy(logits, targets)
        if weights is None:
            return arithmetic.cross_entropy(logits, targets)
        return self._mean(arithmetic.unreduced(name, logits, targets), weights, targets != IGNORED)

    def _mean(self, values: Tensor, weights: Tensor | None, mask: Tensor | None) -> MetricValue:
        if weights is None and mask is None:
            return self._arithmetic.mean(values)
        if weights is not None and not _leads(weights, tuple(values.shape)):
            shown = tuple(weights.shape) if hasattr(weights, "shape") else type(weights).__name__
            raise DataError(
                "The batch is (inputs, targets, sample weights), as the Keras model's inputs are "
                f"all in its first part. The weights, {shown}, do not fit losses of shape "
                f"{tuple(values.shape)}. Give one weight for each sample, or for each time step."
            )
        return self._arithmetic.weighted_mean(values, weights, mask)

    def _mask(self, values: Tree) -> Tensor | None:
        mask = output_mask(values) if self._keras else None
        if mask is None:
            return None
        shape = tuple(values.shape)
        if _leads(mask, shape):
            return mask
        raise DataError(
            f"The Keras mask of the outputs does not fit their shape, {shape}. Give the layer that "
            "changes the shape a compute_mask method."
        )

    def _logits(self, activation: str, output: Output) -> Tensor:
        """The outputs as what goes into `activation`."""
        found = output.probabilities
        if found is None or (found.may_exceed_one and activation == "softmax"):
            return output.values
        logits = found.logits if found.activation == activation else None
        if logits is not None and activation == "softmax":
            logits = logits if logits.shape[-1] == output.values.shape[-1] else None
        return self._arithmetic.to_logits(activation, output.values, logits)

    def _is_one_hot(self, output: Output) -> bool:
        """Whether targets of the outputs' shape mark one class each, rather than several labels."""
        if output.loss in ("cross_entropy", "binary_cross_entropy"):
            return bool(output.loss == "cross_entropy")
        activation = output.probabilities and output.probabilities.activation
        table = len(output.values.shape) == 2
        if activation == "softmax" or (self._keras and table):  # The latter is Keras's rule.
            return True
        if activation == "sigmoid" or not (table or self._keras):
            return False
        raise DataError(
            f"accuracy got targets of the outputs' shape, {tuple(output.values.shape)}, and "
            "cannot tell one-hot classes from several labels. Give class indices, a named "
            "cross entropy as the loss, or a metric function."
        )


def _tensors(name: str, output: Output) -> tuple[Tensor, Tensor]:
    values, targets = output.values, output.targets
    if not (hasattr(values, "shape") and hasattr(targets, "shape")):
        raise DataError(
            f"{name} needs one tensor of outputs and one of targets, not a "
            f"{type(values).__name__} and a {type(targets).__name__}. Give the runner a dict "
            "of losses or metrics by output, or a function or a step that picks them out."
        )
    return values, targets


def _same(shape: _Shape, other: _Shape) -> bool:
    if shape == other:
        return True
    pairs = zip(shape, other)
    return len(shape) == len(other) and all(a is None or b is None or a == b for a, b in pairs)


def _fits(shape: _Shape, given: _Shape) -> bool:
    """Whether `given` is `shape`, or that and an axis of 1."""
    return _same(shape, given) or (given[-1:] == (1,) and _same(shape, given[:-1]))


def _leads(tensor: Tensor, shape: _Shape) -> bool:
    """Whether a mask or weights have the first axes of `shape`, and then only axes of 1."""
    if not hasattr(tensor, "shape"):
        return False
    given = tuple(tensor.shape)
    while len(given) > 1 and given[-1] == 1:
        given = given[:-1]
    return _same(shape[: len(given)], given)
