"""Times rivals in turn, round after round, so that a busy moment hits them all alike."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass
class Row:
    """One ratio for each round. With `at_least` it is how many times faster xaccel is; with
    `at_most`, xaccel's share of the rival's time."""

    work: str
    against: str
    ratios: list[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.ratios)

    @property
    def quartiles(self) -> tuple[float, float]:
        low, _, high = statistics.quantiles(self.ratios, method="inclusive")
        return low, high

    @property
    def met(self) -> bool:
        if self.at_least is not None:
            return self.median >= self.at_least
        return self.at_most is None or self.median <= self.at_most


def stopwatch(work: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        gc.collect()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return seconds


def race(rivals: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each rival's seconds in each round, after one round to warm up. The order rotates."""
    names = list(rivals)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(rivals[name]())
    return {name: seconds[1:] for name, seconds in times.items()}


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below)]
