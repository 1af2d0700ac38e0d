"""An epoch under xaccel, under its peers, and by hand."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import accelerate
import ignite.engine
import lightning_fabric
import torch
from timing import Row, race, ratios, stopwatch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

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
    """The bare loop. It keeps no figures at all, which xaccel does."""

    def epoch() -> None:
        for x, y in batches():
            optimizer.zero_grad()
            logits = model(x)
            if logits.ndim > 2:
                logits, y = logits.flatten(0, 1), y.flatten()
            backward(cross_entropy(logits, y))
            optimizer.step()

    return epoch


def peers(backend: Any, make_optimizer: Callable[[Any], Any], data: Any) -> dict[str, Epoch]:
    """Each peer as its own tutorial uses it. `data` is a DataLoader, or a list of batches."""
    loads, kind = isinstance(data, DataLoader), backend.device.type
    accelerator = accelerate.Accelerator(cpu=kind == "cpu")
    model = mlp().to(backend.device)
    prepared = accelerator.prepare(model, make_optimizer(model))
    first = accelerator.prepare(data) if loads else data
    found = {"Accelerate": by_hand(*prepared, lambda: first, accelerator.backward)}

    if kind in ("cpu", "cuda"):  # Fabric knows no NPU.
        fabric, model = (
            lightning_fabric.Fabric(accelerator=kind, devices=1),
            mlp().to(backend.device),
        )
        second = fabric.setup_dataloaders(data) if loads else data
        ready = fabric.setup(model, make_optimizer(model))
        found["Fabric"] = by_hand(*ready, lambda: second, fabric.backward)

    model = mlp().to(backend.device)
    trainer = ignite.engine.create_supervised_trainer(
        model, make_optimizer(model), cross_entropy, backend.device
    )
    found["Ignite"] = lambda: trainer.run(data, max_epochs=1)
    return found


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    def timed(rivals: dict[str, Epoch]) -> dict[str, list[float]]:
        def finished(epoch: Epoch) -> Callable[[], float]:
            return stopwatch(lambda: (epoch(), backend.module.synchronize()))

        return race({name: finished(epoch) for name, epoch in rivals.items()}, 2 * rounds)

    def ours(model: nn.Module, optimizer: Any, batches: Any) -> Epoch:
        runner = backend.runner(model, optimizer, loss="cross_entropy", progress=False)
        return lambda: runner.train_epoch(batches)

    def tuned(model: nn.Module) -> Any:
        kernel = "fused" if "adamw" in backend.fused_optimizers else "foreach"
        return torch.optim.AdamW(model.to(backend.device).parameters(), 1e-3, **{kernel: True})

    x, y = torch.randn(ROWS, 64), torch.randint(10, (ROWS,))

    def gathered() -> Iterator[Any]:
        for chosen in torch.randperm(ROWS).split(BATCH):
            yield [a.index_select(0, chosen).to(backend.device, non_blocking=True) for a in (x, y)]

    model, loader = mlp(), DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
    others = peers(backend, lambda model: torch.optim.AdamW(model.parameters(), 1e-3), loader)
    arrays = backend.loader((x.numpy(), y.numpy()), batch_size=BATCH, shuffle=True)
    xaccel = ours(model, backend.optimizers.create("adamw", model, lr=1e-3), arrays)
    times = timed({"xaccel": xaccel, "hand": by_hand(m := mlp(), tuned(m), gathered), **others})
    best = min(others, key=lambda name: statistics.median(times[name]))
    work = "Small model, from arrays, defaults"
    yield Row(work, f"the fastest peer ({best})", ratios(times[best], times["xaccel"]), 1.8)
    yield Row(work, "a hand-tuned loop", ratios(times["xaccel"], times["hand"]), at_most=1.10)

    ready = list(zip(x.to(backend.device).split(BATCH), y.to(backend.device).split(BATCH)))
    others = peers(backend, tuned, ready)
    rivals = {"xaccel": ours(m := mlp(), tuned(m), ready), **others}
    times = timed({**rivals, "bare": by_hand(m := mlp(), tuned(m), lambda: ready)})
    work = "Small model, ready batches"
    yield Row(work, "a bare loop", ratios(times["xaccel"], times["bare"]), at_most=1.05)
    for name in others:
        yield Row(work, name, ratios(times["xaccel"], times[name]), at_most=1.0)

    text = [tuple(torch.randint(1000, (2, 16, 64)).to(backend.device)) for _ in range(4)]
    xaccel = ours(m := transformer(), tuned(m), text)
    times = timed({"xaccel": xaccel, "bare": by_hand(m := transformer(), tuned(m), lambda: text)})
    work = "Small Transformer, ready batches"
    yield Row(work, "a bare loop", ratios(times["xaccel"], times["bare"]), at_most=1.02)
