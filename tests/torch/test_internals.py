"""Training gives the same weights when torch lacks one of the private names that xaccel uses."""

import sys

import pytest
import torch

import xaccel
from xaccel_torch import internals, optimizer_internals

X = torch.arange(24.0).reshape(8, 3).sin()
Y = torch.tensor([0, 1, -100, 1, 0, 0, 1, -100])


def train(backend):
    backend.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = backend.optimizers.create("sgd", model, lr=0.1, implementation="plain")
    options = {"scaler": backend.loss_scaler(8), "clip_norm": 0.1, "accumulate": 2}
    ema = xaccel.callbacks.EMA(0.5)
    runner = backend.runner(model, optimizer, loss="cross_entropy", callbacks=[ema], **options)
    runner.fit([(X[:5], Y[:5]), (X[5:], Y[5:])], epochs=2)
    with ema.applied():
        average = [parameter.clone() for parameter in model.parameters()]
    return model.state_dict(), average


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((torch, f"_foreach_{name}") for name in ("mul_", "div_", "copy_", "norm", "lerp_")),
        (torch._C._autograd, "_profiler_enabled"),
    ],
)
def test_a_missing_private_name_changes_no_weight(backend, monkeypatch, owner, name):
    expected = train(backend)
    monkeypatch.delattr(owner, name)
    torch.testing.assert_close(train(backend), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("module", "name", "missing"),
    [(internals, "_NLL_LOSS", None), (optimizer_internals, "_BASE_MODULE", sys)],
)
def test_a_private_name_that_was_missing_at_import_changes_no_weight(
    backend, monkeypatch, module, name, missing
):
    expected = train(backend)
    monkeypatch.setattr(module, name, missing)
    torch.testing.assert_close(train(backend), expected, rtol=0, atol=1e-7)


def test_both_routes_find_the_buffers_that_a_checkpoint_holds():
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    expected = [id(model.running_mean), id(model.running_var), id(model.num_batches_tracked)]
    assert list(map(id, internals.buffer_finder(model)())) == expected
    assert list(map(id, internals.saved_buffers(model))) == expected
