"""The runner's tensor work on torch."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

import xaccel
from xaccel.plugin import (
    Average,
    Batch,
    Culprit,
    Engine,
    GradientWatcher,
    Metrics,
    Objective,
    Ranks,
    Recipe,
    Step,
    WindowItem,
    mark,
)
from xaccel_torch import internals
from xaccel_torch.optimizers.state import move_state, parameters_of
from xaccel_torch.parallel.groups import Groups
from xaccel_torch.parallel.strategy import Strategy
from xaccel_torch.tensors import autocast
from xaccel_torch.training.accumulation import LossWeighter
from xaccel_torch.training.arithmetic import TorchArithmetic
from xaccel_torch.training.divergence import DivergenceTracer
from xaccel_torch.training.empty_batches import EmptyBatches, is_known_zero
from xaccel_torch.training.graph_outputs import copying_metrics, keeping_gradients
from xaccel_torch.training.losses import adapted
from xaccel_torch.training.metrics import kept, loss_of
from xaccel_torch.training.norm_rollback import NormRollback
from xaccel_torch.training.step_gathers import StepGathers
from xaccel_torch.training.update import OverflowFlag, clear, update
from xaccel_torch.weights import TorchWeights


class EngineHost(OverflowFlag, Protocol):
    """What the engine needs of its `TorchBackend`."""

    has_float64: ClassVar[bool]
    capabilities: xaccel.Capabilities
    device: torch.device
    compiler: str | None
    optimizers: xaccel.OptimizerFactory
    options: dict[str, Any]
    groups: Groups
    ranks: Ranks

    def weights(self, model: object) -> TorchWeights | None: ...
    def take_peak_memory(self) -> int | None: ...


class OutOfMemoryError(xaccel.XaccelError, torch.OutOfMemoryError):
    """torch's own error, with the remedy."""


class TorchEngine(Engine):
    observes = takes_turns = True
    one_divisor = False
    """Whether the ranks' gradients meet in every batch, and not only in an update's last."""

    def __init__(self, host: EngineHost, recipe: Recipe, strategy: Strategy) -> None:
        weights = host.weights(recipe.model)
        assert weights is not None
        _check_model(host, recipe.model)
        weights.move()
        for optimizer in recipe.optimizers:
            _check_optimizer(optimizer)
            move_state(optimizer, host.device)
        self._host, self._recipe, self._weights = host, recipe, weights
        metrics = {name: adapted(each, host.device) for name, each in recipe.metrics.items()}
        measures = dataclasses.replace(
            recipe, loss=adapted(recipe.loss, host.device), metrics=metrics
        )
        self._objective = Objective(measures, TorchArithmetic(weights.model))
        self._weighter = LossWeighter(host.groups, host.device, recipe.accumulate)
        self._gathers = StepGathers(
            host.ranks, host.groups.device, host.device, self._weighter, strategy
        )
        metrics = copying_metrics(self._in_precision(self._objective), host.device)
        self._figures = self._gathers.around(metrics)
        self._strategy = strategy
        self._parameters: list[Tensor] = []
        self._statistics = NormRollback()
        self._empty = EmptyBatches(host.ranks, own_loss=not isinstance(recipe.loss, str))
        self._notice: str | None = None
        self._norms: list[Tensor] | None = None
        modules = recipe.model.modules() if host.ranks.size > 1 else ()
        self._synced_norms = [each for each in modules if isinstance(each, torch.nn.SyncBatchNorm)]
        # Ranks that have the same gradients find the same overflows, unless a flag has a say.
        alike = strategy.reduces and not host.capabilities.saturates
        self._judges = Ranks() if alike else host.ranks
        self._watcher: GradientWatcher | None = None
        self._tracer: DivergenceTracer | None = None

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        model, held = self._recipe.model, parameters_of(self._recipe.optimizers)
        notice = self._weights.begin_training(
            {id(p) for p in [*held, *parameters_of(self._recipe.resting)]}
        )
        if notice and notice != self._notice:
            self._host.ranks.notice(notice)
        self._notice = notice
        self._parameters = list({id(p): p for p in [*model.parameters(), *held]}.values())
        self._gathers.parameters = self._parameters
        self._weighter.follow(held, common=not self._strategy.sees_collectives)
        self._statistics.watch(self._weights.running_statistics())
        self._clear()
        with self._explaining_out_of_memory(), torch.enable_grad():
            self._strategy.sync_weights(evaluating=False)
            with self._empty.explaining_divergence():
                yield

    def run_window(self, batches: Iterator[WindowItem]) -> tuple[list[Metrics | None], bool]:
        if not self._recipe.resting:
            return super().run_window(batches)
        with self._others_frozen():
            return super().run_window(batches)

    def add(self, batch: Batch, rows: int, last: bool) -> Metrics | None:
        self._open_window()
        if self._synced_norms:
            self._require_every_rank(batch is not None)
        with self._strategy.forward_scope(), mark("forward"):
            metrics = unlearnt = None if batch is None else self._figures(batch, rows, True)
        with mark("backward"), keeping_gradients(self._parameters, last):
            if (link := self._gathers.link) is not None:
                # Before DDP starts to reduce, or the ranks' collectives could differ in order.
                with self._gathers.backward_pass():
                    self._backward(metrics, loss_of(metrics), False, link, shared=True)
                unlearnt = None
            shared = self._strategy.step_communicated() and not self._gathers.announced
            if not last or self._gathers.end_update(idle=batch is None):
                self._backward(unlearnt, loss_of(unlearnt), last, None, shared or self._syncs())
        return metrics and kept(metrics)

    def skip_batch(self) -> None:
        self._require_every_rank(False)
        self._gathers.next_batch()

    def apply(self) -> bool:
        recipe = self._recipe
        scale = None if recipe.scaler is None else recipe.scaler.value
        on_norm = None if self._norms is None and self._watcher is None else self._before_clipping
        with mark("optimizer"):
            applied = update(
                self._judges, self._host, recipe.optimizers, scale, recipe.clip_norm, on_norm
            )
        if applied:
            self._weights.constrain()
        else:
            self._statistics.undo()
            self._empty.explain_skip()
        if scale is not None:  # The scaler has kept the weights finite.
            self._empty.forget()
        self._clear()
        return applied

    def discard(self) -> None:
        self._statistics.undo()
        self._clear()
        self._strategy.discard()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._recipe.model.modules()]
        self._recipe.model.eval()
        try:
            with self._explaining_out_of_memory(), torch.no_grad():
                self._strategy.sync_weights(evaluating=True)
                with self._strategy.evaluation_scope(), self._gathers.evaluating():
                    yield
        finally:
            self._recipe.model.train(modes[0][1])  # A module may do more than set its flag.
            for module, mode in modes:
                module.training = mode

    def evaluate(self, batch: Batch, rows: int) -> Metrics:
        return kept(self._figures(batch, rows, False))

    def predictor(self, step: Step | None) -> Callable[[Batch], Batch]:
        return self._gathers.around(self._in_precision(self._objective.predictor(step)))

    def take_peak_memory(self) -> int | None:
        return self._host.take_peak_memory()

    def want_grad_norm(self, wanted: bool) -> None:
        self._norms = [] if wanted else None

    def take_grad_norm(self) -> Tensor | None:
        return self._norms.pop() if self._norms else None

    def carry_flags(self, flags: Callable[[], tuple[bool, ...]]) -> None:
        self._strategy.flags = flags

    def take_carried_flags(self) -> tuple[bool, ...] | None:
        agreed, self._strategy.agreed = self._strategy.agreed, None
        return agreed

    def watch_gradients(self, watcher: GradientWatcher) -> None:
        self._watcher = watcher

    def find_culprit(self, batches: Iterator[WindowItem]) -> Culprit | None:
        buffers = NormRollback()
        buffers.watch(self._weights.statistics())
        buffers.remember()
        self._host.open_window()
        tracer = self._tracer = DivergenceTracer(self._host, self._weights.modules())
        try:
            with tracer.watching(), self._others_frozen():
                for item in batches:
                    self.add(*item)
        finally:
            self._tracer = None
            self.discard()
            buffers.undo()
        return tracer.found

    def _syncs(self) -> bool:
        """Whether a `SyncBatchNorm` is training, on whichever group."""
        norms = self._synced_norms
        return bool(norms) and torch.is_grad_enabled() and any(norm.training for norm in norms)

    def _require_every_rank(self, has_rows: bool) -> None:
        """A rank without rows runs no step, so the others would wait for its statistics."""
        if self._syncs() and all(self._host.ranks.any(has_rows, not has_rows)):
            raise xaccel.ConfigError(
                "SyncBatchNorm needs rows on every rank in every batch, and a rank has none. Give "
                "the loader drop_last=True."
            )

    def _before_clipping(self, norm: Tensor) -> None:
        if self._norms is not None:
            self._norms.append(norm)
        if self._watcher is not None:
            held = parameters_of(self._recipe.optimizers)
            self._watcher([(each, each.grad) for each in held if each.grad is not None])

    @contextlib.contextmanager
    def _others_frozen(self) -> Iterator[None]:
        """Other phases' gradients are then never computed, and their reductions never woken."""
        resting = [p for p in parameters_of(self._recipe.resting) if p.requires_grad]
        for parameter in resting:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad = True

    def _open_window(self) -> None:
        if self._recipe.scaler is not None:
            self._host.open_window()
            self._statistics.remember()

    def _backward(
        self,
        metrics: Metrics | None,
        loss: Tensor | None,
        last: bool,
        anchor: Tensor | None,
        shared: bool = False,
    ) -> None:
        metric = metrics["loss"] if metrics else Average(0.0, 0)
        if self._tracer is not None:
            self._tracer.end_forward(loss if metric[-1] else None)
        weight = self._weighter.weigh(metric, last, self._parameters, shared or self.one_divisor)
        if self._recipe.scaler is not None:
            weight = weight * self._recipe.scaler.value
        if anchor is not None and is_known_zero(metric[-1]):
            loss = None  # Rather than zero the gradients, which other ranks' losses add to.
        masked = self._empty.masked(loss, metric[-1], self._parameters, anchor)
        if last and self._strategy.reduces:
            with masked, self._strategy.reducing(loss, self._weighter.share()):
                _run_backward(loss, weight, anchor)
        else:
            with masked:
                _run_backward(loss, weight, anchor)

    def _in_precision(self, function: Callable[..., Any]) -> Callable[..., Any]:
        device_type, precision = self._host.device.type, self._recipe.precision
        if self._recipe.compile:
            function = torch.compile(with_own_code(function), backend=str(self._host.compiler))

        def mixed(*arguments: Any) -> Any:
            with autocast(device_type, precision):
                return function(*arguments)

        return function if precision == "fp32" else mixed

    def _clear(self) -> None:
        clear(self._host, self._parameters)
        self._weighter.reset()
        self._gathers.reset()
        self._statistics.forget()

    @contextlib.contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # Older releases of torch_npu raise a plain RuntimeError.
            if isinstance(error, OutOfMemoryError) or "out of memory" not in str(error):
                raise
            raise OutOfMemoryError(
                f"{error}\nHalve the batch size and pass accumulate={self._recipe.accumulate * 2} "
                "to the runner: each update then has the same gradient, in less memory."
            ) from error


def _run_backward(loss: Tensor | None, weight: Any, anchor: Tensor | None) -> None:
    if anchor is not None:
        torch.autograd.backward([anchor] if loss is None else [loss * weight, anchor])
    elif loss is not None:  # Starting from the weight spares the graph a multiplication.
        start = weight.to(loss) if isinstance(weight, Tensor) else torch.full_like(loss, weight)
        internals.backward(loss, start)


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch compiles one code object only 8 times, and the phases would share that allowance."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__code__ = call.__code__.replace()
    return call


def _check_model(host: EngineHost, model: torch.nn.Module) -> None:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise xaccel.ConfigError("Give the runner your own model. prepare is for your own loop.")
    doubles = host.has_float64 and torch.get_default_dtype() == torch.float64
    if not doubles and any(p.dtype == torch.float64 for p in model.parameters()):
        other = ", or torch.set_default_dtype(torch.float64)" if host.has_float64 else ""
        raise xaccel.ConfigError(
            f"The model is float64, but batches arrive as float32. Call model.float(){other}."
        )


def _check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise xaccel.ConfigError(
            f"{type(optimizer).__name__} needs a closure, so it needs a loop of your own."
        )
