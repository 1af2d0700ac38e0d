"""The model that `xaccel demo` trains on torch."""

from __future__ import annotations

from torch import nn


def build_model() -> nn.Module:
    """A small convolutional network, from 64 pixels to 10 logits."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *_block(1, 16),
        *_block(16, 32),
        nn.MaxPool2d(2),
        *_block(32, 64),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
