"""torch.optim's five formulas as pure functions of tensors, for an update that is one graph.

A group's numbers come in as a tensor, so that no schedule changes the graph.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xaccel.plugin import Settings

Slots = dict[str, Tensor]


class Numbers(NamedTuple):
    """Worked out on the host, in float64: in float32, 1 - 0.999 keeps only four digits.

    Attributes:
        first: the momentum, or Adam's first beta. `first_share` is the gradient's part.
        second: the decay of the mean square.
    """

    lr: Any
    weight_decay: Any
    eps: Any
    lr_decay: Any
    first: Any
    first_share: Any
    first_log: Any
    second: Any
    second_share: Any
    second_log: Any


class Formula(NamedTuple):
    """All that decides which operations a group's step is made of."""

    name: str
    decays: bool
    decoupled: bool
    maximize: bool
    momentum: bool
    dampened: bool
    nesterov: bool
    amsgrad: bool
    centered: bool

    @classmethod
    def of(cls, name: str, group: Settings) -> Formula:
        decoupled = name == "adamw" or group.get("decoupled_weight_decay")
        keys = ("maximize", "momentum", "dampening", "nesterov", "amsgrad", "centered")
        return cls(name, *map(bool, [group["weight_decay"], decoupled, *map(group.get, keys)]))

    def factors(self, numbers: Numbers, steps: Tensor) -> Tensor:
        """For each parameter's step count: its rate, and what scales its root mean square.

        They are stacked, or the compiler would work them out again for every element.
        """
        if self.name in ("adam", "adamw"):
            rates = numbers.lr / -torch.expm1(steps * numbers.first_log)
            return torch.stack([rates, (-torch.expm1(steps * numbers.second_log)).rsqrt()])
        rates = numbers.lr / (1 + (steps - 1) * numbers.lr_decay)
        return torch.stack([rates, torch.ones_like(rates)])

    def step(
        self, n: Numbers, weight: Tensor, gradient: Tensor, slots: Slots, factors: Any, fresh: bool
    ) -> tuple[Tensor, Slots]:
        """The new weight and slots. A `fresh` momentum starts from the whole gradient."""
        rate, unbias = factors
        new: Slots = {}
        gradient = -gradient if self.maximize else gradient
        if self.decays and self.decoupled:
            weight = weight * (1 - n.lr * n.weight_decay)
        elif self.decays:
            gradient = gradient + n.weight_decay * weight

        def mean_square(key: str) -> Tensor:
            new[key] = n.second * slots[key] + n.second_share * gradient * gradient
            return new[key]

        def moved_towards_gradient(key: str, share: Tensor) -> Tensor:
            new[key] = slots[key] + share * (gradient - slots[key])
            return new[key]

        direction = gradient
        if self.name in ("adam", "adamw"):
            square = mean_square("exp_avg_sq")
            if self.amsgrad:
                square = new["max_exp_avg_sq"] = torch.maximum(slots["max_exp_avg_sq"], square)
            mean = moved_towards_gradient("exp_avg", n.first_share)
            direction = mean / square.sqrt().mul_(unbias).add_(n.eps)
        elif self.name == "adagrad":
            new["sum"] = slots["sum"].addcmul(gradient, gradient)
            direction = gradient / new["sum"].sqrt().add_(n.eps)
        elif self.name == "rmsprop":
            square = mean_square("square_avg")
            if self.centered:
                square = square - moved_towards_gradient("grad_avg", n.second_share).square()
            direction = gradient / square.sqrt().add_(n.eps)
        if self.momentum:
            added = n.first_share * direction if self.dampened and not fresh else direction
            velocity = new["momentum_buffer"] = n.first * slots["momentum_buffer"] + added
            direction = direction + n.first * velocity if self.nesterov else velocity
        if isinstance(rate, Tensor):
            return weight - rate * direction, new
        return weight.sub(direction, alpha=rate), new


def numbers_of(group: Settings) -> Numbers:
    first, second = group.get("betas") or (group.get("momentum", 0), group.get("alpha", 0))
    share = 1 - (first if "betas" in group else group.get("dampening", 0))
    plain = [group.get(key, 0) for key in ("lr", "weight_decay", "eps", "lr_decay")]
    logs = [math.log(each) if each else -math.inf for each in (first, second)]
    return Numbers(*map(float, [*plain, first, share, logs[0], second, 1 - second, logs[1]]))
