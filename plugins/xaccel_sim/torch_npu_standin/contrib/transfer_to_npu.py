"""Stands in for `torch_npu.contrib.transfer_to_npu`: importing it sends CUDA calls to the NPU."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from xaccel_sim.torch_device import device_module as _device_module

from .. import npu as _npu

_TAKE_A_DEVICE = {
    torch: """
        arange as_tensor empty empty_like eye full full_like linspace load ones ones_like rand
        rand_like randint randn randn_like randperm set_default_device tensor zeros zeros_like
    """,
    torch.Tensor: "new_empty new_full new_ones new_tensor new_zeros to",
    torch.nn.Module: "to to_empty",
    torch.autocast: "__init__",
    torch.distributed: "init_process_group new_group",
}


def _translate(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.partition(":")[0] in ("cuda", "nccl"):
        return value.replace("cuda", "npu").replace("nccl", "hccl")
    return value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirect(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_translate, args), **{k: _translate(v) for k, v in kwargs.items()})

    return redirect


def _patch() -> None:
    warnings.warn("torch.cuda.* is replaced with torch.npu.* now", ImportWarning, stacklevel=2)
    for name in _device_module.members():
        member = getattr(_npu, name)
        takes_arguments = inspect.isfunction(member) and inspect.signature(member).parameters
        setattr(torch.cuda, name, _redirected(member) if takes_arguments else member)
    for owner, names in _TAKE_A_DEVICE.items():
        for name in names.split():
            setattr(owner, name, _redirected(getattr(owner, name)))
    for owner, name in (
        (torch.Tensor, "cuda"),
        (torch.Tensor, "is_cuda"),
        (torch.nn.Module, "cuda"),
        (torch.distributed, "is_nccl_available"),
    ):
        setattr(owner, name, getattr(owner, name.replace("cuda", "npu").replace("nccl", "hccl")))


_patch()
