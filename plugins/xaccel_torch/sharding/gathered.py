"""`backend.gathered`."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import xaccel
from xaccel.plugin import Ranks, note_progress
from xaccel_torch import internals, shards
from xaccel_torch.placement import SHARDED, sharding_of
from xaccel_torch.sharding import outside
from xaccel_torch.sharding.model import ShardedModel


class _Whole:
    """A sharded parameter, and the ordinary one that stands in its places.

    Attributes:
        fingerprint: on rank 0 outside a step, where it may change any rank's elements alone.
    """

    def __init__(
        self, parameter: Tensor, places: list[tuple[nn.Module, str]], ranks: Ranks | None
    ) -> None:
        note_progress()
        self.parameter, self._places = parameter, places
        self.whole = nn.Parameter(shards.unsharded(parameter, ranks), parameter.requires_grad)
        if parameter.requires_grad:
            self.whole.register_post_accumulate_grad_hook(outside.refuse_training)
        self.fingerprint: bytes | None = None
        self._version = internals.version(self.whole)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        before = [(m, n, internals.held(m, n), vars(m).get(n)) for m, n in self._places]
        for module, name in self._places:
            setattr(module, name, self.whole)
        try:
            yield
        finally:
            self.last: Any = getattr(*self._places[0], None)
            shards.mark_replaced(self.whole)
            for module, name, held, attribute in before:
                setattr(module, name, held)
                vars(module).update({} if attribute is None else {name: attribute})

    def fits(self) -> bool:
        return isinstance(self.last, Tensor) and self.last.shape == self.parameter.shape

    def has_changed(self) -> bool:
        """A change through `data` leaves the version, so the values are compared too."""
        last, own = self.last, shards.local(self.parameter)
        same = last is self.whole and (last.dtype, last.device) == (own.dtype, own.device)
        if not same or internals.version(last) != self._version:
            return True
        if self.fingerprint is not None:
            return self.fingerprint != _fingerprint(last)
        return not own.equal(last[shards.box(self.parameter)])


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    if any(map(shards.is_table, model.parameters())):
        raise xaccel.ConfigError(
            "backend.gathered cannot put a split table on every device. Read one with "
            "backend.to_numpy(table.weight), or save the model and use `xaccel export`."
        )
    found = [vars(module)[SHARDED] for module in model.modules() if SHARDED in vars(module)]
    if not found and any(map(shards.count, model.parameters())):
        sharding_of(model)  # It refuses a part of a sharded model.
    with contextlib.ExitStack() as stack:
        for sharded in found:
            stack.enter_context(_gathered(sharded))
        yield


@contextlib.contextmanager
def _gathered(sharded: ShardedModel) -> Iterator[None]:
    passes = sharded.passes
    in_step = passes.in_scope
    if in_step:  # Other ranks may have no rows, and then stand in.
        passes.order.wait_for(sharded.gather_all)
    else:
        sharded.weights.end_forward()
    ranks = None if in_step else sharded.host.ranks
    with torch.inference_mode(False), torch.no_grad():
        wholes = [_Whole(parameter, places, ranks) for parameter, places in _places(sharded)]
        if ranks is not None:
            _take_fingerprints(ranks, wholes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(sharded.additions.taken_off())
        for whole in wholes:
            stack.enter_context(whole.in_place())
        sharded.is_gathered = True
        stack.callback(setattr, sharded, "is_gathered", False)
        yield
    torch.clear_autocast_cache()  # An open autocast would keep its casts of the whole weights.
    with torch.no_grad():
        if not in_step:
            _keep_edits(sharded, wholes)
        elif any(not whole.fits() or whole.has_changed() for whole in wholes):
            raise xaccel.ConfigError(
                "A weight was changed inside backend.gathered in a step, where some ranks may not "
                "be running. Change it between updates, as in a callback."
            )


def _places(sharded: ShardedModel) -> list[tuple[Tensor, list[tuple[nn.Module, str]]]]:
    """Each sharded parameter's. In a step, some hold FSDP's copy of it."""
    parameters = sharded.weights.parameters
    places: dict[int, list[tuple[nn.Module, str]]] = {id(each): [] for each in parameters}
    originals = {id(c): p for unit in sharded.units for c, p in zip(unit.copies, unit.parameters)}
    for module in sharded.model.modules():
        for name, held in module.named_parameters(recurse=False, remove_duplicate=False):
            places.get(id(originals.get(id(held), held)), []).append((module, name))
    if not all(places.values()):
        raise xaccel.ConfigError(outside.REPLACED)
    return [(parameter, places[id(parameter)]) for parameter in parameters]


def _keep_edits(sharded: ShardedModel, wholes: list[_Whole]) -> None:
    host, fits = sharded.host, all(whole.fits() for whole in wholes)
    misfit, *changed = host.ranks.any(not fits, *(fits and each.has_changed() for each in wholes))
    if misfit:
        raise xaccel.ConfigError(
            "A weight was resized or removed inside backend.gathered, so no edit was kept. Change "
            "the model's structure before backend.shard."
        )
    host.groups.broadcast(sharded.whole)
    for whole, has_changed in zip(wholes, changed):
        whole.parameter.requires_grad = whole.last.requires_grad
        if has_changed:
            note_progress()
            own = shards.local(whole.parameter)
            values = whole.last.detach().to(own).contiguous()
            host.groups.broadcast([values])
            own.copy_(values[shards.box(whole.parameter)])


def _take_fingerprints(ranks: Ranks, wholes: list[_Whole]) -> None:
    """Every rank has the same values now, so each reads an equal share of them for rank 0."""
    sizes = [each.whole.numel() for each in wholes]
    mine = [
        _fingerprint(each.whole)
        for each, end in zip(wholes, itertools.accumulate(sizes))
        if end * ranks.size // (sum(sizes) + 1) == ranks.rank
    ]
    shared = itertools.chain(*ranks.share(mine))
    for each, fingerprint in zip(wholes, shared) if ranks.is_main else ():
        each.fingerprint = fingerprint


def _fingerprint(tensor: Tensor) -> bytes:
    """The sum of its bits, which shows the least change, and a projection of each row.

    The sum wraps around, and alone would miss a row that is doubled, negated or reordered.
    """
    bits = tensor.detach().reshape(-1).view(torch.uint8)
    total = (bits if len(bits) % 4 else bits.view(torch.int32)).sum(dtype=torch.int32)
    rows = tensor.detach().unsqueeze(-1).flatten(1)
    is_float = rows.is_complex() or (rows.is_floating_point() and rows.element_size() > 1)
    rows = rows if is_float else rows.float()
    direction = torch.arange(rows.shape[1], dtype=torch.float32, device=rows.device).cos()
    parts = [
        each.reshape(-1).view(torch.uint8) for each in (total, rows.mv(direction.to(rows.dtype)))
    ]
    return hashlib.blake2b(torch.cat(parts).cpu().numpy().data, digest_size=16).digest()
