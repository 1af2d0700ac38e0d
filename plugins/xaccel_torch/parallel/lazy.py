"""Lazy modules on several ranks, which get their weights in the middle of a forward pass.

No collective can run there, since a rank may have no rows, or take another branch. So the ranks
draw those weights from rank 0's random state, and broadcast them once the pass is over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from xaccel.plugin import Ranks
from xaccel_torch.distributed.groups import Groups
from xaccel_torch.generators import DeviceRandom, HostRandom


class LazyModules:
    def __init__(
        self, groups: Groups, ranks: Ranks, model: nn.Module, device: torch.device
    ) -> None:
        self._groups, self._ranks, self._model = groups, ranks, model
        self._generator = HostRandom() if device.type == "cpu" else DeviceRandom(device)
        self._waiting: list[Any] = [
            t for t in [*model.parameters(), *model.buffers()] if is_lazy(t)
        ]
        self._shared = self._own = b""

    def share_weights(self) -> None:
        """On every rank: give all of them the weights that any has made since the last call."""
        if not self._waiting:
            return
        mine = [None if is_lazy(tensor) else tuple(tensor.shape) for tensor in self._waiting]
        for tensor, shapes in zip(self._waiting, zip(*self._ranks.share(mine))):
            makers = [rank for rank, shape in enumerate(shapes) if shape is not None]
            if makers:
                if is_lazy(tensor):
                    tensor.materialize(shapes[makers[0]])
                dist.broadcast(tensor.detach(), makers[0], self._groups.device)
        self._waiting = [tensor for tensor in self._waiting if is_lazy(tensor)]

    def share_random_state(self) -> None:
        """On every rank, before the passes that may make weights."""
        if self._waiting:
            self._shared = self._ranks.share(self._generator.get_state())[0]

    def drawing_alike(self) -> contextlib.AbstractContextManager[None]:
        """The scope of such passes. It involves no other rank."""
        return self._hooked() if self._waiting else contextlib.nullcontext()

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, LazyModuleMixin):  # Its own hook runs between these two.
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    hooks.enter_context(module.register_forward_pre_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, inputs: object) -> None:
        self._own = self._generator.get_state()
        self._generator.set_state(self._shared)

    def _leave(self, module: nn.Module, inputs: object) -> None:
        # A rank whose state was the shared one goes on from here, as one process would.
        alike, self._shared = self._own == self._shared, self._generator.get_state()
        if not alike:
            self._generator.set_state(self._own)


def materialized(tensors: list[Tensor]) -> list[Tensor]:
    """Those that are not waiting for a shape."""
    return [tensor for tensor in tensors if not is_lazy(tensor)]
