"""`FusedAdam`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .multi_tensor import memory_of


class FusedAdam(torch.optim.Optimizer):
    """AdamW by default, with one step count for each group rather than each parameter."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        settings = {"bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **settings})
        self.adam_w_mode = adam_w_mode
        self._first_groups = len(self.param_groups)

    def zero_grad(self) -> None:  # type: ignore[override]
        """Unlike torch's, it takes no argument."""
        super().zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the groups that it was built with. One that was added later is passed over."""
        loss = None if closure is None else closure()
        for group in self.param_groups[: self._first_groups]:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
        return loss

    def _update(self, parameter: Tensor, group: dict[str, Any]) -> None:
        if parameter.grad is not None and parameter.grad.is_sparse:
            raise RuntimeError("FusedAdam does not support sparse gradients")
        if parameter.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise RuntimeError("FusedAdam only support fp16 and fp32.")
        state, (first, second) = self.state[parameter], group["betas"]
        for name in () if state else ("exp_avg", "exp_avg_sq"):
            state[name] = torch.zeros_like(parameter, dtype=torch.float32)
        weights, gradients, mean, square = memory_of(
            parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
        )
        decay = group["weight_decay"] * weights.float()
        gradients = gradients.float() if self.adam_w_mode else gradients + decay
        mean.lerp_(gradients, 1 - first)
        square.lerp_(gradients.square(), 1 - second)
        if group["bias_correction"]:
            mean, square = (
                mean / (1 - first ** group["step"]),
                square / (1 - second ** group["step"]),
            )
        direction = mean / (square.sqrt() + group["eps"])
        weights.sub_(direction + decay if self.adam_w_mode else direction, alpha=group["lr"])
