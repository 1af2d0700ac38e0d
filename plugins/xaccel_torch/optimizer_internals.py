"""The uses of torch.optim beyond its public API."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from xaccel_torch.internals import has_gradient_hooks

_BASE_MODULE = sys.modules[Optimizer.__module__]
_is_stepping = False


def filter_muons_groups(optimizer: Any, keep: Callable[[dict[str, Any]], list[Tensor]]) -> None:
    """In each step, after the hooks and the closure, Muon gets what `keep` leaves of a group."""
    collect = type(optimizer)._init_group
    optimizer._init_group = lambda group, *lists: collect(
        optimizer, {**group, "params": keep(group)}, *lists
    )


def muons_change(direction: Tensor, group: dict[str, Any]) -> Tensor:
    """What Muon adds to a weight, given the direction that its momentum has arrived at."""
    names = ("lr", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")
    settings = {"weight_decay": 0.0, "momentum": 0.0, "nesterov": False, "has_complex": False}
    change, step = torch.zeros_like(direction), sys.modules[torch.optim.Muon.step.__module__].muon
    step([change], [direction], [direction], **settings, **{name: group[name] for name in names})
    return change


class BareStepHook:
    """An optimizer's hook that does nothing in the steps that xaccel itself takes, in `step`."""

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if not _is_stepping:
            self.run(optimizer)

    def run(self, optimizer: Optimizer) -> None:
        raise NotImplementedError


def is_stepping() -> bool:
    """Whether xaccel itself takes the step that is under way."""
    return _is_stepping


def step(optimizer: Optimizer, own_hook: type) -> None:
    """`optimizer.step()`, without torch's wrapper if it would only run hooks of type `own_hook`.

    The wrapper also opens a profiler scope. Even with no profiler, that takes about a tenth of a
    small model's whole update.
    """
    own: list[Any] = []
    try:
        method = optimizer.step.__func__  # type: ignore[attr-defined]
        unwrapped = method.__wrapped__
        direct = method.__code__ is _wrapper_code() and not torch._C._autograd._profiler_enabled()
        for hook in (
            *optimizer._optimizer_step_pre_hooks.values(),
            *optimizer._optimizer_step_post_hooks.values(),
            *_BASE_MODULE._global_optimizer_pre_hooks.values(),
            *_BASE_MODULE._global_optimizer_post_hooks.values(),
        ):
            if type(hook) is own_hook:
                own.append(hook)
            elif not isinstance(hook, BareStepHook):
                direct = False
    except AttributeError:  # Also where a scheduler has replaced `step`, or for a user's wrapper.
        direct = False
    global _is_stepping
    _is_stepping = True  # For an optimizer inside this one too.
    try:
        if direct:
            call: Any = (optimizer,), {}
            for hook in own:
                call = hook(optimizer, *call) or call
            unwrapped(*call[0], **call[1])
        else:
            optimizer.step()
    finally:
        _is_stepping = False


@functools.cache
def _wrapper_code() -> object:
    return Optimizer.profile_hook_step(lambda: None).__code__


def has_scheduler(optimizer: Optimizer) -> bool:
    """Whether one of torch's schedulers, but for the plateau's, has been made for it."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def has_stepped(optimizer: Optimizer) -> bool:
    """Whether it has, since a scheduler was made for it."""
    return getattr(optimizer, "_opt_called", False)


def has_hooks(optimizers: Sequence[Optimizer], own_hooks: tuple[type, ...]) -> bool:
    """Whether any hook but ours awaits these optimizers' steps, or their parameters' gradients."""
    hooks = [
        *getattr(_BASE_MODULE, "_global_optimizer_pre_hooks", {}).values(),
        *getattr(_BASE_MODULE, "_global_optimizer_post_hooks", {}).values(),
    ]
    for optimizer in optimizers:
        hooks += getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()
        hooks += getattr(optimizer, "_optimizer_step_post_hooks", {}).values()
        for group in optimizer.param_groups:
            if any(map(has_gradient_hooks, group["params"])):
                return True
    return any(not isinstance(hook, (*own_hooks, BareStepHook)) for hook in hooks)


def note_stepped(optimizers: Sequence[Optimizer]) -> None:
    """Or torch's schedulers would warn that they are stepped before their optimizer."""
    for optimizer in optimizers:
        optimizer._opt_called = True  # type: ignore[attr-defined]
