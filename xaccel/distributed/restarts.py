"""What a rank knows about its job having been started again."""

from __future__ import annotations

import functools
import logging
import os

RESTARTS = "XACCEL_RESTARTS"
"""The variable in which the launcher says how many times it has started the ranks before."""


def restarted() -> bool:
    """Whether `xaccel run` or torchrun has started this job's ranks before."""
    counts = (os.environ.get(name) for name in (RESTARTS, "TORCHELASTIC_RESTART_COUNT"))
    return any(count not in (None, "", "0") for count in counts)


def warn_if_starting_over(updates: int, local_rank: int) -> None:
    """Warn if a restarted job has no checkpoint. Call it as training starts.

    One rank of each machine warns, since rank 0's machine may have just joined the job.
    """
    if not updates and not local_rank and restarted():
        _warn_once()


@functools.cache
def _warn_once() -> None:
    logging.getLogger("xaccel").warning(
        "The job was restarted, but has no checkpoint to resume from, so it trains from the "
        "start. Unless it failed before its first save, give fit checkpoints=xaccel.Checkpoints("
        "directory, every=...), in a folder that every machine can see."
    )
