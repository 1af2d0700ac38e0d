"""The arithmetic that `torch_npu.optim` and Ascend's apex share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from xaccel_sim.vendor_optimizers.flat import Block, FlatOptimizer


class SGD(FlatOptimizer):
    counts_steps = False

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})

    def _start(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        first = _decayed(parameter.grad, parameter, group)
        return {"momentum_buffer": first} if group["momentum"] else {}

    def _flatten_state(self, block: Block, group: dict[str, Any]) -> None:
        # One flag for the whole optimizer, decided by whichever parameter comes last.
        self._is_first = not self.state[block.parameters[-1]]
        super()._flatten_state(block, group)

    def _step_blocks(self) -> None:
        self._is_first = False
        super()._step_blocks()

    def _update(self, block: Block, group: dict[str, Any]) -> None:
        direction, momentum = _decayed(block.gradients, block.weights, group), group["momentum"]
        if momentum:
            velocity: Any = block.state.get("momentum_buffer")
            if not self._is_first:
                velocity.mul_(momentum).add_(direction, alpha=1 - group["dampening"])
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        block.weights.sub_(direction, alpha=group["lr"])


class Adam(FlatOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid beta parameter: {betas}")
        settings = {"betas": betas, "eps": eps, "amsgrad": amsgrad}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})

    def _start(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return _zeros(parameter, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=group["amsgrad"])

    def _decay(self, block: Block, group: dict[str, Any]) -> Tensor:
        return _decayed(block.gradients, block.weights, group)

    def _update(self, block: Block, group: dict[str, Any]) -> None:
        gradients, state, (first, second) = self._decay(block, group), block.state, group["betas"]
        state["step"] += 1
        count = float(state["step"])
        mean = state["exp_avg"].lerp_(gradients, 1 - first)
        square = state["exp_avg_sq"].lerp_(gradients.square(), 1 - second)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        spread = (square / (1 - second**count)).sqrt() + group["eps"]
        block.weights.sub_(mean / spread, alpha=group["lr"] / (1 - first**count))


class AdamW(Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def _decay(self, block: Block, group: dict[str, Any]) -> Tensor:
        block.weights.mul_(1 - group["lr"] * group["weight_decay"])
        return block.gradients


class RMSprop(FlatOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        settings = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})

    def _start(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        return _zeros(
            parameter,
            square_avg=True,
            momentum_buffer=group["momentum"],
            grad_avg=group["centered"],
        )

    def _update(self, block: Block, group: dict[str, Any]) -> None:
        gradients, state = _decayed(block.gradients, block.weights, group), block.state
        square = state["square_avg"].lerp_(gradients.square(), 1 - group["alpha"])
        if group["centered"]:
            square = square - state["grad_avg"].lerp_(gradients, 1 - group["alpha"]).square()
        direction = gradients / (square.sqrt() + group["eps"])
        if group["momentum"]:
            direction = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        block.weights.sub_(direction, alpha=group["lr"])


def _decayed(gradients: Any, weights: Tensor, group: dict[str, Any]) -> Tensor:
    decay = group["weight_decay"]
    result: Tensor = gradients.add(weights, alpha=decay) if decay else gradients
    return result


def _zeros(parameter: Tensor, **wanted: object) -> dict[str, Any]:
    return {"step": 0, **{name: torch.zeros_like(parameter) for name in wanted if wanted[name]}}
