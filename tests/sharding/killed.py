"""`python killed.py FOLDER SEED`: forks jobs of 2 or 3 ranks, and kills a rank during a save."""

import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
import torch._dynamo
import torch.distributed.fsdp

import xaccel
from xaccel.launch.layout import free_port

UPDATES = 40
X = np.random.RandomState(0).randn(12, 5).astype(np.float32)


def train(folder):
    backend = xaccel.get_backend("torch-cpu")
    torch.manual_seed(0)
    model = backend.shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 5)))
    optimizer = backend.optimizers.create("sgd", model, lr=0.05, momentum=0.5)
    loader = backend.loader((X, X), global_batch_size=6, shuffle=True)
    checkpoints = xaccel.Checkpoints(folder, every=1, keep=2)
    backend.runner(model, optimizer, loss="mse").fit(
        loader, updates=UPDATES, checkpoints=checkpoints
    )


def die_at(count):
    """At one of the calls by which a save changes the disk."""
    left = [count]

    def counted(function):
        def call(*arguments, **options):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    os.fsync, os.rename, os.unlink = map(counted, (os.fsync, os.rename, os.unlink))


def job(folder, size, victim=None, count=0):
    """Return whether it finished."""
    port, pids = free_port(), set()
    for rank in range(size):
        if pid := os.fork():
            pids.add(pid)
            continue
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({k: str(v) for k, v in place.items()}, GLOO_SOCKET_IFNAME="lo")
        if rank == victim:
            die_at(count)
        try:
            train(folder)
        except RuntimeError:  # Its peer is gone.
            os._exit(1)
        except xaccel.XaccelError:
            traceback.print_exc()
            os._exit(2)
        os._exit(0)
    statuses = []
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        statuses.append(os.waitstatus_to_exitcode(status))
        if status:
            time.sleep(0.1)  # Rank 0 has time to commit what it wrongly might.
            for other in pids:
                os.kill(other, signal.SIGKILL)
    assert 2 not in statuses
    return not any(statuses)


if __name__ == "__main__":
    root, draw = Path(sys.argv[1]), random.Random(int(sys.argv[2]))
    for _ in range(12):
        size = draw.choice([2, 2, 3])
        victim = draw.choice([0, size - 1])
        assert not job(root / "broken", size, victim, draw.randrange(1, 6 if victim else 36))
    assert job(root / "broken", 2)
    train(root / "unbroken")
