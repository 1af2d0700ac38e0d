"""fp16 overflow is caught in each overflow mode. tests/vendor runs these too."""

import pytest
import torch
from torch import nn

import xaccel


def half_product(weight, factor):
    return (weight.half() * factor).float().sum()


def test_the_mode_and_the_precisions_are_the_chips(backend, simulated):
    first_generation = simulated.endswith(":saturating")
    assert backend.capabilities.saturates == first_generation
    assert backend.capabilities.resolve("auto") == ("fp16" if first_generation else "bf16")


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adagrad"])
def test_an_overflow_in_the_backward_pass_skips_the_update(backend, name):
    weight = nn.Parameter(torch.ones(1))
    optimizer = backend.optimizers.create(name, [weight], lr=0.5, weight_decay=0.0)
    scaler = backend.loss_scaler(1024.0)
    scaler.scale(half_product(weight, 100)).backward()  # 102,400 is beyond float16.
    assert weight.grad.isfinite().item() == backend.capabilities.saturates
    assert not scaler.step(optimizer)
    assert (weight.item(), scaler.value) == (1, 512)
    scaler.scale(half_product(weight, 100)).backward()
    assert scaler.step(optimizer)
    assert weight.item() == pytest.approx(-49 if name == "sgd" else 0.5)


def test_a_fused_adamw_of_your_own_is_unscaled_and_skipped(backend):
    weight = nn.Parameter(torch.ones(1, device=backend.device))
    optimizer = torch.optim.AdamW([weight], lr=0.5, eps=100.0, weight_decay=0.0, fused=True)
    scaler = backend.loss_scaler(1024.0)
    for expected in (1, 1 - 0.5 * 100 / (100 + 100)):
        scaler.scale(half_product(weight, 100)).backward()
        scaler.step(optimizer)
        assert weight.item() == pytest.approx(expected)


def test_an_overflow_before_the_update_costs_no_update(backend):
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = backend.optimizers.create("sgd", [weight], lr=1), backend.loss_scaler(2.0)
    torch.full((1,), 60000.0, device=backend.device).half() * 2
    scaler.scale(weight.sum()).backward()
    assert scaler.step(optimizer)


def test_an_infinity_in_float32_is_caught_though_it_raises_no_flag(backend):
    weight = nn.Parameter(torch.ones(1))
    optimizer, scaler = backend.optimizers.create("sgd", [weight], lr=1), backend.loss_scaler(2.0)
    scaler.scale(weight.sum() * float("inf")).backward()
    assert not scaler.step(optimizer)


def test_an_overflow_in_an_updates_first_batch_skips_that_update_alone(backend):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    runner = backend.runner(
        model,
        backend.optimizers.create("sgd", model, lr=1),
        lambda model, batch: model(batch[0]).float().mean(),
        precision="fp16",
        scaler=backend.loss_scaler(1024.0),
        accumulate=2,
    )
    inputs = torch.tensor([[1000.0], [1.0], [2.0], [4.0]])
    result = runner.train_epoch(backend.loader((inputs,), batch_size=1))
    assert (result.skipped, result.updates, model.weight.item()) == (1, 1, -3)


@pytest.mark.parametrize("pass_between", [False, True])
def test_an_overflow_also_skips_a_later_step_of_the_same_gradients(backend, pass_between):
    a, b = (nn.Parameter(torch.ones(1)) for _ in range(2))
    first, second = (backend.optimizers.create("sgd", [weight], lr=1) for weight in (a, b))
    scaler = backend.loss_scaler(1024.0)
    scaler.scale(half_product(a + b, 100)).backward()
    assert not scaler.step(first)
    if pass_between:
        scaler.scale(a.sum()).backward()
        assert scaler.step(first)
    assert (scaler.step(second), b.item()) == (False, 1)


def test_the_module_that_overflows_is_named_in_either_mode(backend):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores, self.out = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            scores = self.scores(x) / 100 - 20
            masked = scores + torch.full_like(scores, torch.finfo(scores.dtype).min)
            return self.out(masked.softmax(-1))

    model = nn.Sequential(nn.Linear(2, 2), Attention(), nn.Linear(2, 2))
    optimizer = backend.optimizers.create("sgd", model, lr=0.1)
    runner = backend.runner(model, optimizer, loss="mse", precision="fp16")
    cause = "overflow flag is first raised" if backend.capabilities.saturates else "finite arises"
    with pytest.raises(xaccel.DivergedError, match=f"{cause} in the module '1', in the forward"):
        runner.train_epoch([(torch.ones(2, 2),) * 2] * 101)
