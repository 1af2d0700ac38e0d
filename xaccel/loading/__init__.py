"""Loaders: this rank's batches, on the device, from a position that a checkpoint can hold."""

from xaccel.loading.factory import adopt, make_loader
from xaccel.loading.loader import Cursor, Loader

__all__ = ["Cursor", "Loader", "adopt", "make_loader"]
