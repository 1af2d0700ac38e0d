"""What apex's kernels ask of their tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def memory_of(*tensors: Any) -> list[Tensor]:
    """Each tensor's elements in the order of its memory: the kernels ignore strides."""
    for tensor in tensors:
        if tensor.device.type != "cuda":
            raise RuntimeError("expected input to be on cuda")
        layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        if tensor.is_sparse or not any(tensor.is_contiguous(memory_format=f) for f in layouts):
            raise RuntimeError("A tensor was not contiguous.")
    return [tensor.detach().as_strided((tensor.numel(),), (1,)) for tensor in tensors]
