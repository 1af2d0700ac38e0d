"""`torch_npu.optim`, unguarded, has these faults. tests/vendor shows that the real one does too."""

import copy
import gc

import pytest
import torch
from torch import nn


@pytest.fixture
def optim(npu):
    import torch_npu

    return torch_npu.optim


def zeros(count=1, **options):
    return [nn.Parameter(torch.zeros(1, device="npu", **options)) for _ in range(count)]


def step(optimizer, parameters, gradient=1.0):
    sum(parameter.sum() * gradient for parameter in parameters).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_gradients_cannot_be_set_to_none(optim):
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        optim.NpuFusedSGD(zeros(), lr=1).zero_grad(set_to_none=True)


def test_a_dropped_gradient_is_reused_for_ever(optim):
    (weight,) = zeros()
    optimizer = optim.NpuFusedSGD([weight], lr=1)
    for gradient in (1, 10, 100):
        (weight.sum() * gradient).backward()
        optimizer.step()
        weight.grad = None
    assert weight.item() == -3


def test_a_late_gradient_is_ignored_by_sgd_and_crashes_adamw(optim):
    weights = zeros(2)
    optimizer = optim.NpuFusedSGD(weights, lr=1)
    step(optimizer, weights[:1])
    step(optimizer, weights)
    assert [weight.item() for weight in weights] == [-2, 0]
    weights = zeros(2)
    optimizer = optim.NpuFusedAdamW(weights)
    step(optimizer, weights[:1])
    with pytest.raises(KeyError, match="step"):
        step(optimizer, weights)


def test_a_frozen_parameter_keeps_moving(optim):
    weights = zeros(2)
    optimizer = optim.NpuFusedSGD(weights, lr=1, momentum=0.5)
    step(optimizer, weights)
    weights[1].requires_grad_(False).grad = None
    step(optimizer, weights[:1])
    assert weights[1].item() == -1.5


@pytest.mark.parametrize(("cured", "expected"), [(False, -1 - 1.5), (True, -1 - 51)])
def test_a_state_loaded_after_a_step_is_ignored(optim, cured, expected):
    weights = zeros()
    optimizer = optim.NpuFusedSGD(weights, lr=1, momentum=0.5)
    step(optimizer, weights)
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["momentum_buffer"].fill_(100)
    optimizer.load_state_dict(state)
    optimizer.is_states_combined = not cured
    step(optimizer, weights)
    assert weights[0].item() == expected


def test_torchs_step_count_is_incremented_twice(optim):
    weights = zeros()
    theirs, fused = torch.optim.AdamW(weights), optim.NpuFusedAdamW(weights)
    step(theirs, weights)
    fused.load_state_dict(theirs.state_dict())
    step(fused, weights)
    assert fused.state[weights[0]]["step"] == 3


def test_a_closure_runs_without_gradients(optim):
    weights = zeros()
    with pytest.raises(RuntimeError, match="does not require grad"):
        optim.NpuFusedSGD(weights, lr=1).step(lambda: weights[0].sum().backward())


def test_a_group_cannot_be_added_after_a_step(optim):
    weights = zeros(2)
    optimizer = optim.NpuFusedSGD(weights[:1], lr=1)
    step(optimizer, weights[:1])
    optimizer.add_param_group({"params": weights[1:]})
    with pytest.raises(IndexError):
        step(optimizer, weights)


def test_a_step_before_any_gradient_breaks_a_later_one(optim):
    weights = zeros()
    optimizer = optim.NpuFusedSGD(weights, lr=1, momentum=0.5)
    optimizer.step()
    with pytest.raises(AttributeError):
        step(optimizer, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.bfloat16(), "either float32 or float16"),
        (lambda t: t.contiguous(memory_format=torch.channels_last), "must be contiguous"),
        (lambda t: t.cpu(), "NPU.* got .*cpu"),
    ],
)
def test_some_parameters_are_refused_only_at_the_step(npu, optim, change, message):
    if "float16" in message and "bf16" not in npu.capabilities.precisions:
        pytest.skip("this chip has no bf16")
    weights = [nn.Parameter(change(torch.zeros(2, 2, 2, 2, device="npu")))]
    optimizer = optim.NpuFusedSGD(weights, lr=1)
    with pytest.raises((TypeError, RuntimeError), match=message):
        step(optimizer, weights)


def test_gradients_that_are_views_of_a_bucket_do_not_fit(optim):
    weights = zeros(2)
    weights[0].grad, weights[1].grad = torch.ones(2, device="npu").split(1)
    with pytest.raises(RuntimeError, match="size"):
        optim.NpuFusedSGD(weights, lr=1).step()


def test_fused_clipping_is_torchs(optim):
    weights = zeros(2)
    optimizer = optim.NpuFusedSGD(weights, lr=1)
    (3 * weights[0] + 4 * weights[1]).backward()
    assert optimizer.clip_grad_norm_fused_(1.0).item() == 5
    assert [weight.grad.item() for weight in weights] == pytest.approx([0.6, 0.8])


def test_the_weights_are_freed_with_the_optimizer(optim):
    weights = zeros()
    optimizer = optim.NpuFusedSGD(weights, lr=1)
    step(optimizer, weights)
    gc.collect()
    assert weights[0].item() == -1
    del optimizer
    gc.collect()
    assert weights[0].isnan().all()
