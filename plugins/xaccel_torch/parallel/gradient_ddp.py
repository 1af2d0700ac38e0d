"""DistributedDataParallel around a list of parameters, any of which a pass may leave unused.

DDP's own search for unused parameters has to read from the device. Here those that a pass did not
reach are given zeros afterwards, and the ranks tell each other on the host which were used.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from xaccel_torch import internals
from xaccel_torch.parallel.weighted_mean import MeanOverRanks, Share

_REENTRANT = "CheckpointFunctionBackward"


class _Holder(nn.Module):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        for place, parameter in enumerate(parameters):
            internals.hold(self, str(place), parameter)

    def forward(self) -> None:
        pass


AskUsed = Callable[[Sequence[bool]], Callable[[], Sequence[bool]]]
"""It is told which parameters have a gradient here. Its result gives those of any rank."""


class _Pass:
    """A backward pass as DDP's communication hook sees it. With no `share`, nothing is sent."""

    def __init__(self, group: Any) -> None:
        self._mean = MeanOverRanks(group)
        self.start(None, lambda: tuple)

    def start(
        self, share: Share | None, ask_used: Callable[[], Callable[[], Sequence[bool]]]
    ) -> None:
        self._share, self._ask_used, self.done = share, ask_used, False
        self.used: Sequence[bool] = ()

    def reduce(self, bucket: Any) -> torch.futures.Future[Tensor]:
        """DDP reads no bucket until the backward pass ends, so they are all awaited just before."""
        buffer, self.done = bucket.buffer(), bucket.is_last()
        reduced: torch.futures.Future[Tensor] = torch.futures.Future()

        def finish() -> None:
            self._mean.finish()
            reduced.set_result(buffer)

        if self._share is not None and self.done:
            wait_for_used = self._ask_used()  # It travels beside the last bucket.
            self._mean.send(buffer, self._share, last=True)
            self.used = wait_for_used()
            internals.as_backward_pass_ends(finish)  # The tables' gradients may be yet to come.
            return reduced
        if self._share is not None:
            self._mean.send(buffer, self._share, last=False)
        reduced.set_result(buffer)
        return reduced


class GradientDdp:
    """Averages the parameters' gradients over the ranks, in the backward pass inside `reducing`."""

    def __init__(self, group: Any, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._reached: set[int] = set()
        self._filled: set[int] = set()  # Those that have no gradient but our zeros.
        self._missed: list[int] = []  # By the last pass that had a loss.
        self._pass = _Pass(group)
        with _trainable(parameters):
            self._ddp = nn.parallel.DistributedDataParallel(
                _Holder(parameters), process_group=group
            )
            self._nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self._ddp.register_comm_hook(self._pass, lambda state, bucket: state.reduce(bucket))
        self._hooks = [
            node.register_hook(functools.partial(_note, self._reached, place))
            for place, node in enumerate(self._nodes)
        ]
        self._fix_buckets()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def reducing(self, loss: Tensor | None, share: Share, ask_used: AskUsed) -> Iterator[None]:
        """The scope of a backward pass from `loss`, if there is one."""
        self._reached.clear()
        self._filled.clear()
        self._pass.start(share, lambda: ask_used(self._used_here()))
        internals.expect_backward(self._ddp)
        unused = []
        try:
            if self._missed and loss is not None:
                # Buckets leave in order, so one that waits for an unused parameter delays the rest.
                graph = graph_of(loss)
                if not any(node.name() == _REENTRANT for node in graph):  # It hides its graph.
                    unused = [place for place in self._missed if self._nodes[place] not in graph]
                    self._fill(unused)
            yield
            if not self._pass.done:
                late = [place for place in range(len(self._nodes)) if place not in self._reached]
                self._fill(late)
                unused += late
            used = self._pass.used
        finally:
            self._pass.start(None, lambda: tuple)  # DDP holds it, and must not keep us alive.
        if loss is not None:
            self._missed = unused
        for parameter, is_used in zip(self.parameters, used):
            if not is_used:  # An optimizer treats no gradient unlike a zero one.
                parameter.grad = None

    def _used_here(self) -> list[bool]:
        used = [each.grad is not None for each in self.parameters]
        for place in self._filled:
            used[place] = False
        return used

    def _fill(self, places: list[int]) -> None:
        """Each zero is one number, so the gradients themselves are all the memory this takes."""
        self._filled.update(place for place in places if self.parameters[place].grad is None)
        chosen = [self.parameters[place] for place in places]
        with _trainable(chosen):
            torch.autograd.backward(chosen, [each.new_zeros(()).expand_as(each) for each in chosen])

    def _fix_buckets(self) -> None:
        """DDP lays out its buckets by its first pass. A sum's rounding depends on that layout, so
        the first pass is one of our own, and a resumed run gets the same as an unbroken one."""
        gradients = [each.grad for each in self.parameters]
        places = list(reversed(range(len(self.parameters))))
        with torch.enable_grad():
            for passes in ([[place] for place in places], [places]):  # The second lays them out.
                for parameter in self.parameters:
                    parameter.grad = None
                self._ddp()
                for chosen in passes:
                    self._fill(chosen)
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = gradient


def _note(reached: set[int], place: int, *_: object) -> None:
    reached.add(place)


def graph_of(root: Tensor) -> set[Any]:
    """The nodes of its backward pass."""
    found: set[Any] = set()
    waiting: list[Any] = [get_gradient_edge(root).node] if root.requires_grad else []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [child for child, _ in node.next_functions]
    return found


@contextlib.contextmanager
def _trainable(parameters: list[Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
