"""Phases: optimizers that take turns in each update, as a GAN's do. An ordinary run has one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from xaccel.arguments import whole
from xaccel.contract.engine import Engine, UpdateResult
from xaccel.contract.metrics import Metrics, Observation, Unmeasured
from xaccel.contract.types import Batch, Optimizer, Step, Tree
from xaccel.errors import ConfigError, DivergedError
from xaccel.training.callback_list import entered


@dataclass(frozen=True, init=False)
class Phase:
    """A step and its optimizer, for `backend.runner(model, phases=[...])`.

    Each update runs the phases in order on the same batches. A phase's gradient reaches its own
    optimizer alone, and it sees the weights that the phase before it left.

    Args:
        name: its loss and metrics are reported as `<name>/loss` and so on.
        optimizer: one, or a list.
        step: as for `backend.runner`.
        every: it runs only when `runner.updates % every == 0`.

    Example:
        ```py
        critic = xaccel.Phase("critic", critic_optimizer, critic_step)
        generator = xaccel.Phase("generator", generator_optimizer, generator_step, every=5)
        runner = backend.runner(model, phases=[critic, generator])
        ```
    """

    name: str
    optimizer: Optimizer = field(repr=False)
    step: Step
    every: int

    def __init__(self, name: str, optimizer: Optimizer, step: Step, *, every: int = 1) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A phase's name must be a text, not {name!r}.")
        if not callable(step) or optimizer is None or optimizer in ([], ()):
            raise ConfigError(f"The phase {name!r} needs an optimizer, and then a step function.")
        vars(self).update(name=name, optimizer=optimizer, step=step, every=whole("every", every))


def check_phases(phases: Iterable[Phase]) -> list[Phase]:
    listed = list(phases) if isinstance(phases, Iterable) else []
    if not listed or not all(isinstance(phase, Phase) for phase in listed):
        raise ConfigError("phases must be a list of xaccel.Phase(name, optimizer, step).")
    if len({phase.name for phase in listed}) < len(listed):
        raise ConfigError("Two phases have one name. Give each its own.")
    for phase, other in itertools.permutations(listed, 2):
        if other.name.startswith(f"{phase.name}/"):
            raise ConfigError(
                f"The phase {other.name!r} would pass for a metric of {phase.name!r}. Rename one."
            )
    return listed


@dataclass
class PhaseEngine:
    """A phase as the loop runs it. An ordinary run's has the name ""."""

    name: str
    every: int
    optimizers: list[Optimizer]
    engine: Engine
    skips: int = 0

    def count_skips(self, applied: bool, most: int) -> None:
        """The scaler counts skips in a row too, but another phase's steps end each such row."""
        self.skips = 0 if applied else self.skips + 1
        if self.name and self.skips >= most:
            raise DivergedError(
                f"The phase {self.name!r} overflowed {self.skips} times in a row. Look for NaN in "
                "its step, or lower its learning rate."
            )


class PhaseEngines:
    """A runner's phases, in order. The first gives the run's `loss` and its gradient norm."""

    def __init__(self, phases: list[PhaseEngine]) -> None:
        self._phases, self.first = phases, phases[0]
        self._always_due = all(phase.every == 1 for phase in phases)
        self._observed_by: dict[str, PhaseEngine] = {}

    def mode(self, *, training: bool) -> AbstractContextManager[object]:
        return entered(phase.engine.mode(training) for phase in self._phases)

    def due(self, updates: int) -> list[PhaseEngine]:
        if self._always_due:
            return self._phases
        return [phase for phase in self._phases if updates % phase.every == 0]

    def combine(self, due: list[PhaseEngine], results: list[UpdateResult]) -> UpdateResult:
        """One result for an update. A phase that overflowed is left out of the loss and metrics."""
        if not self.first.name and results[0].applied:
            return results[0]
        applied = [(phase, result) for phase, result in zip(due, results) if result.applied]
        metrics = [self._named(phase, each) for phase, result in applied for each in result.metrics]
        norm = next((result.grad_norm for phase, result in applied if phase is self.first), None)
        return UpdateResult(metrics, bool(applied) or not due, norm)

    def evaluate(self, batch: Batch, rows: int) -> Metrics | Unmeasured | None:
        if not self.first.name:
            return self.first.engine.evaluate(batch, rows)
        found: Metrics = {}
        for phase in self._phases:  # Each has a step, so none leaves its batch unmeasured.
            if isinstance(metrics := phase.engine.evaluate(batch, rows), dict):
                found.update(self._named(phase, metrics))
        return found

    def predict(self, batch: Batch, step: Step | None) -> Tree:
        return self.first.engine.predict(batch, step)

    def most_overflowed_first(self) -> list[Engine]:
        return [phase.engine for phase in sorted(self._phases, key=lambda phase: -phase.skips)]

    def _named(self, phase: PhaseEngine, metrics: Metrics) -> Metrics:
        """Each as `<phase>/<name>`. A stateful metric keeps the name that the runner was given."""
        named = {"loss": metrics["loss"]} if phase is self.first else {}
        for name, value in metrics.items():
            if not isinstance(value, Observation):
                named[f"{phase.name}/{name}"] = value
            elif self._observed_by.setdefault(name, phase) is phase:
                named[name] = value
            else:
                raise ConfigError(f"Two phases return {name!r}. Give each a metric of its own.")
        return named
