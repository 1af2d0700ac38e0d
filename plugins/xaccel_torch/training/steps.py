"""Runs a user's steps on this rank, beside the other ranks, some of which may have no rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

import xaccel
from xaccel.plugin import Metrics, MicroBatch, Update, mark, note_collective
from xaccel_torch import internals, shards
from xaccel_torch.device import TorchDevice
from xaccel_torch.parallel.lazy import materialized
from xaccel_torch.parallel.sync import Replicated
from xaccel_torch.tables import exchange
from xaccel_torch.training.gradients import Gradients
from xaccel_torch.training.metrics import kept, loss_of
from xaccel_torch.training.step_gathers import StepGathers
from xaccel_torch.weights import TorchWeights

_T = TypeVar("_T")
StepFunction = Callable[[Any, int, bool], Metrics]
"""The objective, in its precision: `(batch, rows, training)` gives the loss and the metrics."""


class Steps:
    """Runs the steps of a process that is alone. Its subclasses are for several ranks."""

    def __init__(self, device: TorchDevice, weights: TorchWeights, gradients: Gradients) -> None:
        self._device, self._weights, self._gradients = device, weights, gradients
        modules = weights.model.modules()
        self._sync_norms = [each for each in modules if isinstance(each, torch.nn.SyncBatchNorm)]

    def mode(self, training: bool) -> contextlib.AbstractContextManager[object]:
        """The scope of many updates, or of a pass without gradients."""
        return contextlib.nullcontext()

    def train(self, step: StepFunction, update: Update) -> list[Metrics]:
        """Leave the update's gradients on the parameters, and return its losses and metrics."""
        found = []
        for micro_batch in update.micro_batches:
            batch, rows, last = micro_batch[:3]
            if self._sync_norms and self._uses_sync_norm():
                note_collective()
            with mark("forward"):
                metrics = step(batch, rows, True) if rows else None
            with mark("backward"):
                loss = loss_of(metrics)
                if metrics:  # First, since a count on the host then becomes a plain number.
                    found.append(kept(metrics))
                if rows or last:
                    self._gradients.backward(metrics, loss, last)
        return found

    def infer(self, step: Callable[..., _T], batch: Any, *arguments: Any) -> _T | None:
        """`step(batch, *arguments)`, or None for a rank that has no rows."""
        return None if batch is None else step(batch, *arguments)

    def discard(self) -> None:
        """Forget an update that an error cut short."""

    def _uses_sync_norm(self) -> bool:
        return bool(self._sync_norms) and any(norm.training for norm in self._sync_norms)


class StepsOnRanks(Steps):
    """What the steps of a replicated and of a sharded model both do on several ranks."""

    _find_buffers: Callable[[], list[Tensor]]

    def _share_statistics(self) -> None:
        """As training or an evaluation begins, every rank takes rank 0's buffers."""
        self._device.groups.broadcast(materialized(self._weights.statistics()))
        self._find_buffers = internals.buffer_finder(
            self._weights.model, without=self._weights.combined_norms()
        )

    def _share_buffers(self) -> None:
        """Before an update, as DDP does. The runner itself combines batch norms' statistics."""
        self._device.groups.broadcast(materialized(self._find_buffers()))

    def _require_rows_for_sync_norm(self, update: Update, has_rows: bool) -> None:
        """A rank without rows runs no step, so the others would wait for its statistics."""
        if not self._uses_sync_norm():
            return
        note_collective()
        if not update.all_ranks_busy and all(self._device.mesh.data.any(has_rows, not has_rows)):
            raise xaccel.ConfigError(
                "SyncBatchNorm needs rows on every rank in every batch, and a rank has none. Give "
                "the loader drop_last=True."
            )


class ReplicatedSteps(StepsOnRanks):
    """Every rank has the whole model, so only a step that gathers needs the other ranks."""

    def __init__(
        self, device: TorchDevice, weights: TorchWeights, gradients: Gradients, sync: Replicated
    ) -> None:
        super().__init__(device, weights, gradients)
        self._lazy = sync.lazy
        self._gathers = StepGathers(device, gradients, sync)
        self._count_collectives = sync.count_collectives
        self._has_shared_weights = False

    @contextlib.contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        groups, weights = self._device.groups, self._weights
        self._lazy.share_weights()
        if not self._has_shared_weights:
            tensors = [each for each in weights.tensors().values() if isinstance(each, Tensor)]
            whole = [t for t in tensors if t.device == weights.device and not shards.is_table(t)]
            groups.broadcast(materialized(whole))
            weights.derive_constants()
            self._has_shared_weights = True
        self._share_statistics()
        if training:
            with exchange.explaining_errors():
                yield
            return
        self._lazy.share_random_state()
        with exchange.explaining_errors(), self._lazy.drawing_alike(), self._gathers.evaluating():
            yield
        self._lazy.share_weights()

    def train(self, step: StepFunction, update: Update) -> list[Metrics]:
        self._gathers.start_update()
        self._share_buffers()
        found: list[Metrics | None] = []
        for micro_batch in update.micro_batches:
            if not found:  # Only now are the generators seeded for the update.
                self._lazy.share_random_state()
            found.append(self._train(step, update, micro_batch))
        return [metrics for metrics in found if metrics]

    def infer(self, step: Callable[..., _T], batch: Any, *arguments: Any) -> _T | None:
        with self._gathers.micro_batch():
            return super().infer(step, batch, *arguments)

    def _train(self, step: StepFunction, update: Update, micro_batch: MicroBatch) -> Metrics | None:
        batch, rows, last = micro_batch[:3]
        gathers, gradients = self._gathers, self._gradients
        self._require_rows_for_sync_norm(update, bool(rows))
        collectives = self._count_collectives()
        with self._lazy.drawing_alike(), gathers.micro_batch(), mark("forward"):
            metrics = pending = step(batch, rows, True) if rows else None
        loss = loss_of(metrics)
        own_collectives = self._count_collectives() != collectives and not gathers.has_gathered
        if own_collectives:
            note_collective()
        with mark("backward"):
            if (link := gathers.link) is not None:
                # Before DDP starts to reduce, or the ranks' collectives could differ in order.
                with gathers.backward_pass():
                    gradients.backward(metrics, loss, False, common_divisor=True, link=link)
                pending = loss = None  # Its backward pass is done.
            if last:
                gathers.end_update(has_rows=bool(rows), all_ranks_busy=update.all_ranks_busy)
            if pending or last:
                common = own_collectives or self._uses_sync_norm()
                gradients.backward(pending, loss, last, common_divisor=common)
        return metrics and kept(metrics)
