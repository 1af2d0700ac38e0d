"""The torch backends: torch-cpu, torch-cuda and torch-npu."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xaccel_torch.backend import TorchBackend

__all__ = ["TorchBackend"]


def __getattr__(name: str) -> Any:
    # Discovery imports this package, and must not import torch.
    if name == "TorchBackend":
        from xaccel_torch.backend import TorchBackend

        return TorchBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
