"""Gives torch.optim's kernels the gradients that they would refuse or misread, in their terms."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import xaccel
from xaccel.plugin import Settings
from xaccel_torch import internals, optimizer_internals, shards
from xaccel_torch.optimizers.rows import moves_every_row, only_adds, step_rows
from xaccel_torch.optimizers.state import parameters_of
from xaccel_torch.tables import reduction, rows

_guarded: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@dataclass
class GradientGuard:
    """A hook that runs before each step. The result is the plain dense one, unless it is `lazy`.

    It steps sparse gradients' rows itself, and hides those gradients from torch's step. It does
    that as the step's closure, which runs when all other hooks have had their say.
    """

    name: str
    fused_dtypes: frozenset[torch.dtype]
    may_unfuse: bool
    _splits: bool = False
    _state: Any = None
    _layouts: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    _hidden: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def watch(self, optimizer: Optimizer) -> None:
        _guarded.add(optimizer)
        self._splits = any(map(shards.is_table, parameters_of([optimizer])))
        optimizer.register_step_pre_hook(self)
        optimizer.register_step_post_hook(_ShowGradients(self._hidden))

    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None and not (self._splits or self._prepare(optimizer)):
            return None
        return (optimizer, functools.partial(self._take_sparse, optimizer, closure)), {}

    def _take_sparse(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None if closure is None else closure()
        if not optimizer_internals.is_stepping():  # The runner and the scaler have done it.
            reduction.send_to_owners(parameters_of([optimizer]))
        self._hidden.clear()
        by_rows = []
        for group in optimizer.param_groups:
            tables: list[Any] = []
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None or not gradient.is_sparse:
                    continue
                stays_sparse = self._stays_sparse(group, parameter)
                if not tables and (stays_sparse or shards.is_table(parameter)):
                    unfuse(group, optimizer.state)
                if stays_sparse:
                    tables.append(parameter)
                else:
                    self._densify(parameter, gradient)
            by_rows += [(group, tables)] if tables else []
        rows.coalesce(t for g, tables in by_rows if not only_adds(self.name, g) for t in tables)
        for group, tables in by_rows:
            step_rows(optimizer, self.name, group, tables)
            for table in tables:
                self._hidden.append((table, table.grad))
                table.grad = None
        self._prepare(optimizer)
        return loss

    def _stays_sparse(self, group: Settings, parameter: Tensor) -> bool:
        if not rows.has_rows(parameter.grad) or parameter.is_complex():
            return False
        # Only where a row without a gradient stays still is the sparse update the dense one.
        still = self.name in ("sgd", "adagrad") and not moves_every_row(group)
        return bool(group.get("lazy")) or (still and (self.may_unfuse or not group.get("fused")))

    @torch.no_grad()
    def _densify(self, parameter: Tensor, gradient: Tensor) -> None:
        dense = torch.zeros_like(parameter)
        if shards.is_table(parameter):  # Its next gradient can be added only to a sparse one.
            indices, values = internals.sparse_parts(gradient)
            shards.local(dense).index_add_(0, indices[0] - shards.first_row(parameter), values)
            self._hidden.append((parameter, gradient))
        else:
            dense.add_(gradient)
        parameter.grad = dense

    def _prepare(self, optimizer: Optimizer) -> bool:
        """Get the dense gradients ready. Return whether there are sparse ones."""
        if optimizer.state is not self._state:  # A state was loaded, in whatever layout.
            self._state, self._layouts = optimizer.state, {}
        any_sparse = False
        for group in optimizer.param_groups:
            has_sparse = False
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is not None and gradient.is_sparse:
                    any_sparse = has_sparse = True
                    continue
                if gradient is not None and group.get("fused"):
                    # A fused kernel walks the memory of the weight, gradient and state in step.
                    stride = parameter.stride()
                    if self._layouts.get(id(parameter)) != (stride, parameter.dtype):
                        self._follow_layout(group, parameter, optimizer.state.get(parameter, {}))
                    if gradient.stride() != stride:
                        parameter.grad = torch.empty_like(parameter).copy_(gradient)
            if self.name == "sgd" and group["fused"] and group["momentum"] and not has_sparse:
                _start_late_momentum(optimizer, group)
        return any_sparse

    def _follow_layout(self, group: Settings, parameter: Tensor, state: Any) -> None:
        """A model may be converted after its optimizer is made."""
        obstacle = obstacle_to_fusing(parameter, self.fused_dtypes)
        if obstacle and not self.may_unfuse:
            raise xaccel.ConfigError(f'implementation="fused" can no longer serve: {obstacle}.')
        if obstacle:
            unfuse(group, self._state)
        for key, slot in state.items():
            if key != "step" and isinstance(slot, Tensor):
                alike = (slot.stride(), slot.dtype) == (parameter.stride(), parameter.dtype)
                state[key] = slot if alike else torch.empty_like(parameter).copy_(slot)
        self._layouts[id(parameter)] = (parameter.stride(), parameter.dtype)


class _ShowGradients(optimizer_internals.BareStepHook):
    """After a step, puts back what the guard hid. A step of xaccel's own may pass it over."""

    def __init__(self, hidden: list[tuple[Tensor, Tensor]]) -> None:
        self._hidden = hidden

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        while self._hidden:
            table, gradient = self._hidden.pop()
            table.grad = gradient


def unfuse(group: Settings, states: Any) -> None:
    """Have torch step the group's parameters one by one."""
    for parameter in group["params"] if group.get("fused") else ():
        state = states.get(parameter, {})
        if "step" in state:  # The plain step reads it, so it must leave the device.
            state["step"] = state["step"].cpu()
    group["fused"] = group["foreach"] = False


def is_guarded(optimizer: Optimizer) -> bool:
    return optimizer in _guarded


def obstacle_to_fusing(parameter: Tensor, dtypes: frozenset[torch.dtype]) -> str | None:
    """Why a fused kernel cannot take this parameter, if it cannot."""
    if torch.nn.parameter.is_lazy(parameter):
        return "a lazy module's parameters have no layout yet"
    if parameter.dtype not in dtypes:
        return f"the fused kernel is not known to be right for {parameter.dtype}"
    axes = [] if parameter.is_sparse else sorted(range(parameter.ndim), key=parameter.stride)
    if parameter.is_sparse or not parameter.detach().permute(axes[::-1]).is_contiguous():
        return "a parameter does not lie in one block of memory"
    return None


def _start_late_momentum(optimizer: Optimizer, group: Settings) -> None:
    """Fused SGD needs all of a group's momentum buffers to exist, or none."""
    stepping = [p for p in group["params"] if p.grad is not None]
    late = [p for p in stepping if optimizer.state[p].get("momentum_buffer") is None]
    for parameter in late if len(late) < len(stepping) else ():
        # A first step sets the buffer to the whole gradient. From this value, so does a later one.
        gradient = -parameter.grad if group["maximize"] else parameter.grad
        gradient = gradient + group["weight_decay"] * parameter.detach()
        share = group["dampening"] / group["momentum"]
        optimizer.state[parameter]["momentum_buffer"] = gradient * share


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Each gradient there is as a dense tensor that can be changed in place: this rank's rows."""
    found = []
    sparse: list[Any] = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_sparse:
            sparse.append(parameter)
        elif gradient is not None:
            found.append(shards.local(gradient))
    if sparse:
        rows.coalesce(sparse)  # A norm must see repeated rows as one.
        found += [parameter.grad.values() for parameter in sparse]
    return found
