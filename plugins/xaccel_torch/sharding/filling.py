"""Where each of a model's tensors gets its values: a file, rank 0, or its modules' methods."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import xaccel
from xaccel.plugin import HostTensor, Ranks, note_progress, open_weights
from xaccel_torch import shards, tensors
from xaccel_torch.distributed.groups import Groups
from xaccel_torch.sharding import empty, saved_names
from xaccel_torch.sharding.empty import Slot
from xaccel_torch.weights import first_few

_PIECE_BYTES = 2**22


class Filling:
    """It checks all that it can as it is made, and so before the model changes."""

    def __init__(self, ranks: Ranks, model: nn.Module, source: Path | None, mesh: Any) -> None:
        self._ranks, self._model, self._mesh = ranks, model, mesh
        self.parameters = empty.slots_of(model, nn.Module.named_parameters)
        self.buffers = empty.slots_of(model, nn.Module.named_buffers)
        slots = [*self.parameters, *self.buffers]
        real = ranks.from_main([not slot.tensor.is_meta for slot in slots])
        self._on_main = {slot for slot, is_real in zip(slots, real) if is_real}
        self._saved: dict[Slot, HostTensor] = {}
        if source is not None:
            found = open_weights(ranks, source)
            with ranks.failing_together(xaccel.CheckpointError):
                self._match(found, source)
        unfilled = [slot for slot in slots if slot not in self._saved and slot not in self._on_main]
        if lost := [slot for slot in unfilled if slot in self.buffers]:
            raise xaccel.ConfigError(
                f"The buffer {lost[0].keys[0]!r} is on the meta device, so its values are lost. "
                "Build the model under backend.empty_weights(), which keeps buffers real."
            )
        self._initial = self._initialise(unfilled) if unfilled else {}

    def fill(self, slot: Slot, target: Tensor, groups: Groups) -> None:
        """Copy the slot's values, or this rank's rows of them, into `target`."""
        note_progress()
        rows = shards.local(target).detach()
        if slot in self._initial:
            rows.copy_(self._initial.pop(slot))
        elif slot in self._saved:
            self._read(
                self._saved[slot], rows, self._span(target)[0] if shards.count(target) else 0
            )
        elif groups.size > 1:
            whole = torch.empty(target.shape, dtype=target.dtype, device=rows.device)
            if self._ranks.is_main:
                whole.copy_(slot.tensor.detach())
            groups.broadcast([whole])
            rows.copy_(whole[slice(*self._span(whole))] if shards.count(target) else whole)

    def _span(self, tensor: Tensor) -> tuple[int, int]:
        return shards.span(len(tensor), self._mesh)

    def _read(self, saved: HostTensor, rows: Tensor, start: int) -> None:
        if not saved.shape:
            rows.copy_(tensors.from_host(saved))
            return
        step = max(1, _PIECE_BYTES * saved.shape[0] // max(saved.nbytes, 1))
        for piece in rows.split(step) if len(rows) else ():
            piece.copy_(tensors.from_host(saved.rows(start, start + len(piece))))
            start += len(piece)

    def _initialise(self, slots: list[Slot]) -> dict[Slot, Tensor]:
        def keep(whole: Tensor) -> Tensor:
            note_progress()
            is_sharded = self._mesh is not None and whole.ndim
            return whole[slice(*self._span(whole))].clone() if is_sharded else whole

        seed = self._ranks.from_main(int(torch.randint(2**31, (), device="cpu")))
        try:
            for slot in self.parameters:  # So that no method reaches one that has its values.
                slot.put(empty.without_values(slot.tensor))
            return empty.initial_values(self._model, slots, seed, keep)
        finally:
            for slot in self.parameters:
                slot.put(slot.tensor)

    def _match(self, found: Mapping[str, HostTensor], source: Path) -> None:
        stated, taken, missing = self._model.state_dict().keys(), set[str](), []
        for slot in [*self.parameters, *(b for b in self.buffers if b.keys[0] in stated)]:
            tried = (saved_names.find(self._model, key, slot.tensor, found) for key in slot.keys)
            if not (matches := list(filter(None, tried))):
                missing += [] if empty.is_adapter(slot) else [slot]
                continue
            taken.update(*(names for names, _ in matches))
            self._saved[slot] = saved = matches[0][1]
            if saved.shape != tuple(slot.tensor.shape):
                raise xaccel.CheckpointError(
                    f"{slot.keys[0]!r} has the shape {tuple(slot.tensor.shape)} in the model, and "
                    f"{saved.shape} in {source}. Build the model from that folder's config."
                )
        # A part that was built outside empty_weights, such as a new head, is meant to be new.
        partly_empty = any(slot not in self._on_main for slot in self.parameters)
        lacking = [s for s in missing if not (partly_empty and s in self._on_main)]
        if lacking:
            raise xaccel.CheckpointError(
                f"{source} lacks {_names(lacking)}. Build the model as it was saved, "
                "and any new part outside empty_weights. If its library converts weights as it "
                "loads them, load the model with that, and leave out weights=."
            )
        if missing:
            self._ranks.notice(f"{source} lacks {_names(missing)}, left as built.")
        if unused := [repr(name) for name in found if name not in taken]:
            self._ranks.notice(f"The model has no place for {first_few(unused)} in {source}.")


def _names(slots: list[Slot]) -> str:
    return first_few([repr(slot.keys[0]) for slot in slots])
