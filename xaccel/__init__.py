"""One training script for NVIDIA GPUs and Ascend NPUs, on PyTorch or TensorFlow.

These names, and those of `xaccel.callbacks`, `schedules`, `data`, `plugin` and `testing`, are the
public API. Every other module is internal.
"""

from xaccel import callbacks, data, schedules
from xaccel.backend import Backend
from xaccel.callbacks.callback import Callback
from xaccel.capabilities import Capabilities
from xaccel.checkpoints.callback import Checkpoints
from xaccel.errors import (
    BackendUnavailableError,
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    XaccelError,
)
from xaccel.optimizers import OptimizerFactory
from xaccel.runner.figures import Mean, Sum
from xaccel.runner.runner import EpochRunner
from xaccel.runner.totals import EpochResult
from xaccel.sampler import ShardedSampler
from xaccel.scaler import LossScaler
from xaccel.selection import get_backend, list_backends
from xaccel.specs import BackendSpec, hookimpl

__all__ = [
    "Backend",
    "BackendSpec",
    "BackendUnavailableError",
    "Callback",
    "Capabilities",
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "DataError",
    "DivergedError",
    "EpochResult",
    "EpochRunner",
    "LossScaler",
    "Mean",
    "OptimizerFactory",
    "ShardedSampler",
    "Sum",
    "XaccelError",
    "callbacks",
    "data",
    "get_backend",
    "hookimpl",
    "list_backends",
    "schedules",
]
