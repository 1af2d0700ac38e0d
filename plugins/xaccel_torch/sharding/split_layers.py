"""The forward passes of the layers that tensor parallelism has split.

Their weights are DTensors, and the activations plain tensors. So a device needs only all-reduce
and all-gather, and no DTensor rule for any operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from xaccel.plugin import Ranks
from xaccel_torch import internals, shards
from xaccel_torch.sharding import trial
from xaccel_torch.sharding.plan import COLWISE, ROWWISE, Layer, Plan, Region, is_transposed


class _SumGradients(torch.autograd.Function):
    """For a tensor that every rank has, and uses only for its own features."""

    @staticmethod
    def forward(context: Any, whole: Tensor, group: Any) -> Tensor:
        context.group = group
        return whole.view_as(whole)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient.contiguous(), context.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, group: Any) -> Tensor:
        context.group = group
        return _all_features(part, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _own_features(gradient, context.group), None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, group: Any) -> Tensor:
        context.group = group
        return _own_features(whole, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_features(gradient, context.group), None


def _summed(fresh: Tensor, group: Any) -> Tensor:
    """In place, and unseen by autograd: each term of a sum gets the sum's gradient."""
    if fresh.numel():
        dist.all_reduce(fresh.detach(), group=group)
    return fresh


def _own_features(whole: Tensor, group: Any) -> Tensor:
    width = whole.shape[-1] // group.size()
    return whole.narrow(-1, group.rank() * width, width).contiguous()


def _all_features(part: Tensor, group: Any) -> Tensor:
    return torch.cat(shards.joined(part[None], 0, group).unbind(), -1)


class SplitLayers:
    """Gives a plan's layers and regions their forward passes.

    Args:
        group: the device's, along the tensor axis.
        ranks: the job's, for a notice.
        weight: gives this rank's part of a module's parameter, as a plain tensor.
    """

    def __init__(
        self, plan: Plan, group: Any, ranks: Ranks, weight: Callable[[nn.Module, str], Any]
    ) -> None:
        self._group, self._ranks, self._weight = group, ranks, weight
        self._inputs: dict[tuple[int, int], tuple[Tensor, Tensor]] | None = None
        self._has_noticed = False
        eager: Any = torch.compiler.disable
        for layer in plan.layers:
            for piece in layer.pieces:
                forward: Any = self._colwise if layer.style == COLWISE else self._rowwise
                forward = self._embedding if isinstance(piece, nn.Embedding) else forward
                vars(piece)["forward"] = eager(functools.partial(forward, layer, piece))
            dropouts = getattr(layer.module, "lora_dropout", {}) if layer.style == ROWWISE else {}
            for dropout in (each for each in dropouts.values() if isinstance(each, nn.Dropout)):
                vars(dropout)["forward"] = eager(functools.partial(self._dropout, layer, dropout))
        for region in plan.regions:
            for module in region.shared:
                _wrap(module, self._shared, region, module)
            _wrap(region.module, self._region, region)

    def _colwise(self, layer: Layer, piece: nn.Module, inputs: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias(piece)
        part = functional.linear(self._entered(inputs), weight, bias)
        return part if _keeps_parts(layer.region) else self._apply(_Gather, part)

    def _rowwise(self, layer: Layer, piece: nn.Module, inputs: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias(piece)
        part = inputs if _keeps_parts(layer.region) else self._apply(_Split, inputs)
        total = _summed(functional.linear(part, weight).contiguous(), self._group)
        return total if bias is None else total + bias.to(total.dtype)

    def _embedding(self, layer: Layer, piece: Any, ids: Tensor) -> Tensor:
        weight, padding = self._weight(piece, "weight"), piece.padding_idx
        if layer.style == COLWISE:
            return self._apply(_Gather, functional.embedding(ids, weight, padding))
        rank, rows = self._group.rank(), len(weight)
        ids = ids - rank * rows
        # An id that is in no rank's rows stays out of range on the first or the last, and raises.
        elsewhere = (ids < 0) & (rank > 0) | (ids >= rows) & (rank < self._group.size() - 1)
        padding = padding % rows if padding is not None and padding // rows == rank else None
        found = functional.embedding(ids.masked_fill(elsewhere, 0), weight, padding)
        return _summed(found.masked_fill(elsewhere[..., None], 0), self._group)

    def _dropout(self, layer: Layer, dropout: nn.Dropout, inputs: Tensor) -> Tensor:
        """LoRA's, before a rowwise layer. It draws for all the features, as one process does."""
        if not (_keeps_parts(layer.region) and dropout.training):
            return nn.Dropout.forward(dropout, inputs)
        mask = functional.dropout(inputs.new_ones((*inputs.shape[:-1], layer.features)), dropout.p)
        return inputs * _own_features(mask, self._group)

    def _region(self, region: Region, forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
        training = region.module.training
        if region.trials.get(training) is None and not shards.outputs_are_watched():
            torch.compiler.disable(self._try)(region, forward, arguments, keywords)
        region.keeps_parts = region.trials.get(training)
        outer, self._inputs = self._inputs, {}
        try:
            return forward(*arguments, **keywords)
        finally:
            self._inputs = outer

    def _try(self, region: Region, forward: Any, arguments: Any, keywords: Any) -> None:
        training = region.module.training
        is_known = region.is_vouched_for and not (training and trial.has_dropout(region))
        works = is_known or trial.works_on_parts(region, forward, arguments, keywords, self._group)
        region.trials[training] = works
        if works is False and not self._has_noticed:
            self._has_noticed = True
            self._ranks.notice(
                f"{region.name or 'The model'} needs all the features between its colwise and "
                "rowwise layers, so the ranks gather them, which takes time. The usual causes are "
                "dropout there, one Linear for query, key and value, a fixed number of heads, and "
                "other weights."
            )

    def _shared(
        self, region: Region, module: nn.Module, forward: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        if not _keeps_parts(region):
            return forward(*arguments, **keywords)
        before, names = dict(vars(module)), dict(module.named_parameters(recurse=False))
        try:
            for name in names:
                vars(module)[name] = self._apply(_SumGradients, self._weight(module, name))
            return forward(*arguments, **keywords)
        finally:
            for name in names:
                vars(module).pop(name, None)
            vars(module).update({name: before[name] for name in names if name in before})

    def _entered(self, inputs: Tensor) -> Tensor:
        """Layers that take the same tensor, as query, key and value do, share one all-reduce."""
        if not (inputs.requires_grad and torch.is_grad_enabled()):
            return inputs
        known = {} if self._inputs is None else self._inputs
        if (key := (id(inputs), internals.version(inputs))) not in known:
            known[key] = inputs, self._apply(_SumGradients, inputs)
        return known[key][1]

    def _weight_and_bias(self, piece: nn.Module) -> tuple[Tensor, Tensor | None]:
        weight = self._weight(piece, "weight")
        return weight.T if is_transposed(piece) else weight, self._weight(piece, "bias")

    def _apply(self, function: Any, tensor: Tensor) -> Tensor:
        result: Tensor = function.apply(tensor, self._group)
        return result


def _keeps_parts(region: Region | None) -> bool:
    return bool(region and region.keeps_parts) and not shards.outputs_are_watched()


def _wrap(module: nn.Module, wrapper: Callable[..., Any], *first: Any) -> None:
    wrapped = functools.partial(wrapper, *first, module.forward)
    vars(module)["forward"] = functools.update_wrapper(wrapped, module.forward)
