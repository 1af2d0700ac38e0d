"""The runner's engine for a sharded model. A rank without rows runs no step, but stands in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

import xaccel
from xaccel.plugin import Batch, Metrics, Recipe, State, Step, mark, tree
from xaccel_torch import internals, shards
from xaccel_torch.optimizers.state import parameters_of
from xaccel_torch.parallel.gather import Gathers
from xaccel_torch.parallel.strategy import Strategy
from xaccel_torch.sharding.model import ShardedModel, require_gathered
from xaccel_torch.sharding.turns import Point, Turns
from xaccel_torch.training.empty_batches import is_known_zero
from xaccel_torch.training.engine import EngineHost, TorchEngine
from xaccel_torch.training.graph_outputs import copying_metrics
from xaccel_torch.training.metrics import kept, loss_of

_INFERENCE = "inference"


class _Gathers(Gathers):
    """`backend.gather` in a step. The ranks first finish their pending collectives."""

    def __init__(self, host: EngineHost, turns: Turns) -> None:
        super().__init__(host.ranks, host.groups.device, host.device)
        self._turns = turns

    def finish_pass(self, *, idle: bool) -> None:
        while self._turns.meet(Point.END) is Point.GATHER:
            self._exchange(self._batch + idle, "the end of its pass", None)

    def _meet(self, action: str, value: State = None) -> list[State]:
        self._turns.meet(Point.GATHER)
        return super()._meet(action, value)


class ShardedEngine(TorchEngine):
    """Shards add up the ranks' gradients after every batch, so all must use one divisor."""

    one_divisor = True

    def __init__(self, host: EngineHost, recipe: Recipe, sharded: ShardedModel) -> None:
        super().__init__(host, recipe, Strategy())  # The passes here do the reducing.
        own = set(map(id, recipe.model.parameters()))
        if any(shards.count(p) and id(p) not in own for p in parameters_of(recipe.optimizers)):
            raise xaccel.ConfigError(
                "An optimizer holds parameters of another sharded model. Put both in one "
                "nn.ModuleDict, and give that to backend.shard and to the runner."
            )
        sharded.use_precision(recipe.precision)
        self._sharded, self._passes, self._turns = sharded, sharded.passes, sharded.passes.turns
        self._step = copying_metrics(self._in_precision(self._objective), host.device)
        self._step_gathers = _Gathers(host, self._turns)
        self._find_buffers = internals.buffer_finder(recipe.model)
        self._name = object()  # Of this engine's plans.
        self._inferring = self._window_open = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._get_ready()
        with super().training():
            yield

    def add(self, batch: Batch, rows: int, last: bool) -> Metrics | None:
        metrics, more = self._train_batch(batch, rows, last)
        while last and more:
            _, more = self._train_batch(None, 0, last)
        self._window_open = not last
        return metrics

    def skip_batch(self) -> None:
        if self._inferring:
            self._infer(None, Point.EMPTY_BATCH)
        else:
            self._train_batch(None, 0, False)

    def discard(self) -> None:
        self._window_open = False
        self._passes.abandon()
        super().discard()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._get_ready()
        self._host.groups.broadcast(self._find_buffers())
        self._inferring = True
        try:
            with super().evaluating():
                yield
                while self._infer(None, Point.END)[0] is not Point.END:
                    pass
        finally:
            self._inferring = False
            # The next may be another step, and generation makes for a very long plan.
            for key in [key for key in self._sharded.plans or () if key[0] == _INFERENCE]:
                del (self._sharded.plans or {})[key]

    def evaluate(self, batch: Batch, rows: int) -> Metrics:
        return kept(self._infer(lambda: self._step(batch, rows, False), Point.BATCH)[1])

    def predictor(self, step: Step | None) -> Callable[[Batch], Batch]:
        function = self._in_precision(self._objective.predictor(step))
        return lambda batch: self._infer(lambda: function(batch), Point.BATCH)[1]

    def _get_ready(self) -> None:
        self._sharded.use_precision(self._recipe.precision)
        held = parameters_of([*self._recipe.optimizers, *self._recipe.resting])
        self._sharded.get_ready(self._host.groups, held if held else self._sharded.whole)

    def _train_batch(self, batch: Batch, rows: int, last: bool) -> tuple[Metrics | None, bool]:
        """One batch of every rank. Return this one's result, and whether any has another."""
        if not self._window_open:
            self._window_open = True
            self._host.groups.broadcast(self._find_buffers())  # As under DDP.
        self._open_window()
        mine = Point.BATCH if batch is not None else Point.END if last else Point.EMPTY_BATCH
        if (point := self._turns.meet(mine)) is not Point.BATCH:
            return None, point is not Point.END
        self._require_every_rank(batch is not None)
        gathers, metrics, result = self._step_gathers, None, None

        def forward() -> tuple[Tensor | None, Tensor | None]:
            nonlocal metrics, result
            metrics = _checked(self._step(batch, rows, True))
            result = kept(dict(metrics))  # Now, since a metric may be a view of a weight.
            return loss_of(metrics), gathers.link

        with mark("forward"):
            roots = self._forward(None if batch is None else forward, (self._name, "forward"))
        loss, link = roots or (None, None)
        backward = self._passes.backward(self._sharded, (self._name, "backward"), idle=not roots)
        with mark("backward"):
            with backward, gathers.as_current():
                empty = metrics is not None and is_known_zero(metrics["loss"][-1])
                self._passes.muted = empty and link is None
                self._backward(metrics, loss, last, link, shared=link is not None)
                gathers.finish_pass(idle=not roots)
            self._sharded.release()
            return result, self._passes.finish_backward(more=not last)

    def _infer(self, compute: Callable[[], Any] | None, mine: Point) -> tuple[Point, Any]:
        if (point := self._turns.meet(mine)) is not Point.BATCH:
            return point, None
        result = self._forward(compute, _INFERENCE)
        self._sharded.release()
        return point, _checked(result)

    def _forward(self, compute: Callable[[], Any] | None, name: Hashable) -> Any:
        gathers = self._step_gathers
        with self._passes.forward(self._sharded, name, idle=compute is None), gathers.as_current():
            gathers.link = None
            result = compute and self._sharded.call(compute)
            gathers.finish_pass(idle=compute is None)
        gathers.link = None
        return result


def _checked(outputs: Any) -> Any:
    for leaf in tree.leaves(outputs):
        require_gathered(leaf)
    return outputs
