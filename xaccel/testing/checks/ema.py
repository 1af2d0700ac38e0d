"""The moving average of the weights."""

from __future__ import annotations

from typing import Any

import numpy as np

import xaccel
from xaccel.callbacks import EMA
from xaccel.contract.types import Array, Batch, Model, Tree
from xaccel.testing.expectations import close, equal, expect, raises
from xaccel.testing.kit import Kit
from xaccel.testing.problems import Regression, column, descend, global_batches, weight
from xaccel.testing.registry import check


@check("ema", together=True)
def the_average_follows_its_formula_from_rank_0s_weights(kit: Kit) -> None:
    problem, ema = Regression(13), EMA(0.75)
    runner = problem.runner(kit, start=problem.start + kit.backend.rank, callbacks=[ema])
    loader = kit.backend.loader(problem.data, global_batch_size=4, shuffle=True)
    runner.train_epoch(loader)
    evaluation = runner.fit(loader, loader, epochs=2)[-1].valid
    batches, expected = global_batches(kit, 13, 4, epochs=2), problem.start.astype(np.float64)
    for count in range(1, len(batches) + 1):
        expected = 0.75 * expected + 0.25 * problem.solve(batches[:count])
    with ema.applied():
        close(kit.values(runner.model), expected)
    outputs = problem.x @ expected
    loss = np.sum((outputs - problem.y) ** 2 * problem.mask) / problem.mask.sum()
    close(evaluation and evaluation.loss, loss, 1e-5)
    close(runner.predict(kit.backend.loader(problem.x, global_batch_size=4)), outputs, 1e-5)
    close(kit.values(runner.model), problem.solve(batches))
    if kit.backend.world_size > 1:
        with raises(xaccel.ConfigError, "every rank the same EMA"):
            descend(kit, callbacks=[EMA(0.5)] * kit.backend.is_main).train_epoch([column(1)])


@check("ema", together=True)
def a_resumed_average_is_the_same_bit_for_bit(kit: Kit) -> None:
    problem = Regression(13)

    def run(updates: int, **options: Any) -> Tree:
        ema = EMA(0.9)
        runner = problem.runner(kit, callbacks=[ema])
        loader = kit.backend.loader(problem.data, global_batch_size=4, shuffle=True)
        history = runner.fit(loader, loader, updates=updates, **options)
        with ema.applied():
            average = kit.values(runner.model)
        return average, kit.values(runner.model), [r.valid and r.valid.loss for r in history]

    checkpoints = xaccel.Checkpoints(kit.folder / "run")
    run(3, checkpoints=checkpoints)
    resumed, model = run(6, checkpoints=checkpoints), kit.linear(problem.start)
    equal(resumed, run(6))
    kit.backend.load(kit.folder / "run", {"ema": model})
    equal(kit.values(model), resumed[0])


@check("ema")
def the_training_weights_come_back_and_are_the_ones_saved(kit: Kit) -> None:
    def failing(model: Model, batch: Batch) -> Tree:
        raise KeyboardInterrupt

    ema = EMA(0.5)
    runner = descend(kit, callbacks=[ema])
    runner.train_epoch([column(4)])
    with raises(KeyboardInterrupt, ""):
        runner.predict([column(1)], failing)
    equal(weight(kit, runner), -4)
    with ema.applied():
        with ema.applied():
            equal(runner.evaluate([column(1)]).loss, -2)
        runner.save(kit.folder / "saved")
        with raises(xaccel.ConfigError, "cannot train inside"):
            runner.train_epoch([column(4)])
        with raises(xaccel.ConfigError, "cannot load inside"):
            runner.load(kit.folder / "saved")
        equal(weight(kit, runner), -2)
    equal(weight(kit, runner), -4)
    models = {name: kit.linear(column(0)) for name in ("model", "ema")}
    kit.backend.load(kit.folder / "saved", models)
    close([kit.values(model)[0] for model in models.values()], [-4, -2], 0)


@check("ema")
def running_statistics_are_not_averaged(kit: Kit) -> None:
    ema, backend = EMA(0.5), kit.backend
    model, x = kit.chain(kit.linear(column(1)), kit.batch_norm(1)), column(1, 2, 6)
    optimizer = backend.optimizers.create("sgd", model, lr=1e-30)  # The weights stay.
    runner = backend.runner(model, optimizer, loss="mse", callbacks=[ema], progress=False)
    runner.train_epoch([(x, x)] * 3)
    equal(runner.predict([x]), backend.runner(model, progress=False).predict([x]))


@check("ema", precision="fp16", together=True)
def an_update_that_overflows_leaves_the_average(kit: Kit) -> None:
    ema = EMA(0.5)
    runner = descend(kit, scaler=kit.backend.loss_scaler(1024), callbacks=[ema])
    result = runner.train_epoch([column(1), column(60000), column(1)])
    equal((result.skipped, result.updates), (1, 2))
    with ema.applied():
        close(weight(kit, runner), -1.25, 2e-3)


@check("ema", "fingerprints", together=True)
def frozen_weights_are_left_out_of_the_model_and_of_its_average(kit: Kit) -> None:
    backend, base = kit.backend, np.random.RandomState(0).randn(1, 20_000).astype(np.float32) / 100

    def build(base: Array) -> Model:
        frozen = kit.chain(kit.linear(base), kit.linear(base.T))
        kit.freeze(frozen)
        return kit.chain(kit.linear(column(1)), frozen)

    def run(updates: int, base: Array = base, **options: Any) -> Tree:
        model, ema = build(base), EMA(0.5)
        optimizer = backend.optimizers.create("sgd", model, lr=0.01, momentum=0.5)
        runner = backend.runner(model, optimizer, loss="mse", callbacks=[ema], progress=False)
        loader = backend.loader((column(1, 2, 3), column(0, 1, 0)), global_batch_size=2)
        runner.fit(loader, updates=updates, **options)
        with ema.applied():
            return kit.values(model)

    checkpoints = xaccel.Checkpoints(kit.folder / "run", frozen=False, keep=1)
    run(3, checkpoints=checkpoints)
    average, model = run(5, checkpoints=checkpoints), build(base)
    equal(average, run(5))
    backend.load(checkpoints.directory, {"ema": model})
    equal(kit.values(model), average)
    size = sum(file.stat().st_size for file in kit.folder.rglob("*.safetensors"))
    expect(size < base.nbytes, f"a checkpoint without the frozen weights, not {size} bytes")
    with raises(xaccel.CheckpointError, "same base"):
        run(6, base * 2, checkpoints=checkpoints)


@check("fingerprints")
def a_fingerprint_changes_when_its_tensor_does(kit: Kit) -> None:
    tensors = kit.backend.to_device([column(1, 2), column(1, 2), column(1, 3)])
    first, same, other = kit.backend.fingerprints(tensors)
    expect(first is not None and first == same != other, "equal ones for equal tensors only")
