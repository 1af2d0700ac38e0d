"""Optimizers and schedules, against torch.optim's formulas."""

from __future__ import annotations

from typing import Any

import numpy as np

import xaccel
from xaccel import schedules
from xaccel.contract.types import Model, Tensor, Tree
from xaccel.testing.expectations import close, expect, raises
from xaccel.testing.kit import Kit
from xaccel.testing.problems import column, descend, mean_output, weight
from xaccel.testing.reference import Reference
from xaccel.testing.registry import check

SETTINGS: list[tuple[str, dict[str, Any]]] = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("sgd", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("adam", {}),
    ("adam", {"betas": (0.8, 0.7), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("adamw", {}),
    ("adamw", {"weight_decay": 0.3, "maximize": True}),
    ("adagrad", {}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("rmsprop", {}),
    ("rmsprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


@check()
def each_optimizer_follows_torchs_formula_under_a_schedule(kit: Kit) -> None:
    gradients = np.random.RandomState(0).randn(20, 1, 3).astype(np.float32)
    for name, settings in SETTINGS:
        model, reference = kit.linear(column(1, -2, 0.5)), Reference(name, [1, -2, 0.5], **settings)
        schedule = schedules.multistep([8], per="update")
        optimizer = kit.backend.optimizers.create(
            name, model, lr=0.02, schedule=schedule, **settings
        )
        kit.backend.runner(model, optimizer, mean_output(kit), progress=False).train_epoch(
            list(gradients)
        )
        for t, gradient in enumerate(gradients):
            reference.step(gradient[0], 0.02 if t < 8 else 0.002)
        close(kit.values(model), reference.weight, 1e-5)


@check()
def every_implementation_gives_the_same_update_or_is_refused(kit: Kit) -> None:
    for implementation in ("auto", "fused", "foreach", "plain", "vendor", "apex"):
        model = kit.linear(column(0))
        try:
            optimizer = kit.backend.optimizers.create(
                "sgd", model, lr=0.1, momentum=0.9, implementation=implementation
            )
        except (xaccel.ConfigError, xaccel.BackendUnavailableError) as error:
            expect(implementation != "auto" and implementation in str(error), f"not: {error}")
            continue
        runner = kit.backend.runner(model, optimizer, mean_output(kit), progress=False)
        runner.train_epoch([column(1)] * 2)
        close(kit.values(model), -0.29)
        line = kit.backend.optimizers.describe(optimizer)
        expect("sgd" in line and "\n" not in line, f"one line that names sgd, not {line!r}")


@check()
def sparse_gradients_give_the_dense_result(kit: Kit) -> None:
    table, batches = np.arange(8).reshape(4, 2) / 8, [[0, 0, 1], [2, 2, 2], [0, 3, 1]]

    def step(model: Model, ids: Tensor, training: bool) -> xaccel.Mean:
        return xaccel.Mean(kit.sum(kit.call(model, ids, training)), 1)

    for name, settings in SETTINGS:
        model, reference = kit.embedding(table), Reference(name, table, **settings)
        optimizer = kit.backend.optimizers.create(name, model, lr=0.02, **settings)
        runner = kit.backend.runner(model, optimizer, step, clip_norm=4.0, progress=False)
        runner.train_epoch(list(np.array(batches)))
        for ids in batches:
            gradient = np.bincount(ids, minlength=4)[:, None] * np.ones(2)
            reference.step(gradient * min(1, 4 / np.linalg.norm(gradient)), 0.02)
        close(kit.values(model), reference.weight, 1e-5)


@check()
def a_parameter_is_left_alone_until_its_first_gradient(kit: Kit) -> None:
    for name, settings in (SETTINGS[1], SETTINGS[5]):
        model = kit.chain(kit.linear(column(1)), kit.linear(column(2)))
        optimizer = kit.backend.optimizers.create(name, model, lr=0.1, **settings)
        references = [Reference(name, start, **settings) for start in (1, 2)]
        scaler, x = kit.backend.loss_scaler(1, dynamic=False), kit.backend.to_device(column(3))
        for used in (1, 1, 2, 2, 1):

            def loss(parts: list[Tree] = kit.parts(model)[:used], x: Tensor = x) -> Any:  # noqa: B008
                return sum(kit.sum(kit.call(part, x, True)) for part in parts)

            kit.own_step(scaler, optimizer, loss)
            for reference in references[:used]:
                reference.step(3, 0.1)
        close(kit.values(model), [reference.weight for reference in references], 1e-5)


def _both_parts(kit: Kit) -> Any:
    def step(model: Model, x: Tensor, training: bool) -> Tree:
        return sum(kit.sum(kit.call(part, x, training)) for part in kit.parts(model))

    return step


@check()
def each_group_has_its_own_settings(kit: Kit) -> None:
    model = kit.chain(kit.linear(column(1)), kit.linear(column(1)))
    first, second = kit.parts(model)
    groups = [{"params": first, "weight_decay": 0.5}, {"params": second, "lr": 0.3}]
    schedule = schedules.warmup(2, per="update")
    optimizer = kit.backend.optimizers.create("sgd", groups, lr=0.1, schedule=schedule)
    kit.backend.runner(model, optimizer, _both_parts(kit), progress=False).train_epoch([column(1)])
    close(kit.values(model), [1 - 0.05 * 1.5, 1 - 0.15])


@check()
def each_optimizer_has_its_own_schedule(kit: Kit) -> None:
    model = kit.chain(kit.linear(column(0)), kit.linear(column(0)))
    both = schedules.poly(4, 1, per="update"), schedules.multistep([1], 0.5, per="epoch")
    optimizers = [
        kit.backend.optimizers.create("sgd", part, lr=1, schedule=schedule)
        for part, schedule in zip(kit.parts(model), both)
    ]
    runner = kit.backend.runner(model, optimizers, _both_parts(kit), progress=False)
    runner.fit([column(1)] * 3, epochs=2)
    close(kit.values(model), [-(1 + 0.75 + 0.5 + 0.25), -(3 + 1.5)])


@check()
def set_epoch_moves_a_schedule_in_ones_own_loop(kit: Kit) -> None:
    runner = descend(kit, schedule=schedules.multistep([1, 2], 0.5, per="epoch"))
    kit.backend.optimizers.set_epoch(runner.optimizers[0], 2)
    x, scaler = kit.backend.to_device(column(1)), kit.backend.loss_scaler()
    kit.own_step(scaler, runner.optimizers, lambda: kit.sum(kit.call(runner.model, x, True)))
    close(weight(kit, runner), -0.25)


@check()
def an_optimizer_that_the_user_built_is_accepted(kit: Kit) -> None:
    model = kit.linear(column(0))
    runner = kit.backend.runner(model, kit.own_sgd(model, 0.5), mean_output(kit), progress=False)
    runner.train_epoch([column(1, 3)])
    close(kit.values(model), -1)


@check()
def a_bad_optimizer_is_refused_with_the_near_match(kit: Kit) -> None:
    model, create = kit.linear(column(0)), kit.backend.optimizers.create
    with raises(xaccel.ConfigError, "Did you mean 'adamw'"):
        create("adamww", model, lr=0.1)
    with raises(xaccel.ConfigError, "Did you mean 'momentum'"):
        create("sgd", model, lr=0.1, momentun=0.9)
    for lr in (0, -1, float("nan")):
        with raises(xaccel.ConfigError, "lr"):
            create("sgd", model, lr=lr)
    with raises(xaccel.ConfigError, "none of the model's parameters"):
        kit.backend.runner(kit.linear(column(0)), create("sgd", model, lr=0.1), loss="mse")
