"""Stands in for Ascend's `apex.optimizers`."""

from xaccel_sim.vendor_optimizers import formulas as _formulas

from .npu_fused_sgd import NeedsAmp as _NeedsAmp
from .npu_fused_sgd import NpuFusedSGD

__all__ = ["NpuFusedAdam", "NpuFusedAdamW", "NpuFusedRMSprop", "NpuFusedSGD"]


class NpuFusedAdam(_formulas.Adam, _NeedsAmp):
    """Adam on flat buffers."""


class NpuFusedAdamW(_formulas.AdamW, _NeedsAmp):
    """AdamW on flat buffers."""


class NpuFusedRMSprop(_formulas.RMSprop, _NeedsAmp):
    """RMSprop on flat buffers."""
