"""xaccel's TensorFlow backends, tf-cpu and tf-npu. Importing this package imports no framework."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xaccel_tf.graph_mode import LossScaleOptimizer

__all__ = ["LossScaleOptimizer"]


def __getattr__(name: str) -> Any:
    if name == "LossScaleOptimizer":
        from xaccel_tf.graph_mode import LossScaleOptimizer

        return LossScaleOptimizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
