"""Averages gradients over the ranks with DistributedDataParallel, without wrapping the model.

DDP is given a module that holds only the parameters, and whose forward pass is the user's whole
step. So the step gets the user's own model, and may call any part of it, or leave parts unused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from xaccel.plugin import Recipe
from xaccel_torch.update import parameters_of

if TYPE_CHECKING:
    from xaccel_torch.backend import TorchBackend


class _Step(nn.Module):
    def __init__(self, parameters: list[Tensor], device: torch.device) -> None:
        super().__init__()
        for place, parameter in enumerate(parameters):
            self._parameters[str(place)] = parameter  # type: ignore[assignment]
        # DDP reduces only when some gradient arrives. This one always does, batch or no batch.
        self.anchor = nn.Parameter(torch.zeros((), device=device, dtype=torch.float32))

    def forward(self, compute: Callable[[], Tensor | None]) -> tuple[Tensor | None, Tensor]:
        return compute(), self.anchor * 0


class Reducer:
    """Reduces once for each window, overlapped with the last backward pass."""

    def __init__(self, backend: TorchBackend, recipe: Recipe) -> None:
        self._backend = backend
        self._recipe = recipe
        self._trained: list[int] = []
        self._ddp: Any = None

    @contextlib.contextmanager
    def batch(self, last: bool) -> Iterator[Callable[..., tuple[Tensor | None, Tensor]]]:
        """The scope of one forward and backward pass. It gives the function that runs the first."""
        parameters = [p for p in parameters_of(self._recipe.optimizers) if p.requires_grad]
        if self._ddp is None or [id(p) for p in parameters] != self._trained:
            self._build(parameters)
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            sparse = self._sparse_weights() if last else []
            # DDP's buckets are dense, and neither nccl nor hccl reduces a sparse tensor.
            hooks = [weight.register_post_accumulate_grad_hook(_densify) for weight in sparse]
            try:
                for weight in sparse:
                    _densify(weight)
                yield self._ddp
            finally:
                for hook in hooks:
                    hook.remove()
        if last:
            self._ddp.module.anchor.grad = None
            self._sparsify()

    def forget(self) -> None:
        """Drop DDP, which does not recover from a pass that an error cut short."""
        self._ddp = None

    def _build(self, parameters: list[Tensor]) -> None:
        self._ddp = None  # First, so that its hooks leave the parameters.
        self._ddp = nn.parallel.DistributedDataParallel(
            _Step(parameters, self._backend.device),
            process_group=self._backend.groups.device,
            find_unused_parameters=True,
        )
        self._trained = [id(parameter) for parameter in parameters]
        lookups = (nn.Embedding, nn.EmbeddingBag)
        self._lookups = [m for m in self._recipe.model.modules() if isinstance(m, lookups)]

    def _sparse_weights(self) -> list[Tensor]:
        return [m.weight for m in self._lookups if m.sparse and m.weight.requires_grad]

    def _sparsify(self) -> None:
        picky = [o for o in self._recipe.optimizers if isinstance(o, torch.optim.SparseAdam)]
        for parameter in parameters_of(picky):
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)


def _densify(parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
