"""What sets this device apart. TorchBackend does the rest, through `torch.acme`."""

from xaccel_torch import TorchBackend


class AcmeBackend(TorchBackend):
    device_type = "acme"
    collectives = "acmeccl"
    # Name a fused kernel only once `xaccel check torch-acme` passes with it.
    fused_optimizers = frozenset({"adam", "adamw"})
