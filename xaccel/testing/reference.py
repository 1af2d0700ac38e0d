"""torch.optim's documented formulas in NumPy and float64: what every backend must match."""

from __future__ import annotations

from typing import Any

import numpy as np

from xaccel.contract.types import Tensor


class Reference:
    """One parameter under one optimizer."""

    def __init__(self, name: str, weight: Tensor, **settings: Any) -> None:
        self.weight = np.array(weight, np.float64)
        self._name, self._settings, self._steps = name, settings, 0
        self._velocity = self._mean = self._square = self._peak = np.zeros_like(self.weight)

    def step(self, gradient: Tensor, lr: float) -> None:
        settings = dict(self._settings)
        gradient = np.array(gradient, np.float64) * (-1 if settings.pop("maximize", 0) else 1)
        decay = settings.pop("weight_decay", 0.01 if self._name == "adamw" else 0)
        if self._name == "adamw":
            self.weight = self.weight * (1 - lr * decay)
        else:
            gradient = gradient + decay * self.weight
        self._steps += 1
        direction = getattr(self, "_" + self._name.rstrip("w"))(gradient, **settings)
        self.weight = self.weight - lr * direction

    def _sgd(
        self, g: Tensor, momentum: float = 0, dampening: float = 0, nesterov: int = 0
    ) -> Tensor:
        later = momentum and self._steps > 1
        self._velocity = momentum * self._velocity + (1 - dampening) * g if later else g
        return g + momentum * self._velocity if nesterov else self._velocity

    def _adam(
        self, g: Tensor, betas: Any = (0.9, 0.999), eps: float = 1e-8, amsgrad: int = 0
    ) -> Tensor:
        self._mean = betas[0] * self._mean + (1 - betas[0]) * g
        self._square = betas[1] * self._square + (1 - betas[1]) * g**2
        self._peak = np.maximum(self._peak, self._square)
        square = (self._peak if amsgrad else self._square) / (1 - betas[1] ** self._steps)
        return self._mean / (1 - betas[0] ** self._steps) / (np.sqrt(square) + eps)

    def _adagrad(
        self,
        g: Tensor,
        lr_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> Tensor:
        self._square = self._square + g**2
        root = np.sqrt(initial_accumulator_value + self._square)
        return g / (root + eps) / (1 + (self._steps - 1) * lr_decay)

    def _rmsprop(
        self,
        g: Tensor,
        alpha: float = 0.99,
        eps: float = 1e-8,
        momentum: float = 0,
        centered: int = 0,
    ) -> Tensor:
        self._square = alpha * self._square + (1 - alpha) * g**2
        self._mean = alpha * self._mean + (1 - alpha) * g
        variance = self._square - self._mean**2 if centered else self._square
        self._velocity = momentum * self._velocity + g / (np.sqrt(variance) + eps)
        return self._velocity
