"""Stands in for `torch_npu.optim`."""

from xaccel_sim.torch_device.ascend import not_simulated as _not_simulated
from xaccel_sim.vendor_optimizers.torch_npu_optim import (
    NpuFusedAdam,
    NpuFusedAdamW,
    NpuFusedOptimizerBase,
    NpuFusedRMSprop,
    NpuFusedSGD,
)

__all__ = [
    "NpuFusedAdam",
    "NpuFusedAdamW",
    "NpuFusedOptimizerBase",
    "NpuFusedRMSprop",
    "NpuFusedSGD",
]


def __getattr__(name: str) -> object:
    raise _not_simulated(__name__, name)
