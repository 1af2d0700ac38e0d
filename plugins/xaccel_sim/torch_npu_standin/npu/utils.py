"""Stands in for `torch_npu.npu.utils`: the overflow mode and the overflow flag."""

from __future__ import annotations

import math
import warnings

import torch

from xaccel_sim.torch_device import runtime as _runtime


def is_support_inf_nan() -> bool:
    """Whether an overflow gives infinity, rather than a finite number and a raised flag."""
    _runtime.init()
    return not _runtime.chip.saturating


def get_npu_overflow_flag() -> bool:
    """Wait for the device and read its flag, which stays as it is."""
    if is_support_inf_nan():
        raise RuntimeError(
            "Unsupported api when soc_version >= Ascend910B1, please use npu_check_overflow"
        )
    _upload_status()
    torch.accelerator.current_stream().synchronize()
    return bool(_runtime.shim.overflowed(_runtime.current_device()))


def clear_npu_overflow_flag() -> None:
    """Lower the flag."""
    if is_support_inf_nan():
        warnings.warn(
            "When soc_version >= Ascend910B1, clear_npu_overflow_flag is useless. "
            "Please remove it.",
            stacklevel=2,
        )
    else:
        _upload_status()
        _runtime.shim.clear_overflow(_runtime.current_device())


def _upload_status() -> None:
    """The real functions make their kernel's argument on the host, and wait while it is copied."""
    torch.zeros(8).to("npu")


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether `grad` overflowed. A saturating device reads and clears its flag instead."""
    if not is_support_inf_nan():
        overflowed = get_npu_overflow_flag()
        clear_npu_overflow_flag()
        return overflowed
    if not isinstance(grad, (torch.Tensor, float)):
        raise RuntimeError("Unsupported type.")
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum().item())
