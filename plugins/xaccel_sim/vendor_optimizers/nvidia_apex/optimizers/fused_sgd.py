"""`FusedSGD`. This file is also how NVIDIA's apex is recognised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from .multi_tensor import memory_of


class FusedSGD(torch.optim.Optimizer):
    """It passes silently over weights that are neither float16 nor float32."""

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})
        self.wd_after_momentum = wd_after_momentum

    def zero_grad(self) -> None:  # type: ignore[override]
        """Unlike torch's, it takes no argument."""
        super().zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each dtype's parameters together."""
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for dtype in (torch.float16, torch.float32):
                launch = [p for p in group["params"] if p.dtype == dtype and p.grad is not None]
                # The last parameter decides for all whether this is the first step.
                first = bool(launch) and "momentum_buffer" not in self.state[launch[-1]]
                for parameter in launch:
                    self._update(parameter, group, first)
        return loss

    def _update(self, parameter: Tensor, group: dict[str, Any], first: bool) -> None:
        buffer = self.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
        weights, direction, velocity = memory_of(parameter, parameter.grad, buffer)
        decay, momentum = group["weight_decay"] * weights, group["momentum"]
        if not self.wd_after_momentum:
            direction = direction + decay
        if momentum:
            later = momentum * velocity + (1 - group["dampening"]) * direction
            velocity.copy_(direction if first else later)
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        weights.sub_(direction + decay if self.wd_after_momentum else direction, alpha=group["lr"])
