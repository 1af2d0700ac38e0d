"""Traces from the device's profiler."""

from __future__ import annotations

from xaccel.callbacks import Profiler
from xaccel.testing.expectations import close, equal, expect, notices
from xaccel.testing.kit import Kit
from xaccel.testing.problems import column, descend, weight
from xaccel.testing.registry import check


@check("profiler", together=True)
def each_rank_writes_one_trace_and_trains_as_ever(kit: Kit) -> None:
    runner = descend(kit, callbacks=[Profiler(kit.folder, start=1, updates=2)])
    with notices() as said:
        runner.fit([column(1)] * 2, epochs=2)
    equal([each for each in said if "no trace" in each], [])
    close(weight(kit, runner), -4)
    mine = list(kit.folder.glob(f"rank{kit.backend.rank}-*"))
    equal([folder.name for folder in mine], [f"rank{kit.backend.rank}-update1"])
    expect(any(file.is_file() and file.stat().st_size for file in mine[0].rglob("*")), "a trace")
