"""The running statistics of a torch or Keras model's batch norms, as the runner combines them."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from xaccel.plugin import Array, BatchNorms, keras
from xaccel_torch import internals
from xaccel_torch.device import TorchDevice
from xaccel_torch.weights import TorchWeights


class TorchBatchNorms(BatchNorms):
    """torch's norms count their own calls."""

    def __init__(self, device: TorchDevice, weights: TorchWeights) -> None:
        self._device, self._weights = device, weights
        self._norms: list[Any] = []
        self._has_lazy = False

    def counting_calls(self) -> contextlib.AbstractContextManager[object]:
        self._find_norms()
        return contextlib.nullcontext()

    def _find_norms(self) -> None:
        self._norms = list[Any](self._weights.combined_norms())
        self._sizes = [2 * norm.running_mean.numel() for norm in self._norms]
        self._has_lazy = any(map(is_lazy, self._weights.running_statistics()))

    def layout(self) -> list[tuple[int, float | None]]:
        if self._has_lazy:  # Every rank has its statistics once the update that made them is over.
            self._find_norms()
        return [
            (size, None if n.momentum is None else 1 - n.momentum)
            for n, size in zip(self._norms, self._sizes)
        ]

    @torch.no_grad()
    def read(self) -> tuple[Tensor, Tensor]:
        values = torch.cat(self._statistics())
        return values if values.element_size() >= 4 else values.float(), self._read_calls()

    @torch.no_grad()
    def write(self, values: Tensor, calls: Tensor) -> None:
        statistics = self._statistics()
        internals.copy_all(statistics, list(values.split([len(each) for each in statistics])))
        self._write_calls(calls)

    def gather(self, pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        groups, width = self._device.groups, len(pairs[0][0])
        mine = torch.cat([part for pair in pairs for part in pair])
        if mine.is_cpu:
            found = self._device.mesh.data.swap([mine.numpy()] * groups.data_size)
            table = torch.from_numpy(np.stack(found))
        else:
            table = mine.new_empty((groups.data_size, len(mine)))
            dist.all_gather(list(table), mine, group=groups.data)
        table = table.view(groups.data_size, len(pairs), -1).transpose(0, 1).flatten(0, 1)
        return table[:, :width], table[:, width:].long()

    def constant(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device.device)

    def _statistics(self) -> list[Tensor]:
        return [each for norm in self._norms for each in (norm.running_mean, norm.running_var)]

    def _read_calls(self) -> Tensor:
        return torch.stack([norm.num_batches_tracked for norm in self._norms])

    def _write_calls(self, calls: Tensor) -> None:
        internals.copy_all([norm.num_batches_tracked for norm in self._norms], list(calls))


class KerasBatchNorms(TorchBatchNorms):
    def counting_calls(self) -> contextlib.AbstractContextManager[object]:
        self._norms = self._weights.combined_norms()
        if not hasattr(self, "_calls"):  # Compiled code holds on to it.
            self._calls = torch.zeros(
                len(self._norms), dtype=torch.int64, device=self._device.device
            )
        return keras.counting_calls(self._norms, self._count)

    def layout(self) -> list[tuple[int, float | None]]:
        return [(2 * norm.moving_mean.shape[0], norm.momentum) for norm in self._norms]

    def _count(self, place: int) -> None:
        self._calls[place].add_(1)

    def _statistics(self) -> list[Tensor]:
        return [v.value for norm in self._norms for v in (norm.moving_mean, norm.moving_variance)]

    def _read_calls(self) -> Tensor:
        return self._calls.clone()

    def _write_calls(self, calls: Tensor) -> None:
        """Only their differences matter."""
