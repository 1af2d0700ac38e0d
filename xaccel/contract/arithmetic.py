"""`Arithmetic`: the tensor work of the named losses and metrics, which a backend supplies."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from xaccel.contract import tree
from xaccel.contract.metrics import Average, Mean, MetricValue
from xaccel.contract.types import Batch, Model, Tensor, Tree
from xaccel.errors import ConfigError


class Probabilities(NamedTuple):
    """For backends: says that a tensor came out of a sigmoid or a softmax.

    Attributes:
        activation: `"sigmoid"` or `"softmax"`, or None if that is not known.
        logits: what went into it, if their order is still that of the tensor's elements.
        altered: whether arithmetic followed, after which they may not be probabilities.
    """

    activation: str | None
    logits: Tensor | None = None
    altered: bool = False

    @staticmethod
    def after(effect: str, inputs: Sequence[Probabilities | None]) -> Probabilities | None:
        """What comes out of an operation, given what its floating-point arrays are.

        `effect` is `"reshape"` if it keeps the values and their order, `"select"` if it moves,
        picks or averages them, and `"arithmetic"` if it adds or multiplies them.
        """
        known = [each for each in inputs if each is not None]
        if effect == "reshape":
            return inputs[0] if inputs else None
        if not known or (effect == "select" and len(known) < len(inputs)):
            return None
        kinds = {each.activation for each in known}
        altered = effect == "arithmetic" or any(each.altered for each in known)
        return Probabilities(kinds.pop() if len(kinds) == 1 else None, None, altered)


class Arithmetic(ABC):
    """For backends: the portable losses and metrics, in float32, on shapes that the core checked.

    Targets of classes have the logits' shape without the last axis. Other targets have the
    outputs' number of elements. Either may have a last axis of 1 more or less. A mask or weights
    have the first axes of what they apply to, and perhaps further axes of 1.

    Only the abstract methods are required. Without another, the feature that needs it is refused.
    """

    @abstractmethod
    def forward(self, model: Model, inputs: Sequence[Tensor], training: bool) -> Tree:
        """The model's outputs."""

    @abstractmethod
    def cross_entropy(self, logits: Tensor, targets: Tensor) -> MetricValue:
        """Over the targets that are not -100."""

    @abstractmethod
    def accuracy(self, logits: Tensor, targets: Tensor) -> Mean:
        """Over the targets that are not -100."""

    @abstractmethod
    def elementwise(self, name: str, outputs: Batch, targets: Tensor) -> Mean:
        """`binary_cross_entropy`, `mse`, `mae`, or `accuracy` of logits above zero."""

    @abstractmethod
    def mean(self, values: Tensor) -> Mean:
        """The sum of all the values, and their number."""

    def unreduced(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        """The values that a mean would be taken of.

        `name` is one of `elementwise`'s; or `cross_entropy`, which is 0 for a target of -100; or
        `soft_cross_entropy` or `one_hot_accuracy`, whose targets have the outputs' shape.
        """
        raise self._lacks("unreduced", "sample weights, masks and targets that are probabilities")

    def weighted_mean(self, values: Tensor, weights: Tensor | None, mask: Tensor | None) -> Mean:
        """The weighted sum of the values where `mask` is true, and their unweighted number."""
        raise self._lacks("weighted_mean", "sample weights and masks")

    def class_indices(self, logits: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        """Integers in the logits' shape without the last axis, and -100 where `mask` is false."""
        raise self._lacks("class_indices", "sample weights, masks and class indices in floats")

    def value(self, metric: Mean | Average) -> Tensor:
        """The mean as a scalar tensor with its gradient, or 0 if the count is."""
        raise self._lacks("value", "a dict of losses")

    def forward_with_activations(
        self, model: Model, inputs: Sequence[Tensor], training: bool
    ) -> tuple[Tree, list[Probabilities | None]]:
        """A Keras model's outputs, and for each of their leaves, whether it holds probabilities.

        By default that is known only where one of Keras's activations came last.
        """
        outputs = self.forward(model, inputs, training)
        marked = (hasattr(leaf, "_keras_logits") for leaf in tree.leaves(outputs))
        return outputs, [Probabilities(None) if each else None for each in marked]

    def to_logits(self, activation: str, probabilities: Tensor, logits: Tensor | None) -> Tensor:
        """`logits` in the shape of `probabilities`, or without them, the activation's inverse.

        As in Keras, the inverse keeps probabilities 1e-7 away from where it is infinite.
        """
        raise self._lacks("to_logits", "a model that ends in a sigmoid or a softmax")

    def regularise(self, model: Model, loss: MetricValue) -> MetricValue:
        """The loss with the penalties that a Keras model's last call collected."""
        penalties = [self.mean(penalty).total for penalty in model.losses]
        if not penalties:
            return loss
        value, count = (x if isinstance(x, numbers.Real) else self.mean(x).total for x in loss)
        if isinstance(loss, Average):
            return Mean((value + sum(penalties)) * count, count)
        return Mean(value + sum(penalties) * count, count)

    def _lacks(self, method: str, feature: str) -> ConfigError:
        return ConfigError(
            f"This backend does not support {feature}: its {type(self).__name__} has no {method} "
            "method. Update its plugin, or give the runner a step that computes the loss."
        )
