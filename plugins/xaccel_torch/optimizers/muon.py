"""torch.optim.Muon, which orthogonalises each matrix's update, and so needs the whole of it."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

import xaccel
from xaccel.plugin import Group, Settings
from xaccel_torch import optimizer_internals, shards
from xaccel_torch.optimizers import state


def build(groups: list[Group], implementation: str) -> Optimizer:
    if not hasattr(torch.optim, "Muon"):
        raise xaccel.ConfigError(f"torch {torch.__version__} has no Muon. Install 2.9 or later.")
    if implementation not in ("auto", "plain"):
        raise xaccel.ConfigError(f'muon has no "{implementation}" implementation. Use "auto".')
    others = [each for group in groups for each in group.parameters if each.ndim != 2]
    _require_frozen(others)
    # torch's constructor refuses even frozen ones, such as the norms of a model with LoRA.
    matrices = [Group([p for p in g.parameters if p.ndim == 2], g.settings) for g in groups]
    optimizer: Optimizer = state.construct(torch.optim.Muon, matrices)
    if others:  # It holds them, as every optimizer does, and they may be unfrozen.
        for made, group in zip(optimizer.param_groups, groups):
            made["params"] = list(group.parameters)
        optimizer.register_step_pre_hook(lambda *_: _require_frozen(others))
    return optimizer


def _require_frozen(others: list[Tensor]) -> None:
    for parameter in others:
        if parameter.requires_grad:
            raise xaccel.ConfigError(
                f"muon takes only matrices, not a parameter of the shape {tuple(parameter.shape)}. "
                "Give it the hidden layers' matrices, give the embeddings, the head, the norms and "
                'the biases to an "adamw", and pass the runner both in a list.'
            )


def is_muon(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, getattr(torch.optim, "Muon", ()))


def take_shards(optimizer: Optimizer) -> None:
    """From now on the sharded matrices are stepped here, and torch steps the others."""
    optimizer_internals.filter_muons_groups(optimizer, functools.partial(_step_sharded, optimizer))


def _step_sharded(optimizer: Optimizer, group: Settings) -> list[Tensor]:
    waiting: dict[Any, list[Tensor]] = {}
    for parameter in group["params"]:
        if shards.count(parameter) and parameter.grad is not None:
            waiting.setdefault(shards.group_of(parameter), []).append(parameter)
    for ranks, parameters in waiting.items():
        parameters.sort(key=lambda each: each.shape)  # So that the ranks of a round take as long.
        for first in range(0, len(parameters), ranks.size()):
            _step_round(optimizer, group, parameters[first : first + ranks.size()], ranks)
    return [parameter for parameter in group["params"] if not shards.count(parameter)]


def _step_round(optimizer: Optimizer, group: Settings, parameters: list[Any], ranks: Any) -> None:
    """Each rank orthogonalises one of the matrices. The momentum stays sharded."""
    mine = None
    for owner, parameter in enumerate(parameters):
        whole = shards.unsharded(
            shards.from_local(_direction(optimizer, group, parameter), parameter)
        )
        mine = whole if owner == ranks.rank() else mine
    if mine is not None:
        mine = optimizer_internals.muons_change(mine.float(), group)
    for owner, parameter in enumerate(parameters):
        weight = shards.local(parameter).detach()
        change = (
            mine
            if owner == ranks.rank()
            else weight.new_empty(parameter.shape, dtype=torch.float32)
        )
        assert change is not None
        dist.broadcast(change, dist.get_global_rank(ranks, owner), ranks)
        own = change[shards.box(parameter)]
        weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(own)


def _direction(optimizer: Optimizer, group: Settings, parameter: Any) -> Tensor:
    slots, gradient = optimizer.state[parameter], shards.local(parameter.grad)
    if "momentum_buffer" not in slots:
        slots["momentum_buffer"] = torch.zeros_like(parameter)
    momentum: Tensor = shards.local(slots["momentum_buffer"]).lerp_(gradient, 1 - group["momentum"])
    return gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
