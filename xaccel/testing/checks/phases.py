"""Optimizers that take turns in an update, and metrics that keep a state."""

from __future__ import annotations

import math

import numpy as np

import xaccel
from xaccel import schedules
from xaccel.contract.types import Array, Batch, Model, Tensor, Tree
from xaccel.testing.expectations import close, equal, raises
from xaccel.testing.kit import Kit
from xaccel.testing.problems import column, descend
from xaccel.testing.registry import check

_X = np.linspace(0.5, 1.5, 9, dtype=np.float32).reshape(-1, 1)


def _two_phases(kit: Kit, every: int = 1, gain: float = 1, **options: Tree) -> xaccel.EpochRunner:
    """y = a * b * x. One phase moves `a` to bring y to 1, and the next moves `b` towards y = 0."""
    model = kit.chain(kit.linear(column(0.5)), kit.linear(column(2)))

    def phase(name: str, part: Model, target: float, gain: float, every: int) -> xaccel.Phase:
        def step(model: Model, x: Batch, training: bool) -> xaccel.Mean:
            error = kit.call(model, x, training) - target
            return xaccel.Mean(kit.sum(error * error) * gain, kit.rows(x))

        halving = schedules.Schedule(lambda t: 0.5**t, per="update")
        optimizer = kit.backend.optimizers.create("sgd", part, lr=0.05, schedule=halving)
        return xaccel.Phase(name, optimizer, step, every=every)

    a, b = kit.parts(model)
    phases = [phase("a", a, 1, 1, 1), phase("b", b, 0, gain, every)]
    return kit.backend.runner(model, phases=phases, progress=False, **options)


def _by_hand(updates: list[Array], every: int) -> list[float]:
    a, b = 0.5, 2.0
    for n, x in enumerate(updates):
        a -= 0.05 * 0.5**n * np.mean(2 * (a * b * x - 1) * b * x)
        if n % every == 0:
            b -= 0.05 * 0.5 ** (n // every) * np.mean(2 * a * b * x * a * x)
    return [a, b]


@check(together=True)
def each_phase_moves_its_own_weights_from_where_the_last_left_them(kit: Kit) -> None:
    for every in (1, 2):
        loader = kit.backend.loader(_X, global_batch_size=2)
        for updates in (1, 4, 6):
            runner = _two_phases(kit, every, accumulate=2)
            checkpoints = xaccel.Checkpoints(kit.folder / str(every))
            runner.fit(loader, updates=updates, checkpoints=checkpoints)
        a, b = _by_hand([_X[:4], _X[4:8], _X[8:]] * 2, every)
        close(kit.values(runner.model), [a, b])
    result = runner.evaluate(loader)
    losses = [np.mean((a * b * _X - target) ** 2) for target in (1, 1, 0)]
    close([result.loss, result.metrics["a/loss"], result.metrics["b/loss"]], losses, 1e-5)


@check("ema", together=True)
def an_update_of_several_phases_is_averaged_and_logged_once(kit: Kit) -> None:
    ema, records = xaccel.callbacks.EMA(0.5), list[Tree]()
    runner = _two_phases(kit, 2, callbacks=[ema, xaccel.callbacks.Log(records.append, every=1)])
    runner.train_epoch(kit.backend.loader(_X[:6], global_batch_size=3))
    start, first, second = (np.array(_by_hand([_X[:3], _X[3:6]][:n], 2)) for n in range(3))
    with ema.applied():
        close(kit.values(runner.model), start / 4 + first / 4 + second / 2)
    if kit.backend.is_main:
        names = [sorted(record["metrics"]) for record in records[:2]]
        equal(names, [["a/loss", "b/loss"], ["a/loss"]])
        if "grad_norm" not in kit.backend.capabilities.lacks:
            close(records[0]["grad_norm"], abs(np.mean(4 * (_X[:3] - 1) * _X[:3])), 1e-5)


@check(together=True)
def an_overflow_skips_its_own_phase_alone(kit: Kit) -> None:
    scaler = kit.backend.loss_scaler(8, max_skips=3)
    runner = _two_phases(kit, gain=math.inf if kit.backend.is_main else 1, scaler=scaler)
    loader = kit.backend.loader(_X[[0] * 9], global_batch_size=3)
    result = runner.train_epoch(loader, max_updates=1)
    close(kit.values(runner.model), [0.5 + 0.05, 2])
    equal(
        (result.updates, result.skipped, scaler.value, list(result.metrics)), (1, 1, 4, ["a/loss"])
    )
    close([kit.backend.optimizers.get_rates(each) for each in runner.optimizers], [0.025, 0.05])
    with raises(xaccel.DivergedError, "phase 'b' overflowed 3 times"):
        runner.train_epoch(loader)


class _Median:
    def __init__(self, kit: Kit) -> None:
        self._to_numpy = kit.backend.to_numpy
        self.reset()

    def reset(self) -> None:
        self._seen: list[float] = []

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self._seen += self._to_numpy(targets).ravel().tolist()

    def compute(self) -> float:
        return float(np.median(self._seen))


@check(together=True)
def a_stateful_metric_sees_each_sample_once_and_keeps_training_apart(kit: Kit) -> None:
    targets = column(1, 2, 4, 8, 16, 32, 64)
    train = kit.backend.loader((targets * 0, targets), global_batch_size=2)
    valid = kit.backend.loader((column(0), column(-1)), global_batch_size=2)
    ends = []

    class Note(xaccel.Callback):
        def on_epoch_end(self, runner: xaccel.EpochRunner, result: xaccel.EpochResult) -> None:
            ends.append(result.metrics["median"])

    for updates in (1, 5, 9):
        options: Tree = {"metrics": {"median": _Median(kit)}, "callbacks": [Note()]}
        runner = descend(kit, loss="mse", **options)
        checkpoints = xaccel.Checkpoints(kit.folder)
        history = runner.fit(
            train, valid, updates=updates, evaluate_every=3, checkpoints=checkpoints
        )
    equal([result.metrics["median"] for result in history], [6, 4, 16])
    equal([result.valid and result.valid.metrics["median"] for result in history], [-1] * 3)
    equal(ends, [8, 8])
