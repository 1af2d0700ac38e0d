"""Recommender-scale datasets: a YAML feature spec over memory-mapped split binary files."""

from xaccel.data.dataset import SplitBinaryDataset, loaders
from xaccel.data.spec import FeatureSpec
from xaccel.data.writer import write_split_binary, write_synthetic

__all__ = ["FeatureSpec", "SplitBinaryDataset", "loaders", "write_split_binary", "write_synthetic"]
