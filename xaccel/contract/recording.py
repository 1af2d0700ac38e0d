"""Whether this process is to record, as `xaccel run --record` tells it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

FOLDER, UPDATES = "XACCEL_RECORD", "XACCEL_RECORD_UPDATES"
DEFAULT_UPDATES = 10
FILE = "record.gz"


@dataclass
class Request:
    """Where to record, and how many updates.

    Attributes:
        owner: the recorder of the first runner to train. From then on, nothing may be saved.
    """

    folder: Path
    updates: int
    owner: object = None


_requests: dict[str, Request] = {}


def current() -> Request | None:
    """None in a run that does not record."""
    folder = os.environ.get(FOLDER)
    if not folder:
        return None
    updates = int(os.environ.get(UPDATES, DEFAULT_UPDATES))
    return _requests.setdefault(folder, Request(Path(folder), updates))


def has_begun() -> bool:
    """Whether recording has started. It turns dropout off, so those weights must not be saved."""
    request = current()
    return request is not None and request.owner is not None
