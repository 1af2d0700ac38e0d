"""Weights that FSDP gathers, one unit at a time. Its root is a module around the user's model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import xaccel
from xaccel_torch import internals
from xaccel_torch.sharding import fsdp_internals
from xaccel_torch.sharding.collective_order import Collective
from xaccel_torch.sharding.collectives import Layout, Unit
from xaccel_torch.sharding.guards import CopyGuard
from xaccel_torch.sharding.outside import require_gathered
from xaccel_torch.sharding.passes import Member, Passes
from xaccel_torch.sharding.weights import PassWeights
from xaccel_torch.tensors import HALVES

_T = TypeVar("_T")
_CAST_BY_AUTOCAST = (
    *(nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_LARGE_SHARE = 1 / 16


class _Root(nn.Module):
    """Its forward pass is a whole step, which may so use whatever is in no unit, in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class FullyShardedWeights(PassWeights):
    """Shards a model whose parameters are on the meta device, and gives them empty memory.

    With tensor parallelism, FSDP is given this rank's parts as if they were whole parameters, so
    that it gathers plain tensors. `placed` then replaces each of its DTensors with one of the whole
    shape, on the same memory, which FSDP adopts as it does after `load_state_dict(assign=True)`.

    Attributes:
        gathered_as: the dtype in which weights are gathered, if it is not their own.
    """

    def __init__(
        self,
        member: Member,
        model: nn.Module,
        units: dict[str, nn.Module],
        layout: Layout,
        passes: Passes,
        *,
        device: torch.device,
        precision: str,
        placed: Callable[[], None],
    ) -> None:
        super().__init__()
        self._member, self.layout, self._passes, self._device = member, layout, passes, device
        self.gathered_as = HALVES.get(precision)
        # Inputs keep their dtypes, as they do under autocast.
        self._policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        self._root: Any = _Root(model)
        self._started = False
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        self._modules = modules = {"the model": self._root, **units}
        guards = {name: CopyGuard(name, module) for name, module in modules.items()}
        for module in reversed(modules.values()):  # Inner ones first.
            fully_shard(
                module,
                mesh=layout.mesh,
                reshard_after_forward=module is not self._root,
                mp_policy=self._policy,
                ignored_params=scalars,
            )
        self._root.to_empty(device=device)
        placed()
        self.units = [Unit(name, module, guards[name], self) for name, module in modules.items()]
        self.parameters = [parameter for unit in self.units for parameter in unit.parameters]
        fsdp_internals.hide_fsdp(model)

    def use_precision(self, precision: str) -> None:
        """FSDP fixes the dtypes at the first pass. Weights gathered as they are suit any."""
        if not self._started:
            self.gathered_as = HALVES.get(precision)
        elif self.gathered_as not in (None, HALVES.get(precision)):
            raise xaccel.ConfigError(
                f"This sharded model's weights are gathered as {self.gathered_as}, so it cannot "
                f"run in {precision}. Give get_backend and every runner one precision."
            )

    def start(self) -> None:
        """FSDP takes its dtypes from what is trainable as it starts, so let that be all."""
        self._started = True
        frozen = [p for unit in self.units for p in _may_be_unfrozen(unit.parameters)]
        for parameter in frozen:
            parameter.requires_grad = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                fsdp_internals.start_fsdp(self._root, self._policy, self.gathered_as)
        finally:
            for parameter in frozen:
                parameter.requires_grad = False
        for unit, module in zip(self.units, self._modules.values()) if self.gathered_as else ():
            unit.unrounded = _unrounded(module, unit.parameters, is_root=module is self._root)
            fsdp_internals.gather_unrounded(module, unit.unrounded)

    def run(self, compute: Callable[[], _T]) -> _T:
        result: _T = self._root(compute)
        return result

    def autocast(self) -> AbstractContextManager[object]:
        if self.gathered_as is None or torch.is_autocast_enabled(self._device.type):
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self.gathered_as)

    def own_part(self, module: nn.Module, name: str) -> Tensor | None:
        part: Tensor | None = internals.held(module, name)
        require_gathered(part)
        return part

    def end_forward(self) -> None:
        self._root.reshard()

    def release(self) -> None:
        if self._started:
            for unit in self.units:
                unit.drop_unreduced()
            fsdp_internals.end_fsdp_pass(self._root)

    # What the units need.

    def wait_for(self, collective: Collective) -> None:
        self._passes.wait_for(self._member, collective)

    def standing_in(self) -> AbstractContextManager[object]:
        self._passes.involve(self._member)
        stream: AbstractContextManager[object] = self._passes.on_main_stream()
        return stream

    def is_idle(self) -> bool:
        return self._passes.idle

    def sends_zeros(self) -> bool:
        return self._passes.sends_zeros


def _unrounded(unit: nn.Module, parameters: list[Tensor], *, is_root: bool) -> list[bool]:
    """Only what autocast would round is gathered rounded, so the numbers are a whole model's.

    A unit's large matrices are taken to be multiplied, whatever holds them, as experts are.
    Otherwise autocast's copies of every unit's would be kept until the backward pass.
    """
    large = _LARGE_SHARE * sum(each.numel() for each in parameters)
    exact = set()
    for module in unit.modules():
        if isinstance(module, _CAST_BY_AUTOCAST) or type(module).__name__ == "Conv1D":
            continue
        may_multiply = not (is_root or isinstance(module, (nn.Embedding, nn.EmbeddingBag)))
        for each in module.parameters(recurse=False):
            if not (may_multiply and each.ndim > 1 and each.numel() > large):
                exact.add(id(each))
    return [id(each) in exact for each in parameters]


def _may_be_unfrozen(parameters: list[Tensor]) -> list[Tensor]:
    floats = [parameter for parameter in parameters if parameter.is_floating_point()]
    dtype = next((p.dtype for p in [*(p for p in floats if p.requires_grad), *floats]), None)
    return [p for p in floats if p.dtype == dtype and not p.requires_grad]
