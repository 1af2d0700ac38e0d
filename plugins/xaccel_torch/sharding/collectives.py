"""A unit's all-gather and reduce-scatter.

FSDP makes them on a rank that runs the unit. Any other rank stands in: it sends its rows of the
weights, or zeros for the gradients, so that the collective can complete.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xaccel_torch import internals, shards
from xaccel_torch.sharding.collective_order import Collective
from xaccel_torch.sharding.guards import CopyGuard


class Layout(NamedTuple):
    """`mesh` spans one copy of the model. `replicas` joins the ranks that hold the same rows."""

    mesh: Any
    replicas: Any
    ranks: int


class Owner(Protocol):
    """What a unit needs of its `ShardedModel`."""

    layout: Layout
    gathered_as: torch.dtype | None

    def wait_for(self, collective: Collective) -> None: ...
    def standing_in(self) -> AbstractContextManager[object]: ...
    def is_idle(self) -> bool: ...
    def sends_zeros(self) -> bool: ...


class _Call:
    """What FSDP takes as a custom collective."""

    def __init__(self, function: Callable[[Tensor, Tensor], None]) -> None:
        self._function = function

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self._function(output_tensor, input_tensor)


class Unit:
    """A module that `fully_shard` was applied to.

    Attributes:
        parameters: the sharded ones, in the order that they have in a collective's buffer.
        entered: whether this rank has run it, since the last backward pass.
        used: likewise, whether each parameter got a gradient from this rank.
    """

    def __init__(self, name: str, module: Any, guard: CopyGuard, owner: Owner) -> None:
        self.name, self._guard, self._owner = name, guard, owner
        guard.places = internals.fsdp_parameters(module)
        self.parameters: list[Tensor] = [getattr(*place) for place in guard.places]
        self.gather = Collective(name, self._stand_in_gather)
        self.reduce = Collective(name, self._stand_in_reduce)
        self._unwatched = set(range(len(self.parameters)))
        self.forget()
        module.set_custom_all_gather(_Call(self._own_gather))
        module.set_custom_reduce_scatter(_Call(self._own_reduce))
        module.set_reduce_scatter_unused_params(True, recurse=False)  # One layout on every rank.
        module.register_forward_pre_hook(torch.compiler.disable(self._enter))

    def forget(self) -> None:
        self.entered = self._unreduced = False
        self.used = [False] * len(self.parameters)
        self._without_gradient: list[bool] | None = None
        self._received: Tensor | None = None
        for copy in self._guard.copies:  # After an error, it has a gradient that was never reduced.
            copy.grad = None

    def finish_backward(self, used_anywhere: Sequence[bool]) -> None:
        """Take back the zeros of a parameter that no rank used: an optimizer would decay it."""
        self._add_received()
        for parameter, lacked, used in zip(
            self.parameters, self._without_gradient or (), used_anywhere
        ):
            if lacked and not used:
                parameter.grad = None
        self.forget()

    def _enter(self, _module: nn.Module, _inputs: object) -> None:
        self.entered = True
        for place in [p for p in self._unwatched if self.parameters[p].requires_grad]:
            gathered = self._guard.copies[place]
            gathered.register_post_accumulate_grad_hook(functools.partial(self._use, place))
            shards.mark_gathered(gathered, self.parameters[place])
            self._unwatched.remove(place)

    def _use(self, place: int, _gathered: Tensor) -> None:
        self.used[place] = self._unreduced = True

    def _own_gather(self, whole: Tensor, mine: Tensor) -> None:
        self._owner.wait_for(self.gather)
        self._all_gather(whole, mine)

    def _own_reduce(self, mine: Tensor, whole: Tensor) -> None:
        self._note_gradients()
        if not self._unreduced:  # As a pass ends, FSDP also reduces the units that never ran.
            mine.zero_()
            return
        self._unreduced = False
        self._owner.wait_for(self.reduce)
        self._reduce_scatter(mine, whole.zero_() if self._owner.sends_zeros() else whole)

    @torch.no_grad()
    def _stand_in_gather(self) -> None:
        dtype = self._owner.gathered_as
        with self._owner.standing_in():
            parts = [shards.padded(shards.local(p), self._rows(p)) for p in self.parameters]
            parts = [p.to(dtype) if dtype and p.is_floating_point() else p for p in parts]
            mixed = len({part.dtype for part in parts}) > 1
            mine = torch.cat([p.reshape(-1).view(torch.uint8 if mixed else p.dtype) for p in parts])
            self._all_gather(mine.new_empty(self._owner.layout.mesh.size() * len(mine)), mine)

    @torch.no_grad()
    def _stand_in_reduce(self) -> None:
        with self._owner.standing_in():
            if not (sizes := self._trained_sizes()):
                return
            self._note_gradients()
            first = next(shards.local(p) for p in self.parameters if p.requires_grad)
            dtype = torch.float32 if self._owner.gathered_as else first.dtype
            mine = first.new_empty(sum(sizes), dtype=dtype)
            self._reduce_scatter(mine, mine.new_zeros(self._owner.layout.mesh.size() * len(mine)))
            self._received = mine if self._received is None else self._received.add_(mine)
            if self._owner.is_idle():  # Or else FSDP may be adding to them, on another stream.
                self._add_received()

    @torch.no_grad()
    def _add_received(self) -> None:
        received, self._received = self._received, None
        if received is None:
            return
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        for parameter, piece in zip(trained, received.split(self._trained_sizes())):
            like = shards.local(parameter)
            rows = piece[: like.numel()].view(like.shape).to(like.dtype)
            if parameter.grad is None:
                parameter.grad = shards.from_local(rows, parameter)
            else:
                shards.local(parameter.grad).add_(rows)

    def _note_gradients(self) -> None:
        if self._without_gradient is None:
            self._without_gradient = [parameter.grad is None for parameter in self.parameters]

    def _all_gather(self, whole: Tensor, mine: Tensor) -> None:
        dist.all_gather_single(whole, mine, group=self._owner.layout.mesh.get_group())

    def _reduce_scatter(self, mine: Tensor, whole: Tensor) -> None:
        layout = self._owner.layout
        if whole.is_cpu:  # gloo's reduce-scatter is a whole all-reduce, and sends twice as much.
            parts = torch.empty_like(whole)
            dist.all_to_all_single(parts, whole, group=layout.mesh.get_group())
            torch.sum(parts.view(layout.mesh.size(), -1), 0, out=mine)
        else:
            dist.reduce_scatter_single(mine, whole, group=layout.mesh.get_group())
        if layout.replicas is not None:
            dist.all_reduce(mine, group=layout.replicas)
        mine.div_(layout.ranks)

    def _trained_sizes(self) -> list[int]:
        return [self._rows(p) * p.shape[1:].numel() for p in self.parameters if p.requires_grad]

    def _rows(self, parameter: Tensor) -> int:
        return shards.step(len(parameter), self._owner.layout.mesh.size())
