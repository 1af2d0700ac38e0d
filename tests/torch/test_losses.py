"""Probabilities as targets and dicts of losses, against plain torch."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import xaccel
from xaccel.plugin import Arithmetic, tree
from xaccel_torch.training.arithmetic import TorchArithmetic

LOSS = {"kind": "cross_entropy", "price": "mse"}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 5)

    def forward(self, x):
        y = self.linear(x)
        return {"kind": y[:, :3], "price": y[:, 3:], "unused": y}


def batches(kinds):
    batch = torch.randn(7, 2), {"kind": torch.tensor(kinds), "price": torch.randn(7, 2)}
    return batch, [tree.slice_rows(batch, rows) for rows in (slice(2), slice(2, 3), slice(3, 7))]


def plain_loss(model, batch):
    outputs, targets = model(batch[0]), batch[1]
    kind = functional.cross_entropy(outputs["kind"], targets["kind"])
    return kind + functional.mse_loss(outputs["price"], targets["price"])


def train(backend, model, data, **options):
    optimizer = backend.optimizers.create("sgd", model, lr=1)
    return backend.runner(model, optimizer, **options).train_epoch(data)


@pytest.mark.parametrize("loss", [LOSS, {"kind": nn.CrossEntropyLoss(), "price": nn.MSELoss()}])
@pytest.mark.parametrize("ignored", [False, True])
def test_a_dict_of_losses_has_the_gradient_of_their_sum(backend, loss, ignored):
    whole, parts = batches([0, 1, -100 if ignored else 2, 2, 1, 0, 0])
    model = Heads()
    plain = copy.deepcopy(model)
    expected = plain_loss(plain, whole)
    expected.backward()
    assert backend.runner(model, loss=loss).evaluate(parts).loss == pytest.approx(expected.item())
    data = [whole] if ignored else parts
    result = train(backend, model, data, loss=loss, accumulate=len(data))
    assert (result.loss, result.metrics) == (pytest.approx(expected.item()), {})
    torch.testing.assert_close(model.linear.weight, plain.linear.weight - plain.linear.weight.grad)


def test_an_output_with_nothing_to_count_adds_nothing(backend):
    (x, targets), _ = batches([-100] * 7)
    model = Heads()
    expected = functional.mse_loss(model(x)["price"], targets["price"]).item()
    before = model.linear.weight.detach().clone()
    assert train(backend, model, [(x, targets)], loss=LOSS).loss == pytest.approx(expected)
    assert torch.equal(model.linear.weight[:3], before[:3])


def test_an_output_with_nothing_to_count_and_a_nan_total_adds_nothing(backend):
    def nothing(outputs, targets):
        count = torch.zeros(())
        return xaccel.Mean((outputs * 0).sum() / count * count, count)

    whole, _ = batches([0] * 7)
    model = Heads()
    before = model.linear.weight.detach().clone()
    train(backend, model, [whole], loss={"kind": nothing, "price": "mse"})
    assert (model.linear.weight == before).all(1).tolist() == [True] * 3 + [False] * 2


def test_accumulating_outputs_whose_counts_are_not_in_proportion_raises(backend):
    _, parts = batches([0, 1, 2, 2, -100, 0, 0])
    with pytest.raises(xaccel.DataError, match="does not count in proportion"):
        train(backend, Heads(), parts, loss=LOSS, accumulate=3)


def test_a_dict_of_losses_goes_on_after_an_infinite_loss(backend):
    (x, targets), _ = batches([0] * 7)
    model, loss = Heads(), {**LOSS, "price": "mae"}
    runner = backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), loss=loss)
    data = [(x, {**targets, "price": targets["price"] + torch.inf}), (x, targets)]
    with pytest.raises(xaccel.DivergedError):
        runner.train_epoch(data, max_updates=1)
    expected = runner.evaluate(data[1:]).loss
    assert runner.train_epoch(data).loss == pytest.approx(expected)


def test_a_dict_of_losses_is_checked(backend):
    for loss in ({}, {"kind": "nonsense"}, {0: "mse"}):
        with pytest.raises(xaccel.ConfigError, match="loss"):
            backend.runner(Heads(), loss=loss)
    for name, lacking in (("size", "outputs"), ("unused", "targets")):
        with pytest.raises(xaccel.DataError, match=f"'{name}', but the {lacking} are"):
            backend.runner(Heads(), loss={name: "mse"}).evaluate(batches([0] * 7)[1])


def test_mixed_targets_have_torchs_gradient(backend):
    x, targets, model = torch.randn(5, 2), torch.randn(5, 3).softmax(-1), nn.Linear(2, 3)
    (gradient,) = torch.autograd.grad(functional.cross_entropy(model(x), targets), model.bias)
    expected = model.bias.detach() - gradient
    data = backend.loader((x, targets), batch_size=3)
    train(backend, model, data, loss="cross_entropy", accumulate=2)
    torch.testing.assert_close(model.bias, expected)


class Derived(Arithmetic):
    """The core's formulas, on the few operations that they need."""

    ops = types.SimpleNamespace(
        asarray=lambda x, dtype: torch.as_tensor(x).to(getattr(torch, dtype)),
        max=torch.amax,
        take_along_axis=lambda x, places, axis: torch.take_along_dim(x, places.long(), axis),
        **{
            name: getattr(torch, name)
            for name in ("reshape", "broadcast_to", "where", "exp", "log", "log1p", "sum", "argmax")
        },
    )

    def forward(self, model, inputs, training):
        return model(*inputs)


CLASSES = torch.tensor([[0, 2], [-100, 1], [1, 1]])
MASK = torch.tensor([[True, False], [True, True], [False, False]])
SOFT = torch.tensor([0.0, 0.25, 0.75]).expand(3, 2, 3)
CALCULATIONS = {
    "cross_entropy": lambda a, x: a.value(a.cross_entropy(x, CLASSES[..., None].int())),
    "nothing counted": lambda a, x: a.value(a.cross_entropy(x, torch.full((3, 2), -100))),
    "accuracy": lambda a, x: a.value(a.accuracy(x, CLASSES)),
    "masked classes": lambda a, x: a.class_indices(x, CLASSES.float(), MASK).long(),
    "weights": lambda a, x: a.value(a.weighted_mean(x, torch.arange(3.0)[:, None], None)),
    "weights and mask": lambda a, x: a.value(a.weighted_mean(x, torch.arange(3.0), MASK)),
    "softmax's inverse": lambda a, x: a.to_logits("softmax", x.softmax(-1), None),
    "sigmoid's inverse": lambda a, x: a.to_logits("sigmoid", x.sigmoid(), None),
    "known logits": lambda a, x: a.to_logits("sigmoid", x, x.flatten()),
    **{
        name: lambda a, x, name=name: a.unreduced(name, x, SOFT)
        for name in ("soft_cross_entropy", "one_hot_accuracy")
    },
    **{
        f"mean {name}": lambda a, x, name=name: a.value(a.elementwise(name, x, SOFT))
        for name in ("binary_cross_entropy", "mse", "mae", "accuracy")
    },
}


@pytest.mark.parametrize("name", CALCULATIONS)
def test_the_derived_arithmetic_has_the_values_and_gradients_of_torchs_kernels(name):
    found = []
    for arithmetic in (Derived(), TorchArithmetic(nn.Identity())):
        logits = torch.linspace(-2, 3, 18).roll(4).reshape(3, 2, 3)
        logits[0, 0] = torch.tensor([0.0, 200.0, -200.0])  # A corner, and two that overflow exp.
        value = CALCULATIONS[name](arithmetic, logits.requires_grad_())
        if value.requires_grad:
            value.sum().backward()
        found.append((value, torch.zeros_like(logits) if logits.grad is None else logits.grad))
    torch.testing.assert_close(*found)


def test_the_derived_arithmetic_hides_no_bad_class():
    with pytest.raises(xaccel.DataError, match="must be integers"):
        Derived().cross_entropy(torch.eye(2), torch.ones(2))
    assert Derived().cross_entropy(torch.eye(2), torch.tensor([0, -1])).total.isnan()
