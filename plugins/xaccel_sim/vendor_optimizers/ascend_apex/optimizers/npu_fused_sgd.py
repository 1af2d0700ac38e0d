"""The file by which Ascend's apex is told from NVIDIA's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from xaccel_sim.vendor_optimizers import formulas
from xaccel_sim.vendor_optimizers.flat import FlatOptimizer


class NeedsAmp(FlatOptimizer):
    """A fused optimizer whose buffers belong to `apex.amp`."""

    is_npu_fused_optimizer = True
    _amp_stash: Any

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step on the flat buffers."""
        if not hasattr(self, "_amp_stash"):
            raise RuntimeError(f"apex.optimizers.{type(self).__name__} should be used with AMP.")
        # This is missing until zero_grad has run, since at a scale of 1 nothing else makes it.
        if any(p.dtype != torch.float32 for p in self._amp_stash.all_fp32_params):
            raise RuntimeError("With opt_level O1, the weights themselves should be FP32.")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_blocks()
        return loss

    def zero_grad(self) -> None:  # type: ignore[override]
        """Zero the flat gradients, or drop the gradients if there are no buffers yet."""
        if hasattr(self, "_amp_stash"):
            self._amp_stash.all_fp32_params = [p for g in self.param_groups for p in g["params"]]
        if not self._every_block():
            super().zero_grad()
        for block in self._every_block():
            block.gradients.zero_()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch_npu's, these notice a new state."""
        super().load_state_dict(state_dict)
        self.is_states_combined = False

    def _taken(self, group: dict[str, Any]) -> list[torch.Tensor]:
        return [parameter for parameter in super()._taken(group) if parameter.requires_grad]

    def get_optimizer_combined_params(self) -> list[torch.Tensor]:
        """The buffers that hold the weights."""
        return [block.weights for block in self._every_block()]


class NpuFusedSGD(formulas.SGD, NeedsAmp):
    """SGD on flat buffers."""
