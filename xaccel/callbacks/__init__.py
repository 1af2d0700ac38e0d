"""Ready-made callbacks for `backend.runner(..., callbacks=[...])`."""

from xaccel.callbacks.early_stopping import EarlyStopping
from xaccel.callbacks.logs import JsonLines, TensorBoard
from xaccel.callbacks.progress_bar import ProgressBar

__all__ = ["EarlyStopping", "JsonLines", "ProgressBar", "TensorBoard"]
