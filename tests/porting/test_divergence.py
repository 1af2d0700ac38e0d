"""`DivergedError` names the module. tests/devices has the overflow flag, and tests/keras Keras."""

import pytest
import torch
from torch import nn

import xaccel


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    """Its own code comes between two children."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.second = nn.Linear(2, 2), function, nn.Linear(2, 2)

    def forward(self, x):
        return self.second(self.function(self.first(x)))


def nan_forward(x):
    return (-x.abs() - 1).sqrt()


def nan_backward(x):
    return (x * 0).sqrt()


def message(middle, loss="mse", **options):
    backend = xaccel.get_backend()
    backend.seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), middle, nn.Linear(2, 2), nn.Dropout())
    options.setdefault("scaler", backend.loss_scaler(1, max_skips=3))
    optimizer = backend.optimizers.create("sgd", model, lr=0.1)
    runner = backend.runner(model, optimizer, loss=loss, **options)
    with pytest.raises(xaccel.DivergedError) as caught:
        runner.train_epoch(backend.loader((torch.randn(24, 2),) * 2, batch_size=4))
    if options["scaler"]:  # The search leaves no trace.
        assert model[1].num_batches_tracked == 0
    assert all(each.grad is None for each in model.parameters())
    return str(caught.value)


@pytest.mark.parametrize("kind", [Apply, Block])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_module_and_the_pass_are_named(kind, accumulate):
    found = message(kind(nan_forward), accumulate=accumulate)
    assert found.endswith("value that is not finite arises in the module '2', in the forward pass.")
    found = message(kind(nan_backward), accumulate=accumulate)
    assert "gradient that is not finite arises in the module '2', in the backward pass" in found


def test_a_mask_is_not_blamed_for_a_later_fault():
    mask = Apply(lambda x: x + torch.tensor([0, -torch.inf], device=x.device))
    for fault in (nan_forward, nan_backward):
        assert "'2.2'" in message(nn.Sequential(mask, nn.Softmax(-1), Apply(fault)))
    assert "'2'" in message(Apply(lambda x: (x * 0).log()))  # This minus infinity is no mask.


def test_the_loss_is_blamed_when_no_module_is_at_fault():
    for fault in (nan_forward, nan_backward):
        found = message(nn.Identity(), lambda outputs, targets, f=fault: f(outputs).mean(-1))
        assert "in the step, outside any module" in found


def test_without_a_scaler_bad_weights_get_a_way_to_find_the_module_and_no_guess():
    found = message(Apply(nan_backward), scaler=None)
    assert "loss_scaler(1, max_skips=1)" in found
    assert "the module '" not in found


def test_the_phase_that_overflows_is_searched():
    backend = xaccel.get_backend()
    model = nn.ModuleDict({"sound": nn.Linear(2, 2), "bad": Block(nan_backward)})
    phases = [
        xaccel.Phase(
            name,
            backend.optimizers.create("sgd", model[name], lr=0.1),
            lambda model, batch, name=name: model[name](batch[0]).mean(),
        )
        for name in model
    ]
    runner = backend.runner(model, phases=phases, scaler=backend.loss_scaler(1, max_skips=2))
    with pytest.raises(xaccel.DivergedError, match="the module 'bad', in the backward"):
        runner.train_epoch([(torch.ones(2, 2),)] * 3)
