"""One training script: PyTorch on NVIDIA GPUs and Ascend NPUs, and TensorFlow on Ascend.

These names, and those of `xaccel.callbacks`, `schedules`, `data`, `plugin` and `testing`, are the
public API. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING

from xaccel.errors import (
    BackendUnavailableError,
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    XaccelError,
)

if TYPE_CHECKING:
    from xaccel import callbacks, data, schedules
    from xaccel.backend import Backend
    from xaccel.contract.capabilities import Capabilities
    from xaccel.contract.metrics import Mean, Sum
    from xaccel.contract.results import EpochResult
    from xaccel.events import Callback
    from xaccel.launch.spawning import spawn
    from xaccel.loading.sampler import ShardedSampler
    from xaccel.optim.factory import OptimizerFactory
    from xaccel.optim.scaler import LossScaler
    from xaccel.registry.selection import get_backend, list_backends
    from xaccel.registry.specs import BackendSpec, hookimpl
    from xaccel.training.checkpointer import Checkpoints
    from xaccel.training.phases import Phase
    from xaccel.training.runner import EpochRunner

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
    "Phase",
    "ShardedSampler",
    "Sum",
    "XaccelError",
    "callbacks",
    "data",
    "get_backend",
    "hookimpl",
    "list_backends",
    "schedules",
    "spawn",
]

# Names load at their first use, so that importing one part does not import them all.
_HOMES = {
    "backend": "Backend",
    "events": "Callback",
    "contract.capabilities": "Capabilities",
    "training.checkpointer": "Checkpoints",
    "launch.spawning": "spawn",
    "optim.factory": "OptimizerFactory",
    "contract.metrics": "Mean Sum",
    "training.phases": "Phase",
    "training.runner": "EpochRunner",
    "contract.results": "EpochResult",
    "loading.sampler": "ShardedSampler",
    "optim.scaler": "LossScaler",
    "registry.selection": "get_backend list_backends",
    "registry.specs": "BackendSpec hookimpl",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for an attribute.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'xaccel' has no attribute {name!r}")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"xaccel.{home}"), name)
                return globals()[name]
        return importlib.import_module(f"xaccel.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
