"""What happens when a script calls `optimizer.step()` itself, without a scaler or a runner."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import xaccel
from xaccel.plugin import reading
from xaccel_torch import optimizer_internals
from xaccel_torch.device import TorchDevice
from xaccel_torch.optimizers import replicas
from xaccel_torch.optimizers.state import parameters_of
from xaccel_torch.weights import constrain

may_have_overflowed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""By id: the parameters whose gradients were scaled in fp16, and which `scaler.step` must check."""
_compared: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class _Check(optimizer_internals.BareStepHook):
    """Refuses a step that would do harm. `made_here` is for optimizers that xaccel created."""

    def __init__(self, device: TorchDevice, *, made_here: bool) -> None:
        self._device, self._made_here = device, made_here

    def run(self, optimizer: Any) -> None:
        self._device.optimizers.check_epoch([optimizer])
        if may_have_overflowed and any(
            id(p) in may_have_overflowed for p in parameters_of([optimizer])
        ):
            raise xaccel.ConfigError(
                "These gradients come from scaler.scale in fp16, and may have overflowed. Call "
                "scaler.step(optimizer), which then skips the update, in place of optimizer.step()."
            )
        if self._device.mesh.data.size > 1 and self._device.syncs_gradients:
            self._compare_ranks(optimizer)

    def _compare_ranks(self, optimizer: Optimizer) -> None:
        """At a parameter's first step only, and only where every rank is sure to be stepping."""
        new = [p for p in parameters_of([optimizer]) if p.requires_grad and id(p) not in _compared]
        shares_batches = self._made_here and reading.shares_batches
        if not (new and (shares_batches or any(map(replicas.is_prepared, new)))):
            return
        _compared.update({id(parameter): parameter for parameter in new})
        self._device.compare_loaders()
        if replicas.not_averaged(self._device, [optimizer]):
            raise xaccel.ConfigError(
                "The ranks' gradients have not been averaged, so each rank would train a model of "
                "its own. Call the module that backend.prepare returned, and prepare again after "
                "unfreezing a layer. Or step with scaler.step(optimizer), which averages them."
            )


class _Count(optimizer_internals.BareStepHook):
    def __init__(self, device: TorchDevice) -> None:
        self._device = device

    def run(self, optimizer: Any) -> None:
        constrain(parameters_of([optimizer]))
        self._device.optimizers.count_update([optimizer])


def watch(device: TorchDevice, optimizer: Optimizer) -> None:
    """Check the steps of an optimizer that xaccel made, and let them move its schedule."""
    optimizer.register_step_pre_hook(_Check(device, made_here=True))
    optimizer.register_step_post_hook(_Count(device))


@functools.cache
def watch_all(device: TorchDevice) -> None:
    """A script may also step an optimizer that xaccel never sees."""
    register_optimizer_step_pre_hook(_Check(device, made_here=False))
