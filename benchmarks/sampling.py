"""The sampler over 10^7 samples, against DistributedSampler."""

from __future__ import annotations

import collections
import itertools
import tracemalloc
from collections.abc import Iterator
from typing import Any

from timing import Row, race, ratios, stopwatch
from torch.utils.data import DistributedSampler

SIZE = 10**7


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    def speed_up(ranks: int, count: int | None) -> list[float]:
        def draw(sampler: Any) -> None:
            collections.deque(itertools.islice(sampler, count) if count else sampler, maxlen=0)

        options = {"shuffle": True, "rank": 0}
        rivals = {
            "xaccel": stopwatch(lambda: draw(backend.sampler(SIZE, world_size=ranks, **options))),
            "torch": stopwatch(lambda: draw(DistributedSampler(range(SIZE), ranks, **options))),
        }
        times = race(rivals, max(3, rounds // 6))
        return ratios(times["torch"], times["xaccel"])

    rival = "`DistributedSampler`"
    yield Row("Sampler, first index", rival, speed_up(1, 1), at_least=100)
    yield Row("Sampler, an epoch on 1 rank", rival, speed_up(1, None), at_least=2)
    yield Row("Sampler, an epoch on 8 ranks", rival, speed_up(8, None), at_least=5)

    peaks = []
    for size in (10**4, 10**7, 10**9, 10**12):
        tracemalloc.start()
        collections.deque(itertools.islice(backend.sampler(size, shuffle=True), 10**5), maxlen=0)
        peaks.append(tracemalloc.get_traced_memory()[1] / 16e6)
        tracemalloc.stop()
    yield Row("Sampler's memory, sizes 10^4 to 10^12", "16 MB", peaks, at_most=1)
