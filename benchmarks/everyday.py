"""The small model beyond plain training from arrays, against the same by hand."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from timing import Row, ratios
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset
from workloads import BATCH, ROWS, Epoch, by_hand, by_runner, mlp, timed, tuned

import xaccel


class Samples(Dataset):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Any:
        return self.x[index], self.y[index]


def token_loss(model: Any, batch: Any) -> xaccel.Mean:
    x, y = batch
    return xaccel.Mean(cross_entropy(model(x), y, reduction="sum"), (y != -100).sum())


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    def row(work: str, against: str, ours: Epoch, theirs: Epoch, target: float | None) -> Row:
        times = timed(backend, {"xaccel": ours, "hand": theirs}, 2 * rounds)
        return Row(work, against, ratios(times["xaccel"], times["hand"]), at_most=target)

    def from_samples(workers: int) -> Row:
        loader = backend.loader(Samples(x, y), batch_size=BATCH, shuffle=True, workers=workers)
        theirs = DataLoader(Samples(x, y), BATCH, shuffle=True, num_workers=workers)

        def batches() -> Iterator[Any]:
            return ([part.to(device, non_blocking=True) for part in batch] for batch in theirs)

        hand = by_hand(m := mlp(), tuned(backend, m), batches)
        work = f"Small model, from a map-style dataset, {workers} workers"
        return row(work, "a loop over a `DataLoader`", by_runner(backend, mlp(), loader), hand, 1.1)

    x, y, device = torch.randn(ROWS, 64), torch.randint(10, (ROWS,)), backend.device
    yield from map(from_samples, (0, 2))

    model, inputs = mlp().eval(), x.to(device).split(BATCH)
    ready, unlabelled = list(zip(inputs, y.to(device).split(BATCH))), list(zip(inputs))
    runner = backend.runner(model, loss="cross_entropy", metrics=["accuracy"])

    @torch.no_grad()
    def evaluate() -> object:
        total = right = 0
        for batch, labels in ready:
            logits = model(batch)
            total += cross_entropy(logits, labels, reduction="sum")
            right += (logits.argmax(-1) == labels).sum()
        return float(total) / ROWS, int(right) / ROWS

    @torch.no_grad()
    def predict() -> object:
        return torch.cat([model(batch) for batch in inputs]).cpu().numpy()

    @torch.no_grad()
    def predict_with_copies() -> object:
        outputs = (model(batch.to(device)) for batch in inputs)
        return np.concatenate([each.cpu().numpy().copy() for each in outputs])

    yield row("`evaluate`", "a hand loop", lambda: runner.evaluate(ready), evaluate, 1.05)
    yield row("`predict`", "a hand loop", lambda: runner.predict(unlabelled), predict, 1.05)
    against = "a hand loop that places each batch and copies each output"
    yield row("`predict`", against, lambda: runner.predict(unlabelled), predict_with_copies, None)

    masked = [
        (batch, labels.where(torch.rand(BATCH).to(device) < 0.8, -100)) for batch, labels in ready
    ]
    optimizer = tuned(backend, theirs := mlp())

    def accumulate() -> None:
        for start in range(0, len(masked), 4):
            update = masked[start : start + 4]
            count = sum((labels != -100).sum() for _, labels in update)
            optimizer.zero_grad()
            for batch, labels in update:
                (cross_entropy(theirs(batch), labels, reduction="sum") / count).backward()
            optimizer.step()

    ours = by_runner(backend, mlp(), masked, step=token_loss, accumulate=4)
    yield row("`accumulate=4` with a token count", "a hand loop", ours, accumulate, 1.05)
