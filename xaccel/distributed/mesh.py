"""`Mesh`: the ranks of a job, in named groups."""

from __future__ import annotations

from dataclasses import dataclass

from xaccel.distributed.ranks import Ranks


@dataclass(frozen=True)
class Mesh:
    """For backends: which ranks an operation is over, as `backend.mesh`.

    Replicated and sharded training both give every rank data of its own, so there the two groups
    are the same.

    Attributes:
        world: every rank. Stopping, saving and errors are agreed among them.
        data: this rank and those that read other samples than it. Loaders split a batch among
            them, counts and metrics are summed over them, and each has its own random stream.
    """

    world: Ranks
    data: Ranks
