"""Steps only the rows that a sparse gradient has, and their state.

torch's own sparse steps cover few formulas, and call `sparse_mask`, which an NPU lacks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from xaccel.plugin import Settings, initial_slots
from xaccel_torch import internals, screening, shards
from xaccel_torch.optimizers.formulas import Formula, numbers_of


def moves_every_row(group: Settings) -> bool:
    return bool(group["weight_decay"] or group.get("momentum"))


def only_adds(name: str, group: Settings) -> bool:
    """Whether a row may come twice in a gradient, which then needs no read-back."""
    return name == "sgd" and not moves_every_row(group)


@torch.no_grad()
def step_rows(optimizer: Optimizer, name: str, group: Settings, tables: list[Tensor]) -> None:
    """The gradients are coalesced, unless it `only_adds`. Tables that are alike step as one."""
    formula, numbers, starts = (
        Formula.of(name, group),
        numbers_of(group),
        initial_slots(name, group),
    )
    alike: dict[tuple[Any, ...], list[Tensor]] = {}
    for table in tables:
        state = optimizer.state[table]
        missing = [slot for slot in starts if state.get(slot) is None]
        for slot in missing:
            state[slot] = torch.full_like(table, starts[slot])
        steps = 1.0
        if name != "sgd":  # As in torch.optim, which keeps no count for that.
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            steps = state["step"].item() + 1
            state["step"].fill_(steps)
        kind = steps, bool(missing), table.shape[1:], table.dtype, table.device
        alike.setdefault(kind, []).append(table)
    for (steps, fresh, *_), some in alike.items():
        rows, weights = _Rows(some), list(map(internals.local_rows, some))
        if only_adds(name, group):
            with screening.changing_rows(some, rows.gradient):
                rows.add(weights, numbers.lr if formula.maximize else -numbers.lr)
            continue
        factors = formula.factors(numbers, torch.tensor(steps, dtype=torch.float64, device="cpu"))
        slots = {k: [internals.local_rows(optimizer.state[t][k]) for t in some] for k in starts}
        old = {slot: rows.read(tensors) for slot, tensors in slots.items()}
        weight, new = formula.step(
            numbers, rows.read(weights), rows.gradient, old, factors.tolist(), fresh
        )
        with screening.changing_rows(some, weight):
            rows.write(weights, weight)
        for slot, tensors in slots.items():
            rows.write(tensors, new[slot])


class _Rows:
    """The rows that some tables' gradients have, end to end."""

    def __init__(self, tables: list[Any]) -> None:
        indices, values = zip(*(internals.sparse_parts(table.grad) for table in tables))
        self.gradient = values[0] if len(values) == 1 else torch.cat(values)
        self._counts = [each.shape[0] for each in values]
        self._places = [each[0] for each in indices]
        for number, first in enumerate(map(shards.first_row, tables)):
            if first:
                self._places[number] = self._places[number] - first

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        rows = torch.empty_like(self.gradient)
        for tensor, places, part in zip(tensors, self._places, rows.split_with_sizes(self._counts)):
            torch.index_select(tensor, 0, places, out=part)
        return rows

    def write(self, tensors: Sequence[Tensor], rows: Tensor) -> None:
        in_numpy = rows.is_cpu and rows.dtype is torch.float32 and rows.numel()
        if in_numpy and all(each.is_contiguous() for each in tensors):
            self._put(tensors, rows)
            return
        for tensor, places, part in zip(tensors, self._places, rows.split_with_sizes(self._counts)):
            tensor.index_copy_(0, places, part)

    def _put(self, tensors: Sequence[Tensor], rows: Tensor) -> None:
        """torch copies element by element. NumPy takes half as long, with a row as one item."""
        row, start = np.dtype((np.void, rows.nbytes // len(rows))), 0
        items = rows.numpy().ravel().view(row)
        for tensor, places, count in zip(tensors, self._places, self._counts):
            if count:
                tensor.numpy().ravel().view(row).put(places.numpy(), items[start : start + count])
            start += count
        torch.autograd.graph.increment_version(tensors)

    def add(self, tensors: Sequence[Tensor], rate: float) -> None:
        parts = self.gradient.split_with_sizes(self._counts)
        for tensor, places, part in zip(tensors, self._places, parts):
            tensor.index_add_(0, places, part, alpha=rate)
