"""How long training stands still for a periodic save of 500 MB, against torch.save."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from timing import Row, ratios, stopwatch

import xaccel


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    # 42 million weights and Adam's two moments.
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(10)))
    optimizer = backend.optimizers.create("adamw", model, lr=1e-3)
    ours: list[float] = []
    theirs: list[float] = []
    paused: list[float] = []

    class Rival(xaccel.Callback):
        """It runs just before the save, which lasts until the next step begins."""

        def on_update(self, runner: xaccel.EpochRunner) -> None:
            # In a real run, the last save has long been written when the next is due.
            while runner.updates > 1 and [
                p.name.split("-")[-1] for p in run.glob("*-update-*")
            ] != [str(runner.updates - 1)]:
                time.sleep(0.1)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            theirs.append(stopwatch(lambda: torch.save(state, rival))())
            rival.unlink()
            paused.append(time.perf_counter())

    def step(model: torch.nn.Module, x: torch.Tensor) -> Any:
        if paused:
            ours.append(time.perf_counter() - paused.pop())
        return model(x).mean()

    with tempfile.TemporaryDirectory(dir=".") as folder:
        run, rival = Path(folder, "run"), Path(folder, "torch.pt")
        runner = backend.runner(model, optimizer, step, callbacks=[Rival()], progress=False)
        batches = [torch.ones(1, 2048)] * (max(3, rounds // 4) + 2)
        runner.fit(batches, epochs=1, checkpoints=xaccel.Checkpoints(run, every=1, keep=1))
    yield Row("Stall for a save of 500 MB", "`torch.save`", ratios(ours, theirs)[1:], at_most=0.5)
