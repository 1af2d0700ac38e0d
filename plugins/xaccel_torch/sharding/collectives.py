"""A unit's all-gather and reduce-scatter.

FSDP makes them on a rank that runs the unit. Any other rank stands in: it sends its rows of the
weights, or zeros for the gradients, so that the collective can complete.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from xaccel_torch import shards
from xaccel_torch.sharding import fsdp_internals
from xaccel_torch.sharding.collective_order import Collective
from xaccel_torch.sharding.guards import CopyGuard


class Layout(NamedTuple):
    """Where this rank is among those that hold a model.

    Attributes:
        mesh: FSDP's, whose ranks divide the rows.
        replicas: the group of the ranks that hold the same elements, if any do.
        ranks: over how many the gradients are averaged.
        grid: with tensor parallelism, the mesh of one copy: its tensor axis, and then FSDP's.
    """

    mesh: Any
    replicas: Any
    ranks: int
    grid: Any = None


class Owner(Protocol):
    """What a unit needs of its `FullyShardedWeights`."""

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
        unrounded: whether each is gathered in its own dtype, whatever the precision.
        entered: whether this rank has run it, since the last backward pass.
        used: likewise, whether each parameter got a gradient from this rank.
    """

    def __init__(self, name: str, module: Any, guard: CopyGuard, owner: Owner) -> None:
        self.name, self._guard, self._owner = name, guard, owner
        guard.places = fsdp_internals.fsdp_parameters(module)
        self.parameters: list[Tensor] = [getattr(*place) for place in guard.places]
        self.gather = Collective(name, self._stand_in_gather)
        self.reduce = Collective(name, self._stand_in_reduce)
        self.unrounded = [False] * len(self.parameters)
        self._unwatched = set(range(len(self.parameters)))
        self.forget()
        module.set_custom_all_gather(_Call(self._own_gather))
        module.set_custom_reduce_scatter(_Call(self._own_reduce))
        # Or in some dtypes FSDP would divide too, and only on the ranks that run the unit.
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(1.0)
        module.register_forward_pre_hook(torch.compiler.disable(self._enter))

    @property
    def copies(self) -> list[Tensor]:
        """What a forward pass sees in the parameters' places, once one has run."""
        return self._guard.copies

    def forget(self) -> None:
        self.entered = False
        self.used = [False] * len(self.parameters)
        self._without_gradient: list[bool] | None = None
        self._received: Tensor | None = None
        self._left_over: list[tuple[Tensor, Tensor]] = []
        self.drop_unreduced()

    def drop_unreduced(self) -> None:
        """After an error, the gathered copies may still have gradients."""
        self._unreduced: set[int] = set()
        for copy in self._guard.copies:
            copy.grad = None

    def finish_backward(self, used_anywhere: Sequence[bool]) -> None:
        """Take back the zeros of a parameter that no rank used: an optimizer would decay it."""
        self._add_received()
        for parameter, piece in self._left_over:
            _add_gradient(parameter, piece)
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
            # The garbage collector cannot see through this hook, so it must not hold the model.
            use = functools.partial(Unit._use, weakref.proxy(self), place)
            gathered.register_post_accumulate_grad_hook(use)
            shards.mark_gathered(gathered, self.parameters[place])
            self._unwatched.remove(place)

    def _use(self, place: int, gathered: Any) -> None:
        self.used[place] = True
        self._unreduced.add(place)
        if self.unrounded[place]:  # FSDP takes a unit's gradients in one dtype.
            gathered.grad.data = gathered.grad.to(self._owner.gathered_as)

    def _own_gather(self, whole: Tensor, mine: Tensor) -> None:
        self._owner.wait_for(self.gather)
        self._all_gather(whole, mine)

    def _own_reduce(self, mine: Tensor, whole: Tensor) -> None:
        self._note_gradients()
        present, self._unreduced = self._unreduced, set()
        self._owner.wait_for(self.reduce)
        if self._owner.sends_zeros():
            whole.zero_()
        trained = [place for place, each in enumerate(self.parameters) if each.requires_grad]
        if present.issuperset(trained):
            self._reduce_scatter(mine, whole)
            return
        # FSDP leaves out the parameters that this rank did not use, but another rank may have.
        sizes, ranks = dict(zip(trained, self._trained_sizes())), self._owner.layout.mesh.size()
        given = iter(whole.view(ranks, -1).split([sizes[p] for p in sorted(present)], 1))
        columns = [next(given) if p in present else whole.new_zeros(ranks, sizes[p]) for p in sizes]
        total = mine.new_empty(sum(sizes.values()))
        self._reduce_scatter(total, torch.cat(columns, 1).view(-1))
        pieces = dict(zip(trained, total.split(list(sizes.values()))))
        torch.cat([pieces.pop(place) for place in sorted(present)], out=mine)
        self._left_over += [(self.parameters[p], piece.clone()) for p, piece in pieces.items()]

    @torch.no_grad()
    def _stand_in_gather(self) -> None:
        dtype = self._owner.gathered_as
        with self._owner.standing_in():
            parts = [
                shards.padded(shards.local(p), shards.tiling_of(p).step) for p in self.parameters
            ]
            parts = [
                p.to(dtype) if dtype and p.is_floating_point() and not unrounded else p
                for p, unrounded in zip(parts, self.unrounded)
            ]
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
            _add_gradient(parameter, piece)

    def _note_gradients(self) -> None:
        if self._without_gradient is None:
            self._without_gradient = [parameter.grad is None for parameter in self.parameters]

    def _all_gather(self, whole: Tensor, mine: Tensor) -> None:
        shards.all_gather(whole, mine, self._owner.layout.mesh.get_group())

    def _reduce_scatter(self, mine: Tensor, whole: Tensor) -> None:
        layout = self._owner.layout
        if whole.is_cpu:  # gloo's reduce-scatter is a whole all-reduce, and sends twice as much.
            parts = torch.empty_like(whole)
            dist.all_to_all_single(parts, whole, group=layout.mesh.get_group())
            torch.sum(parts.view(layout.mesh.size(), -1), 0, out=mine)
        else:
            renamed = getattr(dist, "reduce_scatter_single", None)  # In torch 2.13.
            (renamed or dist.reduce_scatter_tensor)(mine, whole, group=layout.mesh.get_group())
        if layout.replicas is not None:
            dist.all_reduce(mine, group=layout.replicas)
        mine.div_(layout.ranks)

    def _trained_sizes(self) -> list[int]:
        tilings = [shards.tiling_of(p) for p in self.parameters if p.requires_grad]
        return [tiling.step * math.prod(tiling.part_shape[1:]) for tiling in tilings]


@torch.no_grad()
def _add_gradient(parameter: Tensor, flat: Tensor) -> None:
    like = shards.local(parameter)
    rows = flat[: like.numel()].view(like.shape).to(like.dtype)
    if parameter.grad is None:
        parameter.grad = shards.from_local(rows, parameter)
    else:
        shards.local(parameter.grad).add_(rows)
