"""The time to import, in a fresh interpreter."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from timing import Row, race, ratios

SCRIPT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def seconds(package: str) -> float:
    return float(subprocess.check_output([sys.executable, "-I", "-c", SCRIPT.format(package)]))


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    rivals = {name: functools.partial(seconds, name) for name in ("xaccel", "accelerate")}
    times = race(rivals, max(3, rounds // 4))
    found = ratios(times["xaccel"], times["accelerate"])
    yield Row("`import xaccel`", "`import accelerate`", found, at_most=0.1)
