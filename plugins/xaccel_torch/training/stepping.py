"""Steps the optimizers on the gradients that the parameters have: unscale, check, clip, step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from xaccel.plugin import clip_factor
from xaccel_torch import internals, optimizer_internals, shards
from xaccel_torch.device import TorchDevice
from xaccel_torch.optimizers.gradients import GradientGuard, gradient_values
from xaccel_torch.optimizers.state import parameters_of


def step_optimizers(
    device: TorchDevice,
    optimizers: Sequence[Optimizer],
    scale: float | None,
    clip_norm: float | None,
    on_norm: Callable[[Tensor], None] | None = None,
    same_gradients: bool = False,
) -> bool:
    """Step every optimizer or none, and return which. Only a `scale` makes it wait for the device.

    The kernels never see a scale or an overflow: some ignore them, and none would skip together.
    `on_norm` is given the gradients' norm, unscaled and before clipping. `same_gradients` says
    that every rank has the same ones.
    """
    if scale is not None or clip_norm is not None or on_norm is not None:
        parameters = parameters_of(optimizers)
        if not _unscale_and_clip(device, parameters, scale, clip_norm, on_norm, same_gradients):
            return False
    for optimizer in optimizers:
        optimizer_internals.step(optimizer, GradientGuard)
    return True


def _unscale_and_clip(
    device: TorchDevice,
    parameters: list[Tensor],
    scale: float | None,
    clip_norm: float | None,
    on_norm: Callable[[Tensor], None] | None,
    same_gradients: bool,
) -> bool:
    gradients = gradient_values(parameters)
    if scale is not None and scale != 1:
        internals.divide_all(gradients, scale)
    norm = (
        (_sharded_norm(parameters) if shards.in_use() else _norm(gradients)) if gradients else None
    )
    if on_norm is not None:
        on_norm(torch.zeros(()) if norm is None else norm)
    if scale is not None:
        # The flag misses an infinity in float32, and the norm misses an overflow that saturated.
        overflowed = device.read_overflow_flag() or (norm is not None and not norm.isfinite())
        if device.capabilities.saturates or not same_gradients:  # Or else every rank knows.
            (overflowed,) = device.ranks.any(overflowed)
        if overflowed:
            return False
    if clip_norm is not None and norm is not None:
        device.scale_gradients(gradients, clip_factor(norm, clip_norm, torch.clamp_min))
    return True


def _norm(gradients: list[Tensor]) -> Tensor:
    halves = [g for g in gradients if g.element_size() < 4]
    others = [g for g in gradients if g.element_size() >= 4]
    norms = [*internals.norms(halves, torch.float32), *internals.norms(others)]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return total


def _sharded_norm(parameters: list[Tensor]) -> Tensor:
    """The same on every rank, though each has only some rows of a sharded gradient."""
    by_group: dict[Any, list[Tensor]] = {}
    for parameter in (each for each in parameters if each.grad is not None):
        group = shards.group_of(parameter) if shards.count(parameter) else None
        by_group.setdefault(group, []).append(parameter)
    norms = []
    for group, held in by_group.items():
        counted = [each for each in held if not shards.is_duplicate(each)]
        norm = _norm(gradient_values(counted)) if counted else _norm(gradient_values(held)) * 0
        if group is not None:
            dist.all_reduce(norm.square_(), group=group)
            norm.sqrt_()
        norms.append(norm)
    return norms[0] if len(norms) == 1 else _norm(norms)
