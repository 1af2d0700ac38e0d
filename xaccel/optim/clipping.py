"""Gradient clipping by the norm of all the gradients together."""

from __future__ import annotations

from collections.abc import Callable

from xaccel.contract.types import Tensor


def clip_factor(norm: Tensor, limit: Tensor, maximum: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """For backends: what to multiply gradients of this `norm` by, given the framework's `maximum`.

    It adds no epsilon to the norm, which would shrink tiny gradients by more than was asked.
    """
    return limit / maximum(norm, limit)
