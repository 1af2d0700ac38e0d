"""Replays a compiled update as a CUDA graph, which launches all of its kernels at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xaccel_torch import internals
from xaccel_torch.training.whole_update.state import cannot_capture

# Real updates, in which kernels load and tune themselves, as they cannot in a capture.
_WARM_UPS = 2


class Replayed:
    """A graph reads fixed addresses. Weights and state stay where they are, and are used in place.
    Every other input, such as the batch, is copied in.
    """

    def __init__(
        self, compiled: Callable[..., Sequence[Any]], lasting: Callable[[], list[Tensor]]
    ) -> None:
        self._compiled, self._lasting = compiled, lasting
        self._calls = 0
        self._graph: Any = None
        self._written: set[int] = set()

    def __call__(self, *inputs: Tensor) -> Sequence[Any]:
        if self._calls < _WARM_UPS:
            return self._warm_up(inputs)
        if self._graph is None or [inputs[n].data_ptr() for n in self._fixed] != self._addresses:
            self._capture(inputs)
        for place, copy in self._copies.items():
            copy.copy_(inputs[place])
        self._graph.replay()
        for place in self._written & self._copies.keys():
            inputs[place].copy_(self._copies[place])
        return [each.clone() if isinstance(each, Tensor) else each for each in self._outputs]

    def _warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Any]:
        if not all(getattr(each, "is_cuda", False) for each in inputs):
            raise cannot_capture("with cuda_graphs, every tensor of the step must be on the GPU")
        versions = list(map(internals.version, inputs))
        outputs = self._compiled(*inputs)
        self._written |= {n for n, x in enumerate(inputs) if internals.version(x) != versions[n]}
        self._calls += 1
        return outputs

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        lasting = set(map(id, self._lasting()))
        self._fixed = [place for place, each in enumerate(inputs) if id(each) in lasting]
        self._addresses = [inputs[place].data_ptr() for place in self._fixed]
        self._copies = {n: x.detach().clone() for n, x in enumerate(inputs) if id(x) not in lasting}
        self._graph, graph = None, torch.cuda.CUDAGraph()
        # A save in the background may use the device from its own thread meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._outputs = self._compiled(*(self._copies.get(n, x) for n, x in enumerate(inputs)))
        self._graph = graph
