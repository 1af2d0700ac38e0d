"""A step's loss and metrics on torch: what to differentiate, and what to keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

import xaccel
from xaccel.plugin import Array, Average, Metrics, Observation, Total, tree
from xaccel_torch import internals
from xaccel_torch.training.arithmetic import widened

_SCALARS = (Average, xaccel.Mean, Total)


def loss_of(metrics: Metrics | None) -> Tensor | None:
    """The tensor to differentiate, or None for a batch that has nothing to learn from."""
    if metrics is None:
        return None
    metric: Any = metrics["loss"]
    if isinstance(metric[0], Tensor) and metric[0].requires_grad:
        return widened(metric[0])
    if isinstance(metric, Total) or metric.count:
        raise xaccel.ConfigError(
            "The loss has no gradient. Return the tensor itself, without item() or detach(), and "
            "check that some parameter is not frozen."
        )
    return None


def count_or_one(loss: Any) -> Any:
    """Zero only if the loss is a mean over nothing."""
    return 1 if isinstance(loss, Total) else loss.count


def _detached(value: Any) -> Any:
    """`value` without its graph, and copied unless it is a result that nothing else can change."""
    if not isinstance(value, Tensor):
        return value
    fresh = value.grad_fn is not None and not internals.may_be_view(value)
    return value.detach() if fresh else value.detach().clone()


def _number(value: Any) -> Any:
    """A scalar that is on the host already is quickest to keep as a number."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else _detached(value)


def kept(
    metrics: Metrics,
    scalar: Callable[[Any], Any] = _number,
    array: Callable[[Any], Any] = _detached,
) -> Metrics:
    """The metrics without their graph, and safe from later changes."""
    for name, metric in metrics.items():
        if isinstance(metric, _SCALARS):
            metrics[name] = type(metric)(scalar(metric[0]), scalar(metric[1]))
        elif isinstance(metric, Observation):
            parts = [tree.map_leaves(lambda x: _wide(array(x)), part) for part in metric]
            metrics[name] = Observation(*parts)
        else:
            metrics[name] = xaccel.Sum(_summable(array(metric.array)))
    return metrics


def _wide(value: Any) -> Any:
    return widened(value) if isinstance(value, Tensor) else value


def _summable(array: Array) -> Any:
    if not isinstance(array, Tensor):
        return np.array(array, np.float64 if np.asarray(array).dtype.kind == "f" else np.int64)
    return widened(array) if array.is_floating_point() else array.long()
