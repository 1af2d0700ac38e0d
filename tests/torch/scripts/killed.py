"""A small run with dropout and augmentation, and the ways in which test_kills.py ends it."""

import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import xaccel

torch.set_num_threads(1)


class Augmented:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.random.randn(2) + index % 5, np.array([index % 3.0])


class Announce(xaccel.Callback):
    def on_update(self, runner):
        if runner.updates == 8:
            print("training", flush=True)


def fit(folder, size=16, workers=0, every=1, callbacks=(), plain=False):
    backend = xaccel.get_backend("torch-cpu")
    backend.seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = backend.optimizers.create("adam", model, lr=0.01)
    loader = backend.loader(Augmented(size), global_batch_size=4, shuffle=True, workers=workers)
    if plain:
        loader = torch.utils.data.DataLoader(Augmented(size), 4, num_workers=workers)
    runner = backend.runner(model, optimizer, loss="mse", callbacks=callbacks)
    runner.fit(loader, epochs=2, checkpoints=xaccel.Checkpoints(folder, every=every, keep=2))


def die_at(point, counts):
    """Kill this process just before the `point`-th file operation for which `counts` is true."""
    seen = itertools.count(1)

    def hook(event, arguments):
        touches_disk = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if touches_disk and counts(event, str(arguments[0])) and next(seen) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def series(root, points):
    """Each run is killed again and again until it ends. Forking spares an import each time."""
    fit(root / "unbroken")
    run = 0
    for point in [*points, 0]:
        folder = root / f"run-{run}"
        if (child := os.fork()) == 0:
            die_at(point, lambda event, path: "checkpoint-" in path)
            fit(folder)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        print("killed" if status else "finished", flush=True)
        run += status == 0


if __name__ == "__main__":
    mode, folder, *rest = sys.argv[1:]
    if mode == "series":
        series(Path(folder), map(int, rest))
    elif mode == "second-save":
        die_at(1, lambda event, path: "update-2" in path and path.endswith("state.safetensors"))
        fit(folder)
    elif mode == "finish":
        for each in (folder, *rest):
            fit(each)
    else:
        fit(
            folder, size=10**9, workers=2, every=None, callbacks=[Announce()], plain=mode == "plain"
        )
