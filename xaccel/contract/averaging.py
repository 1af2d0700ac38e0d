"""The tensor work of a moving average of a model's weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from xaccel.contract.types import Tensor, Variable


class Averaging(ABC):
    """For backends: what `callbacks.EMA` does to one model's weights. None of it reads back."""

    @abstractmethod
    def trainable(self, weights: list[Variable]) -> list[Variable]:
        """Those of `weights` that are not frozen now. It is asked at each update."""

    @abstractmethod
    def start(self, weight: Variable) -> Variable:
        """A new average: a copy of the weight, in float32 if the weight is narrower."""

    @abstractmethod
    def blender(
        self, averages: list[Variable], weights: list[Variable], rate: float, *, infinite: bool
    ) -> Callable[[], object]:
        """The function that does `average += rate * (weight - average)` for each pair.

        With `infinite`, the weights hold masks, and an infinity must stay as it is.
        """

    @abstractmethod
    def copy(self, weight: Variable) -> Tensor:
        """The weight's present value, on its device."""

    @abstractmethod
    def assign(self, targets: list[Variable], sources: list[Tensor]) -> None:
        """Copy each source into its target, rounded to the target's dtype."""
