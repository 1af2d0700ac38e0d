"""Recommender-scale datasets: a YAML feature spec over memory-mapped split binary files."""

from xaccel.data.dataset import SplitBinaryDataset
from xaccel.data.spec import FeatureSpec
from xaccel.data.synthetic import write_synthetic
from xaccel.data.train_test import loaders
from xaccel.data.writer import write_split_binary

__all__ = ["FeatureSpec", "SplitBinaryDataset", "loaders", "write_split_binary", "write_synthetic"]
