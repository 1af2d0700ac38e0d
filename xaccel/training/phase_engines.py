"""Runs an update's phases in turn, each on an engine of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Union

from xaccel.contract.engine import Engine, WindowItem, skipping_empty
from xaccel.contract.metrics import Metrics, Observation
from xaccel.contract.types import Batch, Optimizer, Step, Tensor, Tree
from xaccel.contract.watching import Culprit
from xaccel.errors import ConfigError, DivergedError
from xaccel.training.phases import Phase
from xaccel.training.recipe import Recipe


class Turn(NamedTuple):
    phase: Phase
    optimizers: list[Optimizer]
    engine: Engine


class PhaseEngines:
    """It stands for one `Engine`, except that it has `run_phases` in place of `run_window`."""

    applying = False
    most_updates = 1

    def __init__(self, name: str, recipe: Recipe, make_engine: Callable[[Recipe], Engine]) -> None:
        recipes = [recipe.for_phase(phase) for phase in recipe.phases]
        self.turns = [Turn(p, r.optimizers, make_engine(r)) for p, r in zip(recipe.phases, recipes)]
        self._first, self._first_stepped = self.turns[0].engine, False
        self.observes = self._first.observes
        self._skips = dict.fromkeys((phase.name for phase in recipe.phases), 0)
        self._scaler = recipe.scaler
        self._observers: dict[str, Turn] = {}
        if not self._first.takes_turns:
            raise ConfigError(f"{name} has no phases. Write a loop of your own.")

    def run_phases(
        self, batches: list[WindowItem], updates: int
    ) -> Iterator[tuple[Turn, list[Metrics | None], bool]]:
        """Each phase that is due, once it has run: with its results, and whether it applied."""
        self._first_stepped = False
        for turn in self.turns:
            if updates % turn.phase.every == 0:
                try:
                    found, applied = turn.engine.run_window(skipping_empty(turn.engine, batches))
                finally:
                    self.applying |= turn.engine.applying
                    turn.engine.applying = False
                self._first_stepped |= applied and turn.engine is self._first
                yield turn, [metrics and self._named(turn, metrics) for metrics in found], applied

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for turn in self.turns:
                stack.enter_context(turn.engine.training())
            yield

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for turn in self.turns:
                stack.enter_context(turn.engine.evaluating())
            yield

    def evaluate(self, batch: Batch, rows: int) -> Metrics:
        found = (self._named(turn, turn.engine.evaluate(batch, rows)) for turn in self.turns)
        return {name: metric for metrics in found for name, metric in metrics.items()}

    def skip_batch(self) -> None:
        for turn in self.turns:
            turn.engine.skip_batch()

    def predictor(self, step: Step | None) -> Callable[[Batch], Tree]:
        return self._first.predictor(step)

    def discard(self) -> None:
        for turn in self.turns:
            turn.engine.discard()

    def carry_flags(self, flags: Callable[[], tuple[bool, ...]]) -> None:
        for turn in self.turns:
            turn.engine.carry_flags(flags)

    def take_carried_flags(self) -> tuple[bool, ...] | None:
        """Those of the last phase that ran, which has seen the most."""
        carried = [turn.engine.take_carried_flags() for turn in self.turns]
        return next(filter(None, reversed(carried)), None)

    def take_peak_memory(self) -> int | None:
        return self._first.take_peak_memory()

    def want_grad_norm(self, wanted: bool) -> None:
        self._first.want_grad_norm(wanted)

    def take_grad_norm(self) -> Tensor | None:
        """The first phase's, as `loss` is, if that stepped in this update."""
        return self._first.take_grad_norm() if self._first_stepped else None

    def find_culprit(self, batches: list[WindowItem]) -> Culprit | None:
        """The phase that has overflowed most is suspected first. Every rank must run them all."""
        turns = sorted(self.turns, key=lambda turn: -self._skips[turn.phase.name])
        found = [turn.engine.find_culprit(skipping_empty(turn.engine, batches)) for turn in turns]
        return next(filter(None, found), None)

    def count_skips(self, name: str, applied: bool) -> None:
        """The scaler counts skips in a row too, but another phase's steps end each such row."""
        self._skips[name] = 0 if applied else self._skips[name] + 1
        if self._scaler is not None and self._skips[name] >= self._scaler.max_skips:
            raise DivergedError(
                f"The phase {name!r} overflowed {self._skips[name]} times in a row. Look for NaN "
                "in its step, or lower its learning rate."
            )

    def _named(self, turn: Turn, metrics: Metrics) -> Metrics:
        """A stateful metric keeps the name that the runner was given for it."""
        for name in (name for name in metrics if isinstance(metrics[name], Observation)):
            if self._observers.setdefault(name, turn) is not turn:
                raise ConfigError(f"Two phases return {name!r}. Give each a metric of its own.")
        named = {
            name if isinstance(metric, Observation) else f"{turn.phase.name}/{name}": metric
            for name, metric in metrics.items()
        }
        return {"loss": metrics["loss"], **named} if turn is self.turns[0] else named


Engines = Union[Engine, PhaseEngines]
