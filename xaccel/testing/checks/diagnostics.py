"""Records for `xaccel compare`, the profiler's traces, and where a NaN began."""

from __future__ import annotations

import contextlib
import math
import os
from unittest import mock

import numpy as np

import xaccel
from xaccel.callbacks import Profiler
from xaccel.contract import recording as request
from xaccel.diagnostics import record
from xaccel.testing.expectations import close, equal, expect, notices, raises
from xaccel.testing.kit import Kit
from xaccel.testing.problems import column, descend, weight
from xaccel.testing.registry import check


@check("record", together=True)
def a_record_has_the_whole_updates_gradient_unscaled_and_not_clipped(kit: Kit) -> None:
    variables = {request.FOLDER: str(kit.folder), request.UPDATES: "2"}
    data = kit.backend.loader(column(1, 2, 3, 6, 5, 5, 5, 5, 9), global_batch_size=2)
    with mock.patch.dict(os.environ, variables), contextlib.suppress(SystemExit):
        scaler = kit.backend.loss_scaler(8.0)
        runner = descend(kit, accumulate=2, clip_norm=0.5, scaler=scaler)
        runner.train_epoch(data)
    steps = record.read(kit.folder).steps
    equal([(step.update, step.samples) for step in steps], [(1, 4), (2, 4)])
    close(np.array([row[0] for step in steps for row in step.gradients.values()]), [3, 5])
    close(np.array([row[0] for step in steps for row in step.weights.values()]), [0.5, 1])


@check("profiler", together=True)
def the_profiler_writes_one_trace_for_each_rank_and_changes_no_weight(kit: Kit) -> None:
    runner = descend(kit, callbacks=[Profiler(kit.folder, start=1, updates=2)])
    with notices() as said:
        runner.fit([column(1)] * 2, epochs=2)
    equal([each for each in said if "no trace" in each], [])
    close(weight(kit, runner), -4)
    mine = list(kit.folder.glob(f"rank{kit.backend.rank}-*"))
    equal([folder.name for folder in mine], [f"rank{kit.backend.rank}-update1"])
    expect(any(file.is_file() and file.stat().st_size for file in mine[0].rglob("*")), "a trace")


@check("find_culprit")
def a_run_that_diverges_says_where_the_nan_began(kit: Kit) -> None:
    runner = descend(kit, start=1, scaler=kit.backend.loss_scaler(1, max_skips=1))
    with raises(xaccel.DivergedError, "On the last batch, .* in the forward pass"):
        runner.train_epoch([column(math.nan)])
    equal(weight(kit, runner), 1)
