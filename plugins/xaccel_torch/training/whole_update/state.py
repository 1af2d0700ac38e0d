"""The optimizers' settings and state, as the inputs of a graph that changes them in place."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import xaccel
from xaccel.plugin import Settings, initial_slots
from xaccel_torch import optimizer_internals
from xaccel_torch.optimizers.formulas import Formula, Slots, numbers_of
from xaccel_torch.optimizers.gradients import GradientGuard
from xaccel_torch.optimizers.sharded import StepCheck
from xaccel_torch.optimizers.state import CLASSES, parameters_of

_NAMES = {kind: name for name, kind in CLASSES.items()}


def cannot_capture(cause: str) -> xaccel.ConfigError:
    return xaccel.ConfigError(
        f'compile="update" cannot capture this update: {cause}. Use compile=True, which compiles '
        "what it can of the step."
    )


class Held(NamedTuple):
    """A parameter in an optimizer. `row` is its group's in `OptimizerInputs.numbers`."""

    parameter: Tensor
    optimizer: Optimizer
    group: Settings
    row: int
    formula: Formula

    def slots(self) -> Slots:
        """The optimizer's, with any that it has yet to make. It does not get those from here."""
        parameter, known = self.parameter, self.optimizer.state.get(self.parameter, {})
        slots = {
            key: torch.full_like(parameter.detach(), start)
            if known.get(key) is None
            else known[key]
            for key, start in initial_slots(self.formula.name, self.group).items()
        }
        if self.formula.name != "sgd":
            step = known.get("step", 0.0)
            slots["step"] = torch.as_tensor(step, dtype=torch.float32, device=parameter.device)
        return slots

    def is_fresh(self) -> bool:
        known = self.optimizer.state.get(self.parameter, {})
        return self.formula.dampened and known.get("momentum_buffer") is None


class OptimizerInputs:
    """The optimizers' parameters and hyperparameters, in the form that a graph takes.

    Attributes:
        held: by the parameter's id. It is a new dict whenever a graph would have to change.
        numbers: a row for each group, and then one whose first number is the loss scale.
    """

    def __init__(self, optimizers: list[Optimizer], device: torch.device) -> None:
        self._optimizers, self._device = optimizers, device
        self._settings: object = None
        self._structure: object = None
        self._groups: list[Settings] = []
        self._rates: list[float] = []
        self.held: dict[int, Held] = {}
        self.dampened: list[Held] = []
        self.numbers = torch.empty(0)
        for optimizer in optimizers:
            if type(optimizer) not in _NAMES:
                raise cannot_capture(
                    "it has the formulas of torch.optim's SGD, Adam, AdamW, Adagrad and RMSprop, "
                    f"and not {type(optimizer).__name__}'s"
                )
        if any(each.is_complex() for each in parameters_of(optimizers)):
            raise cannot_capture("a parameter is complex")

    def refresh(self, scale: float) -> None:
        """Before each update, since a schedule or a callback may have changed anything."""
        groups = [(each, group) for each in self._optimizers for group in each.param_groups]
        settings = [scale, *map(_snapshot, groups)]
        if optimizer_internals.has_hooks(self._optimizers, (GradientGuard, StepCheck)):
            raise cannot_capture("an optimizer or a parameter has a hook, which would never run")
        if settings == self._settings:
            return
        formulas = [Formula.of(_NAMES[type(optimizer)], group) for optimizer, group in groups]
        structure = formulas, [each[0] for each in settings[1:]]  # type: ignore[index]
        rows = [numbers_of(group) for _, group in groups]
        rows.append(rows[0]._replace(lr=scale))
        if structure != self._structure:
            self.held = {
                id(parameter): Held(parameter, *pair, row, formula)
                for row, (pair, formula) in enumerate(zip(groups, formulas))
                for parameter in pair[1]["params"]
            }
            self.dampened = [each for each in self.held.values() if each.formula.dampened]
            wide = any(each.parameter.dtype == torch.float64 for each in self.held.values())
            dtype = torch.float64 if wide else torch.float32
            self.numbers = torch.empty((len(rows), len(rows[0])), dtype=dtype, device=self._device)
        values = torch.tensor(rows, dtype=self.numbers.dtype, device="cpu")
        self.numbers.copy_(
            values if self.numbers.is_cpu else values.pin_memory(), non_blocking=True
        )
        self._settings, self._structure = settings, structure
        self._groups = [group for _, group in groups]
        self._rates = [float(group["lr"]) for group in self._groups]

    def rates_have_moved(self) -> bool:
        """Since the last `refresh`. This is far quicker to ask."""
        return [group["lr"] for group in self._groups] != self._rates


def _snapshot(pair: tuple[Optimizer, Settings]) -> tuple[Any, ...]:
    """A load replaces the state and the groups, and a scheduler may change a tensor in place."""
    optimizer, group = pair
    holders = id(optimizer.state), id(group), *map(id, group["params"])
    return holders, {**group, "params": None, "lr": float(group["lr"])}
