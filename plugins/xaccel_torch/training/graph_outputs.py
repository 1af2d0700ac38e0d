"""Copies what must outlast a batch out of the memory of device graphs.

CUDA's graph trees and `npugraphs` reuse a compiled call's outputs, gradients included, at the next
call. A script may compile its own model that way, so this does not go by the runner's `compile`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from xaccel.plugin import Metrics, tree
from xaccel_torch import internals

_NOTHING_TO_DO = contextlib.nullcontext()


def copying_metrics(step: Callable[..., Metrics], device: torch.device) -> Callable[..., Metrics]:
    """`step`, with a loss, counts and metrics that its next call leaves alone."""

    def copying(*arguments: Any) -> Metrics:
        metrics = step(*arguments)
        return tree.map_leaves(_copy, metrics) if internals.has_run_compiled_code() else metrics

    return step if device.type == "cpu" else copying


def keep_gradients(parameters: list[Tensor]) -> AbstractContextManager[object]:
    """The scope of a backward pass whose gradients must outlast the next forward pass."""
    if not internals.has_run_compiled_code():
        return _NOTHING_TO_DO
    return _copying_gradients([p for p in parameters if p.grad is None])


@contextlib.contextmanager
def _copying_gradients(parameters: list[Tensor]) -> Iterator[None]:
    yield
    for parameter in parameters:  # Autograd keeps the first gradient itself, and adds to it later.
        parameter.grad = _copy(parameter.grad)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch compiles one code object only 8 times, and the phases would share that allowance."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__code__ = call.__code__.replace()
    return call
