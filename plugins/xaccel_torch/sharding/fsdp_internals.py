"""The uses of FSDP beyond its public API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def fsdp_parameters(unit: Any) -> list[tuple[nn.Module, str]]:
    """The module and the name of each of a unit's parameters, in the order of FSDP's buffers."""
    return [(each._module_info.module, each._module_info.param_name) for each in _held_by(unit)]


def _held_by(unit: Any) -> list[Any]:
    group = unit._get_fsdp_state()._fsdp_param_group
    return group.fsdp_params if group else []


def start_fsdp(root: Any, policy: Any, gathered_as: Any) -> None:
    """FSDP takes its frozen policy as a model is sharded, but reads it only now."""
    vars(policy).update(param_dtype=gathered_as, reduce_dtype=gathered_as and torch.float32)
    root._get_fsdp_state()._lazy_init()


def gather_unrounded(unit: Any, chosen: Sequence[bool]) -> None:
    """Exempt some of `fsdp_parameters` from the policy, which is one for a whole unit."""
    for each, is_chosen in zip(_held_by(unit), chosen):
        if is_chosen:
            each.param_dtype = None


def end_fsdp_pass(root: Any) -> None:
    """What FSDP does as a backward pass ends: it frees every unit, and forgets their order."""
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def hide_fsdp(model: nn.Module) -> None:
    """Where transformers sees this mark, it keeps the ranks in step by itself.

    It then adds an all-reduce to `generate`, which a rank without rows would never join, and runs
    the layers that it should drop.
    """
    for module in model.modules():
        vars(module).pop("_is_fsdp_managed_module", None)
