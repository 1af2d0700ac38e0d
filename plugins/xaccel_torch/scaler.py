"""The loss scaler's tensor work on torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

import xaccel
from xaccel_torch.arithmetic import widened
from xaccel_torch.update import update

if TYPE_CHECKING:
    from xaccel_torch.backend import TorchBackend


class TorchScaler(xaccel.LossScaler):
    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        cast("TorchBackend", self.backend).open_window()
        return widened(loss) * self.value

    def apply(
        self, optimizers: list[Any], gradients: Sequence[Any] | None, clip_norm: float | None
    ) -> bool:
        if gradients is not None:
            raise xaccel.ConfigError(
                "On torch, leave out gradients: scaler.scale(loss).backward() puts them on the "
                "parameters."
            )
        groups = [group for o in optimizers for group in self.backend.optimizers.parameters(o)]
        if self.backend.world_size == 1 and all(p.grad is None for g in groups for p in g):
            raise xaccel.ConfigError(
                "No parameter has a gradient. Call scaler.scale(loss).backward() before step."
            )
        return update(cast("TorchBackend", self.backend), optimizers, self.value, clip_norm)
