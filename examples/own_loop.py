"""Keep your own training loop, and take only the parts: device, precision, loader, checkpoints.

Stop it anywhere and run it again, on any process count: it goes on from its last save, mid-epoch.

python examples/own_loop.py --pause-at 30
xaccel run -n 2 examples/own_loop.py
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional

import xaccel


@dataclasses.dataclass
class Progress:
    """The loop's own counters, the same on every rank. Anything with these methods can be saved."""

    updates: int = 0
    epoch_loss: float = 0.0
    epoch_samples: int = 0

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify handwritten digits in a plain loop.")
    parser.add_argument("--checkpoint", type=Path, default="runs/own_loop", help="a folder")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64, help="over all processes")
    parser.add_argument("--pause-at", type=int, metavar="UPDATE", help="save there, and exit")
    args = parser.parse_args()

    backend = xaccel.get_backend(framework="torch", precision=args.precision)
    backend.seed(0)

    pixels, digits = load_digits(return_X_y=True)
    x, x_valid, y, y_valid = train_test_split(
        pixels / 16, digits, test_size=0.2, stratify=digits, random_state=0
    )
    train = backend.loader((x, y), global_batch_size=args.batch_size, shuffle=True)
    valid = backend.loader((x_valid, y_valid), batch_size=256)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    prepared = backend.prepare(model)
    schedule = xaccel.schedules.cosine(args.epochs, per="epoch")
    optimizer = backend.optimizers.create("sgd", model, lr=0.2, momentum=0.9, schedule=schedule)
    scaler, progress = backend.loss_scaler(), Progress()

    state = {
        "model": model,
        "optimizer": optimizer,
        "scaler": scaler,
        "loader": train,
        "progress": progress,
    }
    if backend.load(args.checkpoint, state, missing_ok=True):
        backend.print(f"resumed at update {progress.updates}")

    for epoch in range(train.epoch, args.epochs):
        backend.optimizers.set_epoch(optimizer, epoch)
        for images, labels in train:
            with backend.autocast():
                total = functional.cross_entropy(prepared(images), labels, reduction="sum")
            # The ranks' gradients are averaged, but their shares of a batch may be unequal, or
            # empty. Dividing a sum by the average share makes every sample weigh the same.
            samples = backend.all_reduce(len(labels))
            scaler.scale(total * backend.world_size / samples).backward()
            if not scaler.step(optimizer, clip_norm=1.0):
                continue  # It overflowed, and every rank skipped the update.

            progress.updates += 1
            progress.epoch_loss += backend.all_reduce(total.item())
            progress.epoch_samples += samples
            if progress.updates % 100 == 0 or progress.updates == args.pause_at:
                backend.save(args.checkpoint, state)
            if progress.updates == args.pause_at:
                backend.print(f"paused at update {progress.updates}")
                return

        loss = progress.epoch_loss / max(progress.epoch_samples, 1)
        backend.print(f"epoch {epoch}: train loss {loss:.4f}")
        progress.epoch_loss, progress.epoch_samples = 0.0, 0
    backend.save(args.checkpoint, state)

    model.eval()
    with torch.no_grad(), backend.autocast():
        right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in valid)
    backend.print(f"accuracy {backend.all_reduce(right) / len(y_valid):.4f}")


if __name__ == "__main__":
    main()
