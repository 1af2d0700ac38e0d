"""`evaluate` joins the outputs of small batches, and `predict` keeps them, without changing any."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import xaccel

ROWS = 3 * 300 + 2  # Two full groups of batches, a part of one, and a short batch.


class Overwriting(nn.Module):
    """Returns its input, in the same memory each time, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.memory = {}

    def forward(self, x):
        return self.memory.setdefault(x.shape, torch.empty_like(x)).copy_(x)


def overwritten_batches(*arrays):
    writers = [Overwriting() for _ in arrays]
    for parts in zip(*(array.split(3) for array in arrays)):
        yield tuple(write(part) for write, part in zip(writers, parts))


def test_a_classifiers_loss_and_accuracy_are_those_of_the_whole_set(backend):
    backend.seed(0)
    logits, labels = torch.randn(ROWS, 5), torch.randint(5, (ROWS,))
    labels[torch.rand(ROWS) < 0.5] = -100  # Some batches count nothing.
    runner = backend.runner(Overwriting(), loss="cross_entropy", metrics=["accuracy"])
    result = runner.evaluate(overwritten_batches(logits, labels))
    expected = functional.cross_entropy(logits.double(), labels).item()
    assert result.loss == pytest.approx(expected, rel=1e-6)
    right = (logits.argmax(-1) == labels).sum().item()
    assert result.metrics == {"accuracy": right / (labels != -100).sum().item()}
    assert result.samples == ROWS


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1), (ROWS, 2, 3)])
def test_a_regressions_errors_are_those_of_the_whole_set(backend, shape):
    backend.seed(0)
    outputs, targets = torch.randn(shape), torch.randn(shape)
    runner = backend.runner(Overwriting(), loss="mse", metrics=["mae"])
    result = runner.evaluate(overwritten_batches(outputs, targets))
    errors = outputs.double() - targets
    assert result.loss == pytest.approx(errors.square().mean().item(), rel=1e-6)
    assert result.metrics["mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-6)


def test_batches_of_mixed_lengths_and_types_each_count_once(backend):
    kinds = [(2, torch.float32), (2, torch.float32), (3, torch.float32), (2, torch.bfloat16)] * 5
    batches = [
        (torch.full((1, length), float(n), dtype=dtype), torch.zeros(1, length))
        for n, (length, dtype) in enumerate(kinds)
    ]
    total = sum(n * length for n, (length, _) in enumerate(kinds))
    assert backend.runner(nn.Identity(), loss="mae").evaluate(batches).loss == total / 45


def test_targets_may_have_the_other_half_type_than_autocast(backend):
    batches = [(torch.ones(2), torch.full((2,), 3, dtype=torch.float16))] * 4
    runner = backend.runner(nn.Identity(), loss="mse", precision="bf16")
    assert runner.evaluate(batches).loss == 4
    with torch.autocast("cpu", torch.bfloat16):
        assert runner.evaluate(batches).loss == 4


def test_an_error_shows_the_batchs_own_shape_and_leaves_nothing_for_the_next_call(backend):
    runner = backend.runner(nn.Identity(), loss="mae")
    good, bad = (torch.ones(2, 3), torch.zeros(2, 3)), (torch.ones(2, 3), torch.zeros(2, 4))
    with pytest.raises(xaccel.DataError, match=r"\(2, 3\) and targets of shape \(2, 4\)"):
        runner.evaluate([good] * 5 + [bad] * 5)
    assert runner.evaluate([(good[0] * 2, good[1])] * 3).loss == 2


def test_predict_gives_each_batchs_own_outputs(backend):
    inputs = torch.arange(float(ROWS))
    found = backend.runner(Overwriting()).predict(overwritten_batches(inputs))
    assert np.array_equal(found, inputs)
