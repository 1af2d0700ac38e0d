"""Checkpoints on disk, with no framework. docs/checkpoint-format.md describes the format."""

from xaccel.checkpoints.files.folder import CheckpointFolder
from xaccel.checkpoints.files.history import History
from xaccel.checkpoints.files.manifest import NewerFormatError
from xaccel.checkpoints.files.snapshots import (
    Snapshot,
    is_absent,
    is_checkpoint,
    read,
    write,
    write_shard,
)

__all__ = [
    "CheckpointFolder",
    "History",
    "NewerFormatError",
    "Snapshot",
    "is_absent",
    "is_checkpoint",
    "read",
    "write",
    "write_shard",
]
