"""The runner's tensor work on torch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import xaccel
from xaccel.plugin import (
    Batch,
    Engine,
    Metrics,
    Objective,
    Recipe,
    Step,
    Unmeasured,
    Update,
    UpdateInterrupted,
    UpdateResult,
    mark,
)
from xaccel_torch import compiler_internals
from xaccel_torch.device import TorchDevice
from xaccel_torch.optimizers.state import parameters_of, widen_state
from xaccel_torch.tensors import autocast
from xaccel_torch.training.arithmetic import TorchArithmetic, join_rows
from xaccel_torch.training.divergence import DivergenceTracer
from xaccel_torch.training.gradients import Gradients
from xaccel_torch.training.graph_outputs import copying_metrics, with_own_code
from xaccel_torch.training.metrics import kept
from xaccel_torch.training.norm_rollback import NormRollback
from xaccel_torch.training.stepping import step_optimizers
from xaccel_torch.training.steps import Steps
from xaccel_torch.weights import TorchWeights


class OutOfMemoryError(xaccel.XaccelError, torch.OutOfMemoryError):
    """torch's own error, with the remedy."""


class TorchEngine(Engine):
    """`steps` runs the passes beside the other ranks, and `gradients` adds up what they give."""

    def __init__(
        self,
        device: TorchDevice,
        recipe: Recipe,
        weights: TorchWeights,
        gradients: Gradients,
        steps: Steps,
    ) -> None:
        self._device, self._recipe, self._weights = device, recipe, weights
        self._gradients, self._steps, self._tensor = gradients, steps, device.mesh.tensor.size
        losses = recipe.loss.values() if isinstance(recipe.loss, dict) else [recipe.loss]
        for measure in [*losses, *recipe.metrics.values()]:
            if isinstance(measure, torch.nn.Module):  # It may hold class weights.
                measure.to(device.device)
        arithmetic = TorchArithmetic(weights.model, losses, compiled=bool(recipe.compile))
        self._objective = Objective(recipe, arithmetic, None if recipe.compile else join_rows)
        self._step = copying_metrics(self._in_precision(self._objective), device.device)
        self._predictor: tuple[Step | None, Callable[[Batch], Batch]] | None = None
        self._same_gradients = all(sync.same_on_every_rank for sync in gradients.syncs)
        self._statistics = NormRollback([])
        self._notice: str | None = None
        self._frozen_halves: list[Tensor] = []
        self._keep_master_weights()
        self._compiled = None
        if recipe.whole_update:
            from xaccel_torch.training.whole_update.update import CompiledUpdate  # Slow to import.

            self._compiled = CompiledUpdate(device, recipe, weights, self._objective)

    @contextlib.contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        if self._device.mesh.tensor.size != self._tensor:
            raise xaccel.ConfigError(
                "This runner was made before backend.shard(..., tensor=...), which has changed "
                "the ranks that share a batch. Shard every model first."
            )
        compiler_internals.show_every_call_to_modes()
        try:
            with self._training() if training else self._evaluating(), self._steps.mode(training):
                yield
        except RuntimeError as error:
            # Older releases of torch_npu raise a plain RuntimeError.
            if isinstance(error, OutOfMemoryError) or "out of memory" not in str(error):
                raise
            raise OutOfMemoryError(
                f"{error}\nGive backend.loader a smaller micro_batch_size: each update then has "
                "the same samples, in less memory. With any other loader, halve the batch size and "
                f"pass accumulate={self._recipe.accumulate * 2} to the runner."
            ) from error

    def update(self, update: Update) -> UpdateResult:
        if self._frozen_halves and any(each.requires_grad for each in self._frozen_halves):
            self._keep_master_weights()
            self._gradients.find_parameters()
        frozen = self._freeze_other_phases() if self._recipe.other_optimizers else ()
        try:
            if update.replay:
                return self._replay(update)
            if self._recipe.scaler is not None:
                self._device.begin_gradients()
            self._statistics.remember()
            result = self._compiled.run(update) if self._compiled else self._run_eagerly(update)
            if not result.applied:
                self._statistics.undo()
                self._gradients.empty_batches.explain_skip()
            if self._recipe.scaler is not None:  # The scaler has kept the weights finite.
                self._gradients.empty_batches.forget()
            return result
        except BaseException:
            self._discard()
            raise
        finally:
            self._statistics.forget()
            self._device.end_gradients()
            for parameter in frozen:
                parameter.requires_grad = True

    def evaluate(self, batch: Batch, rows: int) -> Metrics | Unmeasured | None:
        found = self._steps.infer(self._step, batch, rows, False)
        return kept(found) if isinstance(found, dict) else found

    def predict(self, batch: Batch, step: Step | None) -> Batch:
        if self._predictor is None or self._predictor[0] is not step:
            self._predictor = step, self._in_precision(self._objective.predictor(step))
        return self._steps.infer(self._predictor[1], batch)

    def _run_eagerly(self, update: Update) -> UpdateResult:
        recipe = self._recipe
        norms: list[Tensor] = []

        def before_clipping(norm: Tensor) -> None:
            norms.append(norm)
            if update.on_gradients is not None:
                held = parameters_of(recipe.optimizers)
                update.on_gradients([(each, each.grad) for each in held if each.grad is not None])

        self._gradients.start_update(update)
        metrics = self._steps.train(self._step, update)
        on_norm = before_clipping if update.wants_grad_norm or update.on_gradients else None
        scale = None if recipe.scaler is None else recipe.scaler.value
        try:
            with mark("optimizer"):
                applied = step_optimizers(
                    self._device,
                    recipe.optimizers,
                    scale,
                    recipe.clip_norm,
                    on_norm,
                    self._same_gradients,
                )
            if applied:
                self._weights.constrain()
            self._gradients.clear()
        except BaseException as error:
            raise UpdateInterrupted from error
        return UpdateResult(metrics, applied, norms[0] if update.wants_grad_norm else None)

    def _replay(self, update: Update) -> UpdateResult:
        buffers = NormRollback(self._weights.statistics())
        buffers.remember()
        self._device.begin_gradients()
        tracer = self._gradients.tracer = DivergenceTracer(self._device, self._weights.modules())
        try:
            self._gradients.start_update(update)
            with tracer.watching():
                self._steps.train(self._step, update)
        finally:
            self._gradients.tracer = None
            self._discard()
            buffers.undo()
        return UpdateResult([], applied=False, culprit=tracer.found)

    def _discard(self) -> None:
        self._statistics.undo()
        self._steps.discard()
        self._gradients.clear()
        for sync in self._gradients.syncs:
            sync.discard()
        if self._compiled:
            self._compiled.discard()

    def _keep_master_weights(self) -> None:
        if self._device.master_weights:
            held = parameters_of(self._recipe.optimizers)
            self._weights.widen([each for each in held if each.requires_grad])
            self._frozen_halves = list(filter(self._weights.can_widen, held))
            for optimizer in self._recipe.optimizers:
                widen_state(optimizer)

    def _freeze_other_phases(self) -> list[Tensor]:
        """Their gradients are then never computed, and their reductions never woken."""
        others = [p for p in parameters_of(self._recipe.other_optimizers) if p.requires_grad]
        for parameter in others:
            parameter.requires_grad = False
        return others

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        held = parameters_of([*self._recipe.optimizers, *self._recipe.other_optimizers])
        notice = self._weights.begin_training(set(map(id, held)))
        if notice and notice != self._notice:
            self._device.ranks.notice(notice)
        self._notice = notice
        self._keep_master_weights()
        self._statistics = NormRollback(self._weights.running_statistics())
        self._gradients.find_parameters()
        self._gradients.clear()
        self._device.end_gradients()
        if self._compiled:
            self._compiled.discard()
        with torch.enable_grad(), self._gradients.empty_batches.explaining_divergence():
            yield

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        model = self._recipe.model
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self._predictor = None
            model.train(modes[0][1])  # A module may do more than set its flag.
            for module, mode in modes:
                module.training = mode

    def _in_precision(self, function: Callable[..., Any]) -> Callable[..., Any]:
        device_type, precision = self._device.device_type, self._recipe.precision
        if self._recipe.compile:
            function = torch.compile(with_own_code(function), backend=str(self._device.compiler))

        def mixed(*arguments: Any) -> Any:
            with autocast(device_type, precision):
                return function(*arguments)

        return function if precision == "fp32" else mixed
