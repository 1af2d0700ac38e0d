"""The classes of `torch_npu.optim`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xaccel_sim.vendor_optimizers import formulas
from xaccel_sim.vendor_optimizers.flat import FlatOptimizer


class NpuFusedOptimizerBase(FlatOptimizer):
    """Flattens at the first call that sees gradients, and never checks the layout again."""

    is_fused_optimizer = True

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step on the flat buffers. Unlike torch's, the closure runs without gradients."""
        loss = None if closure is None else closure()
        self._step_blocks()
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Zero the flat gradients."""
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        self._flatten_once()
        for gradients in self.get_combined_grads():
            gradients.zero_()

    def get_combined_params(self) -> list[Tensor]:
        """The buffers that hold the weights."""
        return [block.weights for block in self._every_block()]

    def get_combined_grads(self) -> list[Tensor]:
        """The buffers that hold the gradients."""
        return [block.gradients for block in self._every_block()]

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the flat gradients, and return their norm. It waits for the device."""
        self._flatten_once()
        buffers = self.get_combined_grads()
        norm = torch.nn.utils.get_total_norm(buffers, float(norm_type))
        for gradients in buffers if norm + 1e-6 > max_norm else ():
            gradients.mul_(max_norm / (norm + 1e-6))
        return norm


class NpuFusedSGD(formulas.SGD, NpuFusedOptimizerBase):
    """SGD on flat buffers."""


class NpuFusedAdam(formulas.Adam, NpuFusedOptimizerBase):
    """Adam on flat buffers."""


class NpuFusedAdamW(formulas.AdamW, NpuFusedOptimizerBase):
    """AdamW on flat buffers."""


class NpuFusedRMSprop(formulas.RMSprop, NpuFusedOptimizerBase):
    """RMSprop on flat buffers."""
