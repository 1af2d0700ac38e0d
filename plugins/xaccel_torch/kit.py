"""The conformance suite's models on torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from xaccel.testing import Kit
from xaccel_torch.backend import TorchBackend


class _Linear(nn.Module):
    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs @ self.weight


class TorchKit(Kit):
    backend: TorchBackend

    def linear(self, weight: Any) -> Any:
        return _Linear(weight)

    def embedding(self, table: Any) -> Any:
        weight = torch.tensor(table, dtype=torch.float32)
        return nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)

    def dropout(self, rate: float) -> Any:
        return nn.Dropout(rate)

    def batch_norm(self, features: int) -> Any:
        return nn.BatchNorm1d(features)

    def chain(self, first: Any, *layers: Any) -> Any:
        return nn.Sequential(first, *layers)

    def parts(self, chain: Any) -> list[Any]:
        return list(chain)

    def call(self, model: Any, inputs: Any, training: bool) -> Any:
        return model(inputs)

    def sum(self, tensor: Any, axis: int | None = None) -> Any:
        return tensor.sum(axis, dtype=torch.float32 if tensor.is_floating_point() else torch.int64)

    def rows(self, tensor: Any) -> int:
        return len(tensor)

    def values(self, model: Any) -> list[Any]:
        return [self.backend.to_numpy(parameter) for parameter in model.parameters()]

    def prepare(self, model: Any) -> Any:
        return self.backend.prepare(model)

    def own_step(
        self, scaler: Any, optimizers: Any, loss: Callable[[], Any], clip_norm: float | None = None
    ) -> bool:
        with self.backend.autocast():
            value = loss()
        scaler.scale(value).backward()
        return bool(scaler.step(optimizers, clip_norm=clip_norm))

    def own_sgd(self, model: Any, lr: float) -> Any:
        return torch.optim.SGD(model.parameters(), lr=lr)

    def own_loader(self, arrays: tuple[Any, ...], batch_size: int) -> Iterable[Any]:
        dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays))
        return torch.utils.data.DataLoader(dataset, batch_size=batch_size)

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device == self.backend.device
