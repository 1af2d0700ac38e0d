"""`ShardedModel`: FSDP's root around a user's model, which itself stays of its own class."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import xaccel
from xaccel.plugin import tree
from xaccel_torch import internals, shards
from xaccel_torch.distributed.groups import Groups
from xaccel_torch.parallel.gather import needs_gradient
from xaccel_torch.placement import SHARDED, move
from xaccel_torch.sharding.collective_order import Collective, Plans, Point
from xaccel_torch.sharding.collectives import Layout, Unit
from xaccel_torch.sharding.guards import CopyGuard, require_no_hooks
from xaccel_torch.sharding.passes import Passes
from xaccel_torch.sharding.units import NORMS
from xaccel_torch.tensors import HALVES

_T = TypeVar("_T")
_NOT_GATHERED = (
    "A sharded weight was used outside its unit's forward, where a rank has only some of its rows. "
    "Use it inside that unit, or leave its module out of backend.shard's units."
)


class _Root(nn.Module):
    """Its forward pass is a whole step, which may so use whatever is in no unit, in any way."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        return compute()


class ShardedModel:
    """Shards a model whose parameters are on the meta device, and gives them empty memory.

    Attributes:
        plans: see `collective_order`. None where the ranks may run different units.
        whole: the parameters that every rank holds: scalars, and any added since.
        gathered_as: the dtype in which weights are gathered, if it is not their own.
    """

    _numbers = itertools.count()

    def __init__(
        self,
        model: nn.Module,
        units: dict[str, nn.Module],
        layout: Layout,
        passes: Passes,
        *,
        device: torch.device,
        precision: str,
        branches: bool,
    ) -> None:
        self.model, self.layout, self.passes, self._device = model, layout, passes, device
        self.number = next(self._numbers)
        self.plans: Plans | None = None if branches else {}
        self.whole: list[Tensor] = []
        self.gathered_as = HALVES.get(precision)
        # Inputs keep their dtypes, as they do under autocast.
        self._policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        self._root: Any = _Root(model)
        self._started = self._inside = False
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        modules = {"the model": self._root, **units}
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
        self.units = [Unit(name, module, guards[name], self) for name, module in modules.items()]
        self._adopt(model)

    def use_precision(self, precision: str) -> None:
        """FSDP fixes the dtypes at the first pass. Weights gathered as they are suit any."""
        if not self._started:
            self.gathered_as = HALVES.get(precision)
        elif self.gathered_as not in (None, HALVES.get(precision)):
            raise xaccel.ConfigError(
                f"This sharded model's weights are gathered as {self.gathered_as}, so it cannot "
                f"run in {precision}. Give get_backend and every runner one precision."
            )

    def get_ready(self, groups: Groups, beside: list[Tensor]) -> None:
        """Before a series of passes. `beside` are further parameters that train with it."""
        self._start()
        move(self.model, self._device)
        own = list(self.model.parameters())
        if not {id(p) for unit in self.units for p in unit.parameters} <= set(map(id, own)):
            raise xaccel.ConfigError(
                "A sharded parameter has been replaced or removed. Change the model's structure "
                "before backend.shard."
            )
        require_no_hooks(p for p in own if shards.count(p))
        known = set(map(id, self.whole))
        whole = {id(p): p for p in [*own, *beside] if not shards.count(p)}
        groups.broadcast([parameter for key, parameter in whole.items() if key not in known])
        self.whole = list(whole.values())

    def call(self, compute: Callable[[], _T]) -> _T:
        """`compute()` inside a pass, with the weights that are in no unit gathered."""
        self._start()
        self._inside = True
        try:
            # Buffers that FSDP made in inference mode could never be filled again outside it.
            learning = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(learning):
                result: _T = self._root(compute)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" in str(error):
                raise xaccel.ConfigError(_NOT_GATHERED) from error
            raise
        finally:
            self._inside = False
        return result

    def release(self) -> None:
        """Put the sharded parameters back in the model, and forget any forward pass."""
        if self._started:
            self._root.reset_iter_state()

    def wait_for(self, collective: Collective) -> None:
        self.passes.wait_for(self, collective)

    def standing_in(self) -> AbstractContextManager[object]:
        self.passes.involve(self)
        stream: AbstractContextManager[object] = self.passes.on_main_stream()
        return stream

    def is_idle(self) -> bool:
        return self.passes.idle

    def sends_zeros(self) -> bool:
        return self.passes.sends_zeros

    def _start(self) -> None:
        """FSDP takes its dtypes from what is trainable at the first pass, so let that be all."""
        if self._started:
            return
        self._started = True
        reduced_as = self.gathered_as and torch.float32
        internals.set_precision_policy(self._policy, self.gathered_as, reduced_as)
        frozen = [p for unit in self.units for p in _may_be_unfrozen(unit.parameters)]
        for parameter in frozen:
            parameter.requires_grad = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._root(lambda: None)
        finally:
            for parameter in frozen:
                parameter.requires_grad = False
            self.release()
            self.units[0].forget()

    def _adopt(self, model: nn.Module) -> None:
        internals.hide_fsdp(model)
        own: dict[str, Any] = {SHARDED: self, "__deepcopy__": _refuse_copy}
        vars(model).update(own, forward=self._entry("forward", model.forward))
        for module in model.modules():
            if callable(getattr(type(module), "generate", None)):
                vars(module)["generate"] = self._entry("generate", module.generate)  # type: ignore[arg-type]
            if isinstance(module, NORMS):
                module.register_forward_pre_hook(self._widen)
                module.register_forward_hook(_narrow_again, always_call=True)

    def _entry(self, name: str, method: Callable[..., _T]) -> Callable[..., _T]:
        """`method`, as a pass of its own unless one is under way."""

        @functools.wraps(method)
        def entry(*arguments: Any, **keywords: Any) -> _T:
            if self._inside or internals.in_backward_pass():
                return method(*arguments, **keywords)
            return self._call_from_outside(name, lambda: method(*arguments, **keywords))

        return entry

    def _call_from_outside(self, name: str, compute: Callable[[], _T]) -> _T:
        if self.passes.in_scope:  # Another sharded model's step has called this one.
            result = self.call(compute)
        else:
            self._start()
            self.passes.share_buffers(internals.buffer_finder(self.model)())
            with self.passes.forward(self, name):
                result = self.call(compute)
                self.passes.order.meet(Point.END)
        # Or else the model would be left holding copies of its weights. But only a tensor among
        # the outputs can have them gathered again, and a distribution, say, shows none.
        if not torch.is_grad_enabled() or any(map(needs_gradient, tree.leaves(result))):
            self._root.reshard()
        return result

    def _widen(self, norm: nn.Module, _inputs: object) -> None:
        """A norm's kernels want float32 weights beside float32 inputs or statistics."""
        for name, weight in norm.named_parameters(recurse=False) if self.gathered_as else ():
            vars(norm)[name] = weight.float()


def require_gathered(value: object) -> None:
    if shards.is_dtensor(value):
        raise xaccel.ConfigError(_NOT_GATHERED)


def _narrow_again(norm: nn.Module, _inputs: object, _outputs: object) -> None:
    for name, _ in norm.named_parameters(recurse=False):
        vars(norm).pop(name, None)


def _may_be_unfrozen(parameters: list[Tensor]) -> list[Tensor]:
    floats = [parameter for parameter in parameters if parameter.is_floating_point()]
    dtype = next((p.dtype for p in [*(p for p in floats if p.requires_grad), *floats]), None)
    return [p for p in floats if p.dtype == dtype and not p.requires_grad]


def _refuse_copy(_memo: object) -> NoReturn:
    raise xaccel.ConfigError(
        "A sharded model cannot be copied. Copy it before backend.shard, or use callbacks.EMA."
    )
