"""Small training problems whose answers arithmetic gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from xaccel.contract.metrics import Mean
from xaccel.contract.types import Array, Batch, Model, Sample
from xaccel.testing.kit import Kit
from xaccel.testing.reference import Reference
from xaccel.training.runner import EpochRunner


def column(*values: float) -> Array:
    """A batch of samples with one feature each, or a weight with one output."""
    return np.array(values, np.float32).reshape(-1, 1)


def mean_output(kit: Kit) -> Callable[..., Any]:
    """A step whose loss is the mean of `w * x`, so that its gradient is the mean of `x`."""

    def step(model: Model, batch: Batch, training: bool) -> Mean:
        return Mean(kit.sum(kit.call(model, batch, training)), kit.rows(batch))

    return step


def masked_squared_error(kit: Kit) -> Callable[..., Any]:
    """The step for a `Regression`'s data."""

    def step(model: Model, batch: Batch, training: bool) -> Mean:
        x, y, mask = batch
        error = kit.call(model, x, training) - y
        return Mean(kit.sum(error * error * mask), kit.sum(mask))

    return step


def descend(kit: Kit, start: float = 0, lr: float = 1, **options: Any) -> EpochRunner:
    """One weight under plain SGD: each update subtracts `lr` times the mean of its samples."""
    model = kit.linear(column(start))
    optimizer = kit.backend.optimizers.create(
        "sgd", model, lr=lr, schedule=options.pop("schedule", None)
    )
    step = options.pop("step", None if "loss" in options else mean_output(kit))
    return kit.backend.runner(model, optimizer, step, progress=False, **options)


def weight(kit: Kit, runner: EpochRunner) -> float:
    return float(kit.values(runner.model)[0].item())


class Regression:
    """Least squares with a mask, so that samples hold unequal numbers of tokens."""

    def __init__(self, size: int) -> None:
        random = np.random.RandomState(0)
        self.start = random.randn(3, 2).astype(np.float32) / 2
        self.x, self.y = (random.randn(size, n).astype(np.float32) for n in (3, 2))
        self.mask = (random.rand(size, 2) < 0.7).astype(np.float32)
        self.mask[0] = 1
        self.data = (self.x, self.y, self.mask)

    def runner(self, kit: Kit, *, start: Array | None = None, **options: Any) -> EpochRunner:
        model, step = kit.linear(self.start if start is None else start), masked_squared_error(kit)
        optimizer = kit.backend.optimizers.create("sgd", model, lr=0.05, momentum=0.5)
        return kit.backend.runner(model, optimizer, step, progress=False, **options)

    def solve(self, updates: Iterable[Any]) -> Array:
        """The weights after one update on each list of rows."""
        reference = Reference("sgd", self.start, momentum=0.5)
        for rows in updates:
            x, y, mask = (array[rows].astype(np.float64) for array in self.data)
            gradient = 2 * x.T @ ((x @ reference.weight - y) * mask) / max(mask.sum(), 1)
            reference.step(gradient, 0.05)
        return reference.weight


def global_batches(kit: Kit, size: int, batch: int, epochs: int = 1) -> list[Array]:
    """The rows of each update of a shuffled run, in the order that the sampler's checks pin."""
    sampler = kit.backend.sampler(
        size, batch_size=batch, shuffle=True, seed=0, epochs=epochs, rank=0, world_size=1
    )
    return list(sampler.batches())


class Stream:
    """Items without a length or an index, from the start on every pass."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = list(items)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._items)


class Noisy:
    """A map-style dataset with random augmentation. It notes what this process reads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.read: list[int] = []

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> tuple[Sample, Sample]:
        self.read.append(index)
        x = np.array([index / self._size, 1, np.random.randn()])
        return x, np.array([index % 3 - 1.0, 0.5])
