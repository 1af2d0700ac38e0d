"""Trains on two ranks of a device in fixtures/0.2.0/plugin. Each override must take effect."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import xaccel

# The last global batch has one sample, so the second rank is idle for it.
X = np.random.RandomState(0).rand(9, 3).astype(np.float32)
Y = X.sum(1, keepdims=True)


def by_arithmetic(batches):
    """The weights after SGD on the mean squared error, from rank 0's weights, which are 0."""
    weights = np.zeros((3, 1))
    for x, y in ((X[4 * n : 4 * n + 4], Y[4 * n : 4 * n + 4]) for n in batches):
        weights -= 0.1 * 2 * x.T @ (x @ weights - y) / len(x)
    return weights.ravel()


def on_torch():
    import torch

    backend = xaccel.get_backend(options={"lanes": 8, "fast_math": True})
    from xaccel_zeta.on_torch import calls

    def train(implementation="auto", overflow_at=None, **options):
        model, steps = torch.nn.Linear(3, 1, bias=False), []
        torch.nn.init.constant_(model.weight, backend.rank)

        def overflowing(outputs, targets):
            steps.append(len(outputs))
            if len(steps) == overflow_at and backend.rank == 1:
                backend.overflowed = True
            return (outputs - targets).square().mean()

        optimizer = backend.optimizers.create("sgd", model, lr=0.1, implementation=implementation)
        runner = backend.runner(
            model, optimizer, loss=overflowing if overflow_at else "mse", **options
        )
        result = runner.train_epoch(backend.loader((X, Y), global_batch_size=4))
        expected = by_arithmetic(n for n in range(3) if n + 1 != overflow_at)
        np.testing.assert_allclose(backend.to_numpy(model.weight)[0], expected, atol=1e-6)
        assert model.weight.device == torch.device("zeta", backend.rank)
        return result

    assert calls == ["lanes=8", "fast_math=True"]
    try:
        xaccel.get_backend(options={"fast_math": False})
    except xaccel.ConfigError as error:
        refusal = str(error)
    assert "fast_math" in refusal
    assert backend.capabilities.precisions == ("fp32", "fp16")

    for name, said in (("adamw", "fused"), ("sgd", "Zeta's foreach kernels are slow")):
        optimizer = backend.optimizers.create(name, torch.nn.Linear(3, 1), lr=0.1)
        assert said in backend.optimizers.describe(optimizer)
        assert bool(optimizer.defaults["fused"]) == (name == "adamw")

    assert train("vendor").peak_memory > 0
    assert calls.count("ZetaSGD.step") == 3
    assert train(overflow_at=1, scaler=backend.loss_scaler(4)).skipped == 1
    train(compile=True)
    assert "zeta_compiler" in calls
    train(callbacks=[xaccel.callbacks.Profiler("trace", start=0, updates=2)])
    marks = Path(f"trace/rank{backend.rank}-update0/zeta.txt").read_text().split()
    assert {"data", "forward", "backward", "optimizer"} <= set(marks)


def on_tensorflow():
    backend = xaccel.get_backend(precision="bf16")  # Which Zeta computes in float32.
    import keras
    from xaccel_zeta.on_tensorflow import calls

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((3, 1), backend.rank)])
    runner = backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), loss="mse")
    runner.train_epoch(backend.loader((X, Y), global_batch_size=4))
    np.testing.assert_allclose(model.get_weights()[0].ravel(), by_arithmetic(range(3)), atol=1e-6)
    assert "bf16" in calls
    worker = "import xaccel.plugin; xaccel.plugin.watch_worker()"
    subprocess.run([sys.executable, "-c", worker], check=True)


{"torch-zeta": on_torch, "tf-zeta": on_tensorflow}[sys.argv[1]]()
print("The plugin works.")
