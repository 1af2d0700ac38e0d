"""Ready-made callbacks for `backend.runner(..., callbacks=[...])`."""

from xaccel.callbacks.early_stopping import EarlyStopping
from xaccel.callbacks.ema import EMA
from xaccel.callbacks.profiler import Profiler
from xaccel.logs.json_lines import JsonLines
from xaccel.logs.log import Log
from xaccel.logs.mlflow_log import MLflow
from xaccel.logs.progress_bar import ProgressBar
from xaccel.logs.tensorboard_log import TensorBoard
from xaccel.logs.wandb_log import WandB

__all__ = [
    "EMA",
    "EarlyStopping",
    "JsonLines",
    "Log",
    "MLflow",
    "Profiler",
    "ProgressBar",
    "TensorBoard",
    "WandB",
]
