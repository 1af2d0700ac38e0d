"""Adds up an update's gradients on the parameters, one backward pass at a time."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from xaccel.plugin import Average, Metrics, Recipe, Update, keras
from xaccel_torch import internals
from xaccel_torch.device import TorchDevice
from xaccel_torch.optimizers.state import parameters_of
from xaccel_torch.parallel.sparse import SparseRows
from xaccel_torch.parallel.sync import GradientSync
from xaccel_torch.parallel.weighted_mean import LossWeighter
from xaccel_torch.training.divergence import DivergenceTracer
from xaccel_torch.training.empty_batches import EmptyBatches, is_known_zero
from xaccel_torch.training.graph_outputs import keep_gradients
from xaccel_torch.training.metrics import count_or_one

_NO_LOSS = Average(0.0, 0)


class Gradients:
    """One engine's. After the last `backward`, they are the update's on every rank.

    Attributes:
        syncs: one for each kind of parameter. In a process alone there is none.
        tracer: while an update is replayed to find a NaN, what watches it.
    """

    def __init__(self, device: TorchDevice, recipe: Recipe, syncs: list[GradientSync]) -> None:
        self._recipe, self.syncs = recipe, syncs
        self._weighter = LossWeighter(device)
        self._reduces_every_pass = any(sync.common_divisor == "every" for sync in syncs)
        # A lazy optimizer steps a row that was looked up, even for a batch that counts for nothing.
        self._counts_lookups = any(isinstance(sync, SparseRows) for sync in syncs)
        self.empty_batches = EmptyBatches(device.ranks, own_loss=not isinstance(recipe.loss, str))
        self._accelerator = device.device.type != "cpu"
        named = isinstance(recipe.loss, str) and not (
            recipe.compile or keras.is_keras(recipe.model)
        )
        self._reuses_start = named and not self._accelerator
        self._last_start: tuple[Any, ...] = ()
        self.parameters: list[Tensor] = []
        self.tracer: DivergenceTracer | None = None

    def find_parameters(self) -> None:
        """As training starts, since a script may have changed the model or the optimizers."""
        trained = parameters_of(self._recipe.optimizers)
        distinct = {id(each): each for each in [*self._recipe.model.parameters(), *trained]}
        self.parameters = list(distinct.values())
        common = any(sync.common_divisor != "none" for sync in self.syncs)
        self._weighter.set_parameters(self.parameters, trained, ends_on_common_divisor=common)

    def start_update(self, update: Update) -> None:
        self._weighter.expected = update.expected
        for sync in self.syncs:
            sync.start_update(update.may_have_unfrozen)

    def backward(
        self,
        metrics: Metrics | None,
        loss: Tensor | None,
        last: bool,
        *,
        common_divisor: bool = False,
        link: Tensor | None = None,
    ) -> None:
        """Add a micro-batch's gradient. A rank without rows gives None, and adds nothing.

        Args:
            last: the syncs then reduce the gradients. Every rank's update ends with one such call.
            common_divisor: True if this pass itself sends gradients from rank to rank.
            link: a scalar that depends on all of the step's gathers. The pass starts there too.
        """
        weighted: Any = metrics["loss"] if metrics else _NO_LOSS
        count = count_or_one(weighted)
        if self.tracer is not None:
            self.tracer.end_forward(loss if count else None)
        weight = self._weighter.weigh(weighted, last, common_divisor or self._reduces_every_pass)
        if self._recipe.scaler is not None:
            weight = weight * self._recipe.scaler.value
        if link is not None and is_known_zero(count) and not self._counts_lookups:
            loss = None  # Rather than zero the gradients, which other ranks' losses add to.
        with self.empty_batches.masked(loss, count, self.parameters, link):
            if last and self.syncs:
                with self._reducing(loss):
                    self._run_backward(loss, weight, link)
            elif last or self._reduces_every_pass or not self._accelerator:
                self._run_backward(loss, weight, link)
            else:
                with keep_gradients(self.parameters):
                    self._run_backward(loss, weight, link)

    def finish(self) -> None:
        """In place of a `last` backward pass, where no rank knew which pass would be its last."""
        with self._reducing(None):
            pass

    def clear(self) -> None:
        """`zero_grad`, without the cost of its profiler's scope."""
        for parameter in self.parameters:
            parameter.grad = None
        self._weighter.reset()

    def _reducing(self, loss: Tensor | None) -> contextlib.AbstractContextManager[object]:
        if len(self.syncs) == 1:
            return self.syncs[0].last_backward(loss, self._weighter.share())
        with contextlib.ExitStack() as reductions:
            for sync in self.syncs:
                reductions.enter_context(sync.last_backward(loss, self._weighter.share()))
            return reductions.pop_all()

    def _run_backward(self, loss: Tensor | None, weight: Any, link: Tensor | None) -> None:
        if link is not None:
            torch.autograd.backward([link] if loss is None else [loss * weight, link])
        elif loss is not None:  # Starting from the weight spares the graph a multiplication.
            start = weight.to(loss) if isinstance(weight, Tensor) else self._start(loss, weight)
            internals.backward(loss, start)

    def _start(self, loss: Tensor, weight: float) -> Tensor:
        """A named loss's kernel only reads it. From a user's, it may become a parameter's own."""
        if not self._reuses_start:
            return torch.full_like(loss, weight)
        if self._last_start[:2] != (weight, loss.dtype):
            self._last_start = weight, loss.dtype, torch.full_like(loss, weight)
        start: Tensor = self._last_start[2]
        return start
