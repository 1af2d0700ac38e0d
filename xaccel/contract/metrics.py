"""What a step returns: a loss and metrics, each with its weight."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Union

from xaccel.contract.types import Tensor, Tree
from xaccel.errors import ConfigError


class Mean(NamedTuple):
    """A total and the number of things in it. Totals and counts are summed before they divide.

    Example:
        ```py
        losses = cross_entropy(logits, targets, reduction="none")
        return xaccel.Mean((losses * mask).sum(), mask.sum())
        ```
    """

    total: Tensor
    count: Tensor


class Sum(NamedTuple):
    """A metric that is added up over the epoch and the ranks, such as a confusion matrix."""

    array: Tensor


class Average(NamedTuple):
    """For backends: a mean over `count` things. Over none it may be NaN, but has no gradient."""

    mean: Tensor
    count: Tensor


class Total(NamedTuple):
    """For backends: a loss that is a bare sum. An update without any count is not divided."""

    total: Tensor
    count: Tensor = 0


class Observation(NamedTuple):
    """For backends: what a stateful metric is to see. Each part may be nested, or None.

    Without `targets`, `outputs` has all of the metric's arguments, in a tuple or a dict.
    """

    outputs: Tree
    targets: Tree
    mask: Tensor = None


class Unmeasured(NamedTuple):
    """For backends: in an evaluation, this may stand for a batch's loss and all of its metrics.

    It has copies of the outputs and the targets. The runner calls `measure` on several at once.
    """

    outputs: Tensor
    targets: Tensor
    measure: Callable[[list[Unmeasured]], Metrics]


MetricValue = Union[Mean, Sum, Average, Total, Observation]
"""For backends: a batch's loss, or one of its metrics."""
Metrics = dict[str, MetricValue]
"""For backends: a batch's `"loss"` and its metrics, by name."""


Weigher = Callable[[str, Tensor, Tensor], MetricValue]
"""Weighs a scalar. It gets its name, what the user's function returned, and that without axes."""


def read_step(output: Tree, weigh: Weigher, stateful: Collection[str] = ()) -> Metrics:
    """The loss and the metrics that a user's step returned."""
    if not isinstance(output, Mapping):
        return {"loss": read_metric("loss", output, weigh)}
    values = dict(output)
    if "loss" not in values:
        raise ConfigError(f'The step returned a dict without "loss". It has: {list(values)}.')
    return {
        str(name): _observation(value) if name in stateful else read_metric(name, value, weigh)
        for name, value in values.items()
    }


def _observation(value: Tree) -> Observation:
    if isinstance(value, Mapping):
        return Observation(dict(value), None)
    arguments = tuple(value) if type(value) in (tuple, list) else (value,)
    is_pair = len(arguments) == 2 and arguments[1] is not None
    return Observation(*arguments) if is_pair else Observation(arguments, None)


def read_metric(name: str, value: Tensor, weigh: Weigher) -> MetricValue:
    """The loss or one metric, checked by its shape alone."""
    if isinstance(value, Sum):
        if name == "loss":
            raise ConfigError("The loss cannot be a Sum. Return a scalar or Mean(total, count).")
        if not (hasattr(value.array, "shape") or isinstance(value.array, numbers.Real)):
            raise ConfigError(f"The Sum for {name!r} needs a tensor, not {_show(value.array)}.")
        return value
    if not isinstance(value, Mean):
        if not is_scalar(scalar := _squeezed(value)):
            raise ConfigError(
                f"{name!r} must be a scalar, xaccel.Mean(total, count) or, for a metric, "
                f"xaccel.Sum(array), but your function returned {_show(value)}."
            )
        return weigh(name, value, scalar)
    total, count = _squeezed(value.total), _squeezed(value.count)
    if not (is_scalar(total) and is_scalar(count)):
        raise ConfigError(
            f"The Mean for {name!r} needs a scalar total and count, not {_show(value.total)} and "
            f"{_show(value.count)}. Sum each first."
        )
    if isinstance(count, (int, float)) and not count >= 0:
        raise ConfigError(f"The count for {name!r} must be zero or more, not {count}.")
    return Mean(total, count)


def is_scalar(value: Tensor) -> bool:
    """Whether `value` is a number, or a tensor without axes."""
    return len(value.shape) == 0 if hasattr(value, "shape") else isinstance(value, numbers.Real)


def _squeezed(value: Tensor) -> Tensor:
    """A tensor of shape [1] as a scalar."""
    shape = getattr(value, "shape", ())
    return value[(0,) * len(shape)] if len(shape) and set(shape) == {1} else value


def _show(value: Tensor) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
