"""One training script for NVIDIA GPUs and Ascend NPUs, on PyTorch or TensorFlow."""

from xaccel.errors import (
    BackendUnavailableError,
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    XaccelError,
)

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DivergedError",
    "XaccelError",
]
