"""Records of a run, for `xaccel compare`."""

from __future__ import annotations

import contextlib
import os
from unittest import mock

import numpy as np

from xaccel.contract import recording as request
from xaccel.diagnostics import record
from xaccel.testing.expectations import close, equal
from xaccel.testing.kit import Kit
from xaccel.testing.problems import column, descend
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
