"""The names that a backend needs besides `xaccel`'s own. See docs/writing-a-backend.md."""

from xaccel import arguments, keras
from xaccel.checkpoints.pretrained_folders import Origin
from xaccel.checkpoints.transfer import open_weights
from xaccel.contract import bounds, recording, scalars, tree
from xaccel.contract.arithmetic import Arithmetic, Probabilities
from xaccel.contract.engine import (
    Engine,
    LaterUpdate,
    MicroBatch,
    Update,
    UpdateInterrupted,
    UpdateResult,
)
from xaccel.contract.loader_view import LoaderView, Sampling
from xaccel.contract.metrics import Average, Metrics, MetricValue, Observation, Total, Unmeasured
from xaccel.contract.own_loop import reading
from xaccel.contract.profiling import DeviceProfiler, mark
from xaccel.contract.randomness import Generators, RandomSource
from xaccel.contract.running_step import note_collective, running
from xaccel.contract.script_options import ScriptOptions
from xaccel.contract.types import (
    Array,
    Batch,
    Model,
    Optimizer,
    Settings,
    State,
    Step,
    Tensor,
    Variable,
)
from xaccel.contract.watching import (
    Culprit,
    GradientWatcher,
    ModuleOutput,
    OutputWatcher,
    zeroed_dropout_rates,
)
from xaccel.contract.weights import Averaging, BatchNorms, Weights, half_weights_error
from xaccel.diagnostics.operator_report import OperatorLog, WrongResult
from xaccel.diagnostics.operator_rounding import Rounding
from xaccel.diagnostics.outputs import LATER_CALLS, Output
from xaccel.diagnostics.porting import Finding, Findings, report_at_exit
from xaccel.diagnostics.recorder import Passes, Recorder
from xaccel.distributed.cluster import Cluster
from xaccel.distributed.connections import TcpTransport, free_endpoint, host_ranks
from xaccel.distributed.hangs.watch import collective_timeout, watch_worker
from xaccel.distributed.hccl import configure_hccl
from xaccel.distributed.loopback import store_on_loopback
from xaccel.distributed.mesh import Mesh
from xaccel.distributed.ranks import Ranks, Transport
from xaccel.events import Observer
from xaccel.heartbeat import beat as note_progress
from xaccel.heartbeat import long_host_work, note_collective_count
from xaccel.hooks import Request
from xaccel.optim.clipping import clip_factor
from xaccel.optim.factory import Group, OptimizerState
from xaccel.optim.hyperparameters import initial_slots
from xaccel.registry.scripts import around_script
from xaccel.registry.selection import prepare_process
from xaccel.registry.specs import Probe
from xaccel.storage import HostSlice, HostTensor, LazyTensor, Tiling
from xaccel.training.objective import Objective
from xaccel.training.recipe import Recipe, wrong_framework

__all__ = [
    "LATER_CALLS",
    "Arithmetic",
    "Array",
    "Average",
    "Averaging",
    "Batch",
    "BatchNorms",
    "Cluster",
    "Culprit",
    "DeviceProfiler",
    "Engine",
    "Finding",
    "Findings",
    "Generators",
    "GradientWatcher",
    "Group",
    "HostSlice",
    "HostTensor",
    "LaterUpdate",
    "LazyTensor",
    "LoaderView",
    "Mesh",
    "MetricValue",
    "Metrics",
    "MicroBatch",
    "Model",
    "ModuleOutput",
    "Objective",
    "Observation",
    "Observer",
    "OperatorLog",
    "Optimizer",
    "OptimizerState",
    "Origin",
    "Output",
    "OutputWatcher",
    "Passes",
    "Probabilities",
    "Probe",
    "RandomSource",
    "Ranks",
    "Recipe",
    "Recorder",
    "Request",
    "Rounding",
    "Sampling",
    "ScriptOptions",
    "Settings",
    "State",
    "Step",
    "TcpTransport",
    "Tensor",
    "Tiling",
    "Total",
    "Transport",
    "Unmeasured",
    "Update",
    "UpdateInterrupted",
    "UpdateResult",
    "Variable",
    "Weights",
    "WrongResult",
    "arguments",
    "around_script",
    "bounds",
    "clip_factor",
    "collective_timeout",
    "configure_hccl",
    "free_endpoint",
    "half_weights_error",
    "host_ranks",
    "initial_slots",
    "keras",
    "long_host_work",
    "mark",
    "note_collective",
    "note_collective_count",
    "note_progress",
    "open_weights",
    "prepare_process",
    "reading",
    "recording",
    "report_at_exit",
    "running",
    "scalars",
    "store_on_loopback",
    "tree",
    "watch_worker",
    "wrong_framework",
    "zeroed_dropout_rates",
]
