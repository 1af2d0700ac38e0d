"""Tells whether a region's code gives the right result on one rank's part of the features.

It does not if, say, it cuts one layer's output into query, key and value, has a fixed number of
heads, normalises over all the features, or draws dropout for them. So its first call, in training
and in evaluation, is preceded by two trials, in which random numbers stand in for the split layers'
outputs: with all the features, and with this rank's.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from xaccel_torch import internals
from xaccel_torch.generators import DeviceRandom, HostRandom
from xaccel_torch.sharding.plan import COLWISE, Layer, Region, weight_axis
from xaccel_torch.training.scaled_passes import leaves_of
from xaccel_torch.watching import floats

# With random outputs, a wrong result is wrong by about its own size.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2


class _Trial:
    """One run of a region, on part `number` of the features, or on all of them.

    Attributes:
        parts: what the colwise layers gave.
        split: what the rowwise layers were given.
        whole: what the colwise layers were given, and what the region returned.
        drew: whether torch drew between a colwise layer and a rowwise one. A low rate of dropout
            need not show in the values.
    """

    def __init__(self, count: int, number: int | None) -> None:
        self._count, self._number = count, number
        self._random = torch.Generator().manual_seed(0)
        self.parts: list[Tensor] = []
        self.split: list[Tensor] = []
        self.whole: list[Tensor] = []
        self.drew = False
        self._state: bytes | None = None  # The generator's, since the features were split.

    def run(self, region: Region, forward: Any, arguments: Any, keywords: Any) -> _Trial:
        given = internals.map_leaves(_own_copy, (arguments, keywords))
        with contextlib.ExitStack() as stack:
            for layer in region.layers:
                stand_in = functools.partial(self._stand_in, layer)
                stack.enter_context(_with_forward(layer.module, stand_in))
            outputs = forward(*given[0], **given[1])
        self.whole += floats(outputs)
        return self

    def _stand_in(self, layer: Layer, inputs: Tensor) -> Tensor:
        base, is_colwise = layer.pieces[0], layer.style == COLWISE
        (self.whole if is_colwise else self.split).append(inputs.clone())
        state = (HostRandom() if inputs.is_cpu else DeviceRandom(inputs.device)).get_state()
        self.drew = self.drew or self._state not in (None, state)
        self._state = state if is_colwise else None
        width = base.weight.shape[weight_axis(base, COLWISE)]
        outputs = torch.randn((*inputs.shape[:-1], width), generator=self._random, device="cpu")
        if is_colwise and self._number is not None:
            outputs = outputs.chunk(self._count, -1)[self._number].contiguous()
        leaf = outputs.to(inputs).requires_grad_()
        self.parts += [leaf] if is_colwise else []
        return leaf.clone()

    def keeps_gradients_apart(self) -> bool:
        """Anything else that met a part of the features would get only a part of its gradient."""
        parts = set(map(id, self.parts))
        return all(_sources(each) <= parts for each in self.split) and all(
            _sources(each).isdisjoint(parts) for each in self.whole
        )


def works_on_parts(
    region: Region, forward: Any, arguments: Any, keywords: Any, group: Any
) -> bool | None:
    """On every rank of the tensor axis. None if this call has no rows, which show nothing."""
    inputs = [each for each in [*arguments, *keywords.values()] if isinstance(each, Tensor)]
    if inputs and not inputs[0].numel():
        return None
    count, number = group.size(), group.rank()
    try:
        with _on_trial(region.module):
            whole = _Trial(count, None).run(region, forward, arguments, keywords)
        with _on_trial(region.module):
            part = _Trial(count, number).run(region, forward, arguments, keywords)
        wanted = [*(each.chunk(count, -1)[number] for each in whole.split), *whole.whole]
        found = [*part.split, *part.whole]
        same = len(found) == len(wanted) and all(map(_is_close, found, wanted))
        works = bool(part.split) and same and not part.drew and part.keeps_gradients_apart()
    except (RuntimeError, AssertionError, ValueError, TypeError, IndexError):
        works = False  # A shape that does not fit. Any other cause shows again in the real call.
    failures = torch.tensor(float(not works), device=region.layers[0].pieces[0].weight.device)
    dist.all_reduce(failures, group=group)
    return not failures.item()


def has_dropout(region: Region) -> bool:
    """For Hugging Face's regions, which keep a rate in a module or under that name."""
    in_layers = {id(each) for layer in region.layers for each in layer.module.modules()}
    modules = [each for each in region.module.modules() if id(each) not in in_layers]
    rates = [each.p for each in modules if isinstance(each, nn.Dropout)]
    rates += [rate for each in modules for name, rate in vars(each).items() if "dropout" in name]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


@contextlib.contextmanager
def _on_trial(module: nn.Module) -> Iterator[None]:
    """Inside, it builds a graph to every parameter. Its draws and its counts are undone."""
    inner = list(module.modules())
    buffers = [(m, name, each) for m in inner for name, each in m.named_buffers(recurse=False)]
    weights = [getattr(m, name) for m in inner for name, _ in m.named_parameters(recurse=False)]
    counts = [
        (m, {k: v for k, v in vars(m).items() if type(v) in (bool, int, float)}) for m in inner
    ]
    python, numpy = random.getstate(), np.random.get_state()
    frozen = [each for each in weights if each.is_floating_point() and not each.requires_grad]
    device = weights[0].device
    devices = [] if device.type == "cpu" else [device]
    # With hooks of its own, the trial saves nothing in an activation checkpoint around it.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    try:
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.clone())
        for weight in frozen:
            weight.requires_grad = True
        with torch.random.fork_rng(devices, device_type=device.type), torch.enable_grad(), hooks:
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for owner, values in counts:
            vars(owner).update(values)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        for weight in frozen:
            weight.requires_grad = False


@contextlib.contextmanager
def _with_forward(module: nn.Module, forward: Any) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": before} if before else {})


def _own_copy(leaf: Any) -> Any:
    """A cache among the arguments must not keep what a trial adds to it."""
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad).clone()
    return leaf if isinstance(leaf, nn.Module) else copy.deepcopy(leaf)


def _sources(tensor: Tensor) -> set[int]:
    return set(map(id, leaves_of(tensor)[0]))


@torch.no_grad()
def _is_close(found: Tensor, wanted: Tensor) -> bool:
    is_half = found.element_size() < 4 or torch.is_autocast_enabled(found.device.type)
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    if found.shape != wanted.shape:
        return False
    return bool((found - wanted).float().norm() <= tolerance * wanted.float().norm())
