"""Loss scaling, in one's own loop and in the runner."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import xaccel
from xaccel import schedules
from xaccel.contract.types import Model, Tensor
from xaccel.testing.expectations import close, equal, raises
from xaccel.testing.kit import Kit
from xaccel.testing.problems import column, descend, weight
from xaccel.testing.registry import check


def _with_gradient(kit: Kit, model: Model, *gradient: float) -> Callable[[], Tensor]:
    x = kit.backend.to_device(np.array([gradient], np.float32))
    return lambda: kit.sum(kit.call(model, x, True))


@check()
def an_overflow_moves_neither_the_weights_nor_the_schedule(kit: Kit) -> None:
    model, scaler = kit.linear(column(1)), kit.backend.loss_scaler(1024)
    halving = schedules.Schedule(lambda t: 0.5**t, per="update")
    optimizer = kit.backend.optimizers.create("adamw", model, lr=0.1, schedule=halving)
    equal(kit.own_step(scaler, optimizer, _with_gradient(kit, model, math.inf)), False)
    equal((kit.values(model), scaler.value), ([[[1]]], 512))
    equal(kit.own_step(scaler, optimizer, _with_gradient(kit, model, 1)), True)
    close(kit.values(model), 1 - 0.1 * 0.01 - 0.1)  # Adam's first step, at the first rate.
    close(kit.backend.optimizers.get_rates(optimizer), 0.05)


@check()
def clipping_sees_the_unscaled_gradient(kit: Kit) -> None:
    for clip_norm, expected in ((1, [-0.6, -0.8]), (10, [-3, -4])):
        model = kit.linear(column(0, 0))
        optimizer = kit.backend.optimizers.create("sgd", model, lr=1)
        loss = _with_gradient(kit, model, 3, 4)
        kit.own_step(kit.backend.loss_scaler(1024), optimizer, loss, clip_norm)
        close(kit.values(model), expected)


@check()
def endless_nan_stops_at_the_minimum_and_diverges_with_finite_weights(kit: Kit) -> None:
    scaler = kit.backend.loss_scaler(8, minimum=2, max_skips=6)
    runner = descend(kit, start=1, scaler=scaler)
    with raises(xaccel.DivergedError, "6 updates in a row"):
        runner.train_epoch([column(math.nan)] * 20)
    equal((scaler.value, weight(kit, runner)), (2, 1))


@check()
def one_optimizers_overflow_skips_them_all(kit: Kit) -> None:
    models, scaler = [kit.linear(column(0)) for _ in range(2)], kit.backend.loss_scaler(1024)
    optimizers = [kit.backend.optimizers.create("sgd", model, lr=1) for model in models]
    first, second = _with_gradient(kit, models[0], math.inf), _with_gradient(kit, models[1], 1)
    equal(kit.own_step(scaler, optimizers, lambda: first() + second()), False)
    equal(([kit.values(model)[0].item() for model in models], scaler.value), ([0, 0], 512))
    kit.own_step(scaler, optimizers, second)
    close([kit.values(model)[0] for model in models], [0, -1])  # Nothing was left over.


class _InTurn:
    """A scaler for `Kit.own_step` that steps optimizers of one parameter each, one by one."""

    def __init__(self, scaler: xaccel.LossScaler) -> None:
        self.scale, self._step = scaler.scale, scaler.step

    def step(self, optimizers: list[Any], gradients: Any = None, **options: Any) -> bool:
        for place, optimizer in enumerate(optimizers):
            applied = self._step(optimizer, gradients and [gradients[place]], **options)
        return applied


@check()
def gradients_keep_their_scale_when_another_optimizers_step_moves_it(kit: Kit) -> None:
    def second_weight(gradient: float) -> list[Any]:
        models = [kit.linear(column(0)) for _ in range(2)]
        optimizers = [kit.backend.optimizers.create("sgd", model, lr=1) for model in models]
        first, second = _with_gradient(kit, models[0], gradient), _with_gradient(kit, models[1], 1)
        scaler = kit.backend.loss_scaler(1024, growth_interval=1)
        kit.own_step(_InTurn(scaler), optimizers, lambda: first() + second())
        return kit.values(models[1])

    close([second_weight(math.inf), second_weight(1)], [-1, -1])


@check(precision="fp16")
def an_overflow_skips_every_step_that_takes_its_gradients(kit: Kit) -> None:
    models, scaler = [kit.linear(column(0)) for _ in range(2)], kit.backend.loss_scaler(1024)
    optimizers = [kit.backend.optimizers.create("sgd", model, lr=1) for model in models]
    first, second = (_with_gradient(kit, model, 60000) for model in models)
    equal(kit.own_step(_InTurn(scaler), optimizers, lambda: first() + second()), False)
    equal([kit.values(model)[0].item() for model in models], [0, 0])
    equal(kit.own_step(scaler, optimizers[1], _with_gradient(kit, models[1], 1)), True)


@check()
def a_static_scale_gives_the_unscaled_weights(kit: Kit) -> None:
    def train(name: str, momentum: dict[str, Any], sparse: bool, scale: float) -> list[Any]:
        table = np.arange(6, dtype=np.float32).reshape(3, 2)
        model, ids = (kit.embedding if sparse else kit.linear)(table), np.array([0, 2, 2])
        x = kit.backend.to_device(ids if sparse else np.eye(3)[ids])
        optimizer = kit.backend.optimizers.create(name, model, lr=0.1, **momentum)
        scaler = kit.backend.loss_scaler(scale, dynamic=False)
        for _ in range(3):
            kit.own_step(scaler, optimizer, lambda: kit.sum((y := kit.call(model, x, True)) * y))
        equal(scaler.value, scale)
        return kit.values(model)

    cases: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in ("adam", "adagrad", "sgd")]
    for name, momentum in [*cases, ("sgd", {"momentum": 0.9})]:
        unscaled = train(name, momentum, False, 1)
        for sparse in (False, True):
            close(train(name, momentum, sparse, 1024), unscaled)


@check()
def a_static_scale_still_skips_and_a_skip_stays_out_of_the_loss(kit: Kit) -> None:
    scaler = kit.backend.loss_scaler(64, dynamic=False)
    halving = schedules.Schedule(lambda t: 0.5**t, per="update")
    runner = descend(kit, start=4, scaler=scaler, accumulate=2, schedule=halving)
    result = runner.train_epoch([column(x) for x in (1, 1, 5, math.inf, 2, 2)])
    equal((result.updates, result.skipped, runner.updates, scaler.value), (2, 1, 2, 64))
    close([result.loss, weight(kit, runner)], [(4 + 3 * 2) / 2, 4 - 1 - 0.5 * 2])


@check()
def the_scale_grows_after_its_interval_and_its_state_carries_over(kit: Kit) -> None:
    first, second = (kit.backend.loss_scaler(initial, growth_interval=3) for initial in (4, 1))
    descend(kit, scaler=first).train_epoch([column(1)] * 5)
    equal(first.state_dict(), {"scale": 8, "good_steps": 2, "skips": 0})
    second.load_state_dict(first.state_dict())
    runner = descend(kit, scaler=second)
    runner.train_epoch([column(1)] * 2)
    equal((second.value, weight(kit, runner)), (16, -2))


@check()
def a_meaningless_scale_is_refused(kit: Kit) -> None:
    for initial in (0, -2, math.nan, math.inf):
        with raises(xaccel.ConfigError, "initial"):
            kit.backend.loss_scaler(initial)
