"""Gives torch.optim's kernels the gradients that they would refuse or misread, in their terms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import xaccel
from xaccel.plugin import Settings
from xaccel_torch import shards


@dataclass
class GradientGuard:
    """A hook that runs before each step. Whatever it does, the result is the plain dense one."""

    name: str
    fused_dtypes: frozenset[torch.dtype]
    may_unfuse: bool
    _state: Any = None
    _layouts: dict[int, tuple[Any, ...]] = field(default_factory=dict)

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer.state is not self._state:  # A state was loaded, in whatever layout.
            self._state, self._layouts = optimizer.state, {}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is not None and gradient.is_sparse:
                    gradient = self._take_sparse(group, parameter, gradient)
                if gradient is not None and group.get("fused"):
                    # A fused kernel walks the memory of the weight, gradient and state in step.
                    stride = parameter.stride()
                    if self._layouts.get(id(parameter)) != (stride, parameter.dtype):
                        self._follow_layout(group, parameter, optimizer.state.get(parameter, {}))
                    if gradient.stride() != stride:
                        parameter.grad = torch.empty_like(parameter).copy_(gradient)
            if self.name == "sgd" and group["fused"] and group["momentum"]:
                _start_late_momentum(optimizer, group)

    def _follow_layout(self, group: Settings, parameter: Tensor, state: Any) -> None:
        """A model may be converted after its optimizer is made."""
        obstacle = obstacle_to_fusing(parameter, self.fused_dtypes)
        if obstacle and not self.may_unfuse:
            raise xaccel.ConfigError(f'implementation="fused" can no longer serve: {obstacle}.')
        if obstacle:
            self._unfuse(group)
        for key, slot in state.items():
            if key != "step" and isinstance(slot, Tensor):
                alike = (slot.stride(), slot.dtype) == (parameter.stride(), parameter.dtype)
                state[key] = slot if alike else torch.empty_like(parameter).copy_(slot)
        self._layouts[id(parameter)] = (parameter.stride(), parameter.dtype)

    def _unfuse(self, group: Settings) -> None:
        for parameter in group["params"] if group["fused"] else ():
            state = self._state.get(parameter, {})
            if "step" in state:  # The plain step reads it, so it must leave the device.
                state["step"] = state["step"].cpu()
        group["fused"] = group["foreach"] = False

    def _take_sparse(self, group: Settings, parameter: Tensor, gradient: Tensor) -> Any:
        # Only where a row without a gradient stays still is the sparse update the dense one.
        still = not (group["weight_decay"] or group.get("momentum") or group["maximize"])
        if self.name in ("sgd", "adagrad") and still and (self.may_unfuse or not group["fused"]):
            self._unfuse(group)
        else:
            parameter.grad = torch.zeros_like(parameter).add_(gradient)
        return parameter.grad


def obstacle_to_fusing(parameter: Tensor, dtypes: frozenset[torch.dtype]) -> str | None:
    """Why a fused kernel cannot take this parameter, if it cannot."""
    if torch.nn.parameter.is_lazy(parameter):
        return "a lazy module's parameters have no layout yet"
    if parameter.dtype not in dtypes:
        return f"the fused kernel is not known to be right for {parameter.dtype}"
    axes = [] if parameter.is_sparse else sorted(range(parameter.ndim), key=parameter.stride)
    if parameter.is_sparse or not parameter.detach().permute(axes[::-1]).is_contiguous():
        return "a parameter does not lie in one block of memory"
    return None


def _start_late_momentum(optimizer: Optimizer, group: Settings) -> None:
    """Fused SGD needs all of a group's momentum buffers to exist, or none."""
    stepping = [p for p in group["params"] if p.grad is not None]
    late = [p for p in stepping if optimizer.state[p].get("momentum_buffer") is None]
    for parameter in late if len(late) < len(stepping) else ():
        # A first step sets the buffer to the whole gradient. From this value, so does a later one.
        gradient = -parameter.grad if group["maximize"] else parameter.grad
        gradient = gradient + group["weight_decay"] * parameter.detach()
        share = group["dampening"] / group["momentum"]
        optimizer.state[parameter]["momentum_buffer"] = gradient * share


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each gradient there is as a dense tensor that can be changed in place: this rank's rows."""
    found = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()  # A norm must see repeated rows as one.
            found.append(parameter.grad.values())
        elif gradient is not None:
            found.append(shards.local(gradient))
    return found
