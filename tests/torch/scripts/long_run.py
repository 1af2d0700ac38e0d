"""A run with a long history. On two ranks, with a folder's name, it wrote fixtures/format-2."""

import sys

import numpy as np
import torch

import xaccel

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(12, 1)


def make(backend, side=2, **options):
    backend.seed(0)
    model = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(model.weight, 2)
    torch.nn.init.zeros_(model.bias)

    def step(model, x):
        rows = torch.full((side, side), len(x))
        return {"loss": (model(x) - x).square().mean(), "rows": xaccel.Sum(rows)}

    optimizer = backend.optimizers.create("sgd", model, lr=0.01)
    return backend.runner(model, optimizer, step, progress=False, **options)


def fit(runner, updates, **options):
    train, valid = (runner.backend.loader(X, global_batch_size=size) for size in (4, 12))
    return runner.fit(train, valid, updates=updates, evaluate_every=1, **options)


if __name__ == "__main__":
    runner = make(xaccel.get_backend("torch-cpu"))
    fit(runner, 5)
    runner.save(sys.argv[1])
