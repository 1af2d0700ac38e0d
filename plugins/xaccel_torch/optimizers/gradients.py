"""Gives torch.optim's kernels the gradients that they would refuse or misread, in their terms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class GradientGuard:
    """A hook that runs before each step. Whatever it does, the result is the plain dense one."""

    name: str
    may_unfuse: bool

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for group in optimizer.param_groups:
            fused = group.get("fused")
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                if gradient.is_sparse:
                    self._take_sparse(group, parameter, gradient)
                elif fused and gradient.stride() != parameter.stride():
                    # A fused kernel walks the memory of both in step.
                    parameter.grad = torch.empty_like(parameter).copy_(gradient)
            if fused and self.name == "sgd" and group["momentum"]:
                _start_late_momentum(optimizer, group)

    def _take_sparse(self, group: dict[str, Any], parameter: Tensor, gradient: Tensor) -> None:
        # Only where a row without a gradient stays still is the sparse update the dense one.
        still = not (group["weight_decay"] or group.get("momentum") or group["maximize"])
        if self.name in ("sgd", "adagrad") and still and (self.may_unfuse or not group["fused"]):
            group["fused"] = group["foreach"] = False
        else:
            parameter.grad = torch.zeros_like(parameter).add_(gradient)


def _start_late_momentum(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Fused SGD needs all of a group's momentum buffers to exist, or none."""
    stepping = [p for p in group["params"] if p.grad is not None]
    late = [p for p in stepping if optimizer.state[p].get("momentum_buffer") is None]
    for parameter in late if len(late) < len(stepping) else ():
        # A first step sets the buffer to the whole gradient. From this value, so does a later one.
        gradient = -parameter.grad if group["maximize"] else parameter.grad
        gradient = gradient + group["weight_decay"] * parameter.detach()
        share = group["dampening"] / group["momentum"]
        optimizer.state[parameter]["momentum_buffer"] = gradient * share
