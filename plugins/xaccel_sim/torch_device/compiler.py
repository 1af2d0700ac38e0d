"""`torch.compile` on a simulated device: graphs are captured for real, then run op by op."""

from __future__ import annotations

from typing import Any

import torch


def run_captured(graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **options: Any) -> Any:
    """A compiler backend that traces the forward and backward graphs and generates no code."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def replace_inductor() -> None:
    """Stand in for the default backend, whose kernels would need the hardware."""
    torch._TorchCompileInductorWrapper.__call__ = staticmethod(run_captured)  # type: ignore[assignment,method-assign]
