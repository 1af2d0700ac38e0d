"""Trains with SGD, and meets each fault in plan.json once. Rank 0 writes weights.json."""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import numpy as np

import xaccel

PLAN = json.loads(Path("plan.json").read_text())
DATA = np.load("data.npz")
backend = xaccel.get_backend()
RANK_PID = os.getpid()


def fault(place):
    for number, (update, rank, where, kind) in enumerate(PLAN["faults"]):
        # A worker knows only the update at which it was forked, as an epoch began.
        if (rank, where) != (backend.rank, place) or runner.updates != update:
            continue
        if Path(f"fault-{number}").exists():
            continue
        Path(f"fault-{number}").touch()
        if kind == "kill":
            os.kill(RANK_PID, signal.SIGKILL)
        elif kind == "raise":
            raise OSError(f"fault {number}")
        elif kind == "sleep":
            time.sleep(3600)  # sleep
        elif kind == "receive":
            torch.distributed.recv(torch.zeros(1), tag=7)  # receive
        else:  # No signal ends this wait, and PyDLL keeps the interpreter lock.
            libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)  # lock


class Rows:
    def __len__(self):
        return len(DATA["x"])

    def __getitem__(self, index):
        fault("dataset" if os.getpid() == RANK_PID else "worker")
        return X[index], Y[index]


class Faults(xaccel.Callback):
    def on_update(self, runner):
        fault("callback")
        # Each stage lasts until the job has the size that the test wants next.
        for update, size in PLAN.get("stages", []):
            if runner.updates == update and backend.world_size != size:
                backend.print(f"waiting at update {update}", flush=True)
                while not backend.all_reduce(int(runner._agreement.stop_requested)):
                    time.sleep(0.2)


X, Y = DATA["x"], DATA["y"]
if backend.framework == "torch":
    import torch

    model = torch.nn.Linear(X.shape[1], 1, bias=False)
    torch.nn.init.zeros_(model.weight)

    def step(model, batch):
        fault("step")
        return ((model(batch[0]) - batch[1]) ** 2).mean()

else:
    import tensorflow as tf

    model = tf.Module()
    model.weight = tf.Variable(tf.zeros([X.shape[1], 1]))

    @tf.autograph.experimental.do_not_convert
    def in_the_graph():
        fault("step")
        return np.float32(0)

    def step(model, batch):
        zero = tf.reshape(tf.numpy_function(in_the_graph, [], tf.float32), [])
        return tf.reduce_mean((batch[0] @ model.weight - batch[1] + zero) ** 2)


optimizer = backend.optimizers.create("sgd", model, lr=PLAN["lr"])
runner = backend.runner(model, optimizer, step, callbacks=[Faults()])
loader = backend.loader(Rows(), global_batch_size=PLAN["batch"], workers=PLAN["workers"])
runner.fit(loader, updates=PLAN["updates"], checkpoints=xaccel.Checkpoints("run", every=3))
if backend.is_main:
    Path("weights.json").write_text(json.dumps(backend.to_numpy(model.weight).ravel().tolist()))
