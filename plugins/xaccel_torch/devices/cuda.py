"""torch-cuda: NVIDIA GPUs."""

from __future__ import annotations

import torch

from xaccel.plugin import Request
from xaccel_torch.backend import TorchBackend
from xaccel_torch.devices.switches import Switches

_SWITCHES = {"allow_tf32": False}


class CudaBackend(TorchBackend):
    device_type = "cuda"
    collectives = "nccl"
    compiler = "inductor"
    has_float64 = True
    fused_optimizers = frozenset({"sgd", "adam", "adamw"})
    fused_dtypes = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
    option_defaults = _SWITCHES

    def __init__(self, request: Request) -> None:
        def set_switches(allow_tf32: bool) -> None:
            # By default cuDNN rounds float32 to TF32's 10 bits, and matrix products do not.
            torch.backends.cudnn.allow_tf32 = allow_tf32
            if "allow_tf32" in request.options:
                torch.backends.cuda.matmul.allow_tf32 = allow_tf32

        switches = Switches(request, _SWITCHES)
        super().__init__(request)
        self.options.update(switches.set_once(set_switches))
