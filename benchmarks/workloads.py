"""The two models that most rows train, and the loop that they are measured against."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from timing import race, stopwatch
from torch import nn
from torch.nn.functional import cross_entropy

ROWS, BATCH = 16384, 64
Epoch = Callable[[], object]


def mlp() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def transformer() -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000))


def by_hand(
    model: Any,
    optimizer: Any,
    batches: Callable[[], Iterable[Any]],
    backward: Callable[[torch.Tensor], object] = torch.Tensor.backward,
) -> Epoch:
    """The bare loop. It keeps no loss or metrics, which xaccel does."""

    def epoch() -> None:
        for x, y in batches():
            optimizer.zero_grad()
            logits = model(x)
            if logits.ndim > 2:
                logits, y = logits.flatten(0, 1), y.flatten()
            backward(cross_entropy(logits, y))
            optimizer.step()

    return epoch


def tuned(backend: Any, model: nn.Module) -> Any:
    kernel = "fused" if "adamw" in backend.fused_optimizers else "foreach"
    return torch.optim.AdamW(model.to(backend.device).parameters(), 1e-3, **{kernel: True})


def by_runner(backend: Any, model: nn.Module, batches: Any, **options: Any) -> Epoch:
    if "step" not in options:
        options["loss"] = "cross_entropy"
    optimizer = options.pop("optimizer", None) or tuned(backend, model)
    runner = backend.runner(model, optimizer, progress=False, **options)
    return lambda: runner.train_epoch(batches)


def gathering(backend: Any, *arrays: torch.Tensor) -> Callable[[], Iterator[Any]]:
    """Shuffled batches, each gathered in one operation for each array."""

    def batches() -> Iterator[Any]:
        for rows in torch.randperm(len(arrays[0])).split(BATCH):
            yield [a.index_select(0, rows).to(backend.device, non_blocking=True) for a in arrays]

    return batches


def timed(backend: Any, rivals: dict[str, Epoch], rounds: int) -> dict[str, list[float]]:
    def finished(epoch: Epoch) -> Callable[[], float]:
        return stopwatch(lambda: (epoch(), backend.module.synchronize()))

    return race({name: finished(epoch) for name, epoch in rivals.items()}, rounds)
