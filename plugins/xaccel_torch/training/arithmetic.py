"""The portable losses and metrics on torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xaccel import DataError, Mean
from xaccel.plugin import (
    Arithmetic,
    Average,
    Batch,
    MetricValue,
    Model,
    Probabilities,
    keras,
    running,
)
from xaccel_torch import compiler_internals, internals
from xaccel_torch.autograd_scalars import AutogradScalars
from xaccel_torch.training.activations import LastActivations
from xaccel_torch.training.scalars import RefusedScalars, Scalars, TorchScalars

_HALVES = (torch.float16, torch.bfloat16)
_IGNORED = -100
_EPSILON = 1e-7


def _binary_cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    if logits.is_cpu or logits.is_cuda or not torch.compiler.is_compiling():
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction=reduction)
    # torchair cannot convert that operator. With clamp and abs, the gradient at 0 would be wrong.
    positive = logits >= 0
    excess = torch.where(positive, -logits, logits).exp().log1p()
    losses = logits * (positive.to(logits.dtype) - targets) + excess
    return losses.sum() if reduction == "sum" else losses


_ELEMENTWISE: dict[str, Any] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
}


class TorchArithmetic(Arithmetic):
    def __init__(
        self, model: Model, losses: Iterable[object] = (), *, compiled: bool = False
    ) -> None:
        self._can_follow = compiler_internals.TRACES_MODES or not compiled
        self._keras = keras.is_keras(model)
        needs_logits = any(each in ("cross_entropy", "binary_cross_entropy") for each in losses)
        self._activations = LastActivations(model, needs_logits)

    def forward(self, model: Model, inputs: Sequence[Any], training: bool) -> Batch:
        if self._keras:
            return model(inputs[0] if len(inputs) == 1 else list(inputs), training=training)
        return model(*inputs)

    def follow(self, function: Callable[..., Batch], *arguments: Any) -> tuple[Batch, Scalars]:
        if not self._can_follow and running.micro_batches:  # An update of one needs no weight.
            return function(*arguments), RefusedScalars()
        scalars = TorchScalars()
        with scalars:
            return function(*arguments), scalars

    def unfollowed(self) -> AutogradScalars:
        return AutogradScalars()

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> MetricValue:
        logits, targets = _flat_classes(logits, targets)
        if not (logits.is_cpu or logits.is_cuda):
            total = functional.cross_entropy(widened(logits), targets, reduction="sum")
            return Mean(total, (targets != _IGNORED).sum())
        # With no target to count, torch's own kernels are known to give a gradient of zero.
        logs = torch.log_softmax(widened(logits), 1)
        return Average(*internals.mean_nll(logs, targets, _IGNORED))

    def accuracy(self, logits: Tensor, targets: Tensor) -> Mean:
        logits, targets = _flat_classes(logits, targets)
        return Mean((logits.argmax(-1) == targets).sum(), (targets != _IGNORED).sum())

    def elementwise(self, name: str, outputs: Tensor, targets: Tensor) -> Mean:
        outputs = widened(outputs)
        targets = targets.reshape(outputs.shape).to(outputs.dtype)
        if name == "accuracy":
            return self.mean((outputs > 0) == (targets > 0.5))
        return Mean(_ELEMENTWISE[name](outputs, targets, reduction="sum"), outputs.numel())

    def mean(self, values: Any) -> Mean:
        values = torch.as_tensor(values)
        return Mean(widened(values).sum(), values.numel())

    def unreduced(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        outputs = widened(outputs)
        if name == "cross_entropy":
            losses = functional.cross_entropy(*_flat_classes(outputs, targets), reduction="none")
            return losses.reshape(outputs.shape[:-1])
        targets = targets.reshape(outputs.shape).to(outputs.dtype)
        if name == "soft_cross_entropy":  # A class that is ruled out may have a logit of -inf.
            return -(targets * torch.log_softmax(outputs, -1).masked_fill(targets == 0, 0)).sum(-1)
        if name == "one_hot_accuracy":
            return outputs.argmax(-1) == targets.argmax(-1)
        if name == "accuracy":
            return (outputs > 0) == (targets > 0.5)
        values: Tensor = _ELEMENTWISE[name](outputs, targets, reduction="none")
        return values

    def weighted_mean(self, values: Tensor, weights: Tensor | None, mask: Tensor | None) -> Mean:
        values = widened(torch.as_tensor(values))
        if weights is not None:
            values = values * _spread(weights, values)
        if mask is None:
            return self.mean(values)
        mask = _spread(mask, values).bool()
        return Mean(values.masked_fill(~mask, 0).sum(), mask.sum())

    def class_indices(self, logits: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
        indices = targets.reshape(logits.shape[:-1]).long()
        if mask is None:
            return indices
        return indices.masked_fill(~_spread(mask, indices).bool(), _IGNORED)

    def value(self, metric: Mean | Average) -> Tensor:
        value, count = widened(torch.as_tensor(metric[0])), metric[1]
        if not isinstance(count, Tensor):
            mean = value if isinstance(metric, Average) else value / (count or 1)
            return mean if count else torch.zeros_like(mean)
        count = count.detach()
        if count.is_cpu and not torch.compiler.is_compiling() and not count and value.isnan():
            return torch.zeros_like(value)  # Its gradient is NaN too, which no mask would stop.
        mean = value if isinstance(metric, Average) else value / count.masked_fill(count == 0, 1)
        return mean.masked_fill(count == 0, 0)

    def forward_with_activations(
        self, model: Model, inputs: Sequence[Any], training: bool
    ) -> tuple[Batch, list[Probabilities | None]]:
        return self._activations.run(lambda: self.forward(model, inputs, training), training)

    def to_logits(self, activation: str, probabilities: Tensor, logits: Tensor | None) -> Tensor:
        if logits is not None:
            return logits.reshape(probabilities.shape)
        if activation == "softmax":
            return widened(probabilities).clamp(min=_EPSILON).log()
        clipped = widened(probabilities).clamp(_EPSILON, 1 - _EPSILON)
        return clipped.log() - (1 - clipped).log()


def widened(tensor: Tensor) -> Tensor:
    """Half precision as float32, in which a sum over many tokens does not overflow."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


def join_rows(tensors: list[Tensor]) -> Tensor:
    """In new memory, and of the same dtype. Under autocast, `cat` refuses the other half type."""
    if len(tensors) == 1:
        return tensors[0].clone()
    with torch.autocast(tensors[0].device.type, enabled=False):
        return torch.cat(tensors)


def _spread(leading: Any, values: Tensor) -> Tensor:
    """A mask or weights for the first axes of `values`, repeated along the others."""
    tensor = torch.as_tensor(leading, device=values.device)
    return tensor.reshape((*tensor.shape, *[1] * values.ndim)[: values.ndim]).expand(values.shape)


def _flat_classes(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if targets.dtype != torch.int64:
        if targets.is_floating_point():
            raise DataError(f"Class targets must be integers, not {targets.dtype}. Convert them.")
        targets = targets.long()
    if logits.ndim == 2 and targets.ndim == 1:
        return logits, targets
    return logits.reshape(-1, logits.shape[-1]), targets.reshape(-1)
