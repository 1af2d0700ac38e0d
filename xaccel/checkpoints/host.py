"""What saving and loading need of a backend."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from xaccel.contract.ops import TensorOps
from xaccel.contract.randomness import Generators
from xaccel.contract.types import Model, Tensor, Variable
from xaccel.contract.weights import Weights
from xaccel.distributed.ranks import Ranks
from xaccel.optim.factory import OptimizerFactory


class StateHost(TensorOps, Protocol):
    """Every `Backend` is one. `xaccel.hooks` describes the methods."""

    name: str
    framework: str
    ranks: Ranks
    optimizers: OptimizerFactory

    def weights(self, model: object) -> Weights | None: ...
    def assign(self, parameter: Variable, value: Tensor) -> None: ...
    def generators(self, models: Iterable[Model]) -> Generators: ...
