"""Finds out which of a model's outputs are probabilities.

An evaluation has no autograd graph to look at, so this watches the operations as they run.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xaccel.plugin import Batch, Model, Probabilities, bounds, keras, tree
from xaccel_torch import compiler_internals, internals
from xaccel_torch.training.notes import Notes

Bounds = bounds.Bounds
_OPERATIONS = {
    "reshape": "reshape view view_as reshape_as flatten unflatten squeeze unsqueeze contiguous "
    "clone to type type_as float double half bfloat16 as_tensor tensor scalar_tensor cpu full",
    "move": "getitem select narrow index_select gather take_along_dim split chunk unbind permute "
    "transpose t swapaxes movedim moveaxis flip expand expand_as broadcast_to tile repeat detach "
    "mean amax amin roll pad interpolate repeat_interleave dropout max_pool1d max_pool2d "
    "max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    "select": "cat concat concatenate stack hstack vstack where masked_fill",
    "add": "add radd iadd",
    "subtract": "sub isub subtract",
    "subtract from": "rsub",
    "negate": "neg negative",
    "multiply": "mul rmul imul multiply",
    "divide": "div truediv itruediv divide true_divide",
    "divide into": "rtruediv",
    "reciprocal": "reciprocal",
    "sum": "sum",
    "product": "prod cumprod",
    "dot": "matmul mm bmm einsum",
    "absolute": "abs absolute",
    "square": "square",
    "power": "pow",
    "maximum": "maximum max clamp_min",
    "minimum": "minimum min clamp_max",
    "clip": "clamp clip hardtanh",
    "sigmoid": "sigmoid expit hardsigmoid ndtr",
    "softmax": "softmax softmin gumbel_softmax",
    "within one": "erf sin cos softsign cosine_similarity",
    "positive": "softplus norm vector_norm pairwise_distance cdist",
    "negative": "log_softmax logsigmoid",
    **{name: name for name in ("relu", "relu6", "tanh", "exp", "sqrt")},
}
_EFFECTS = {name: effect for effect, names in _OPERATIONS.items() for name in names.split()}
# By the function itself, whose name a compiler cannot always read.
_NAMES = {
    getattr(owner, spelling): name
    for name in (*_EFFECTS, "setitem")
    for owner in (torch, Tensor, nn.functional, torch.special, torch.linalg)
    for spelling in (name, f"{name}_", f"__{name}__")
    if inspect.isroutine(inspect.getattr_static(owner, spelling, None))
}
_WITH_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_Result = tuple[Batch, list[Any]]


@compiler_internals.constant  # Or every call of a compiled step would check each of its keys.
def _name_of(function: Any) -> str:
    return _NAMES.get(function, "")


class LastActivations:
    """Watching is slow, so it ends after one call, unless a loss needs the logits that it finds."""

    def __init__(self, model: Model, needs_logits: bool) -> None:
        self._needs_logits = needs_logits
        self._model, self._keras = model, keras.is_keras(model)
        self._known: dict[bool, list[tuple[Probabilities | None, bool]]] = {}

    def run(self, forward: Callable[[], Batch], training: bool) -> _Result:
        """The outputs, and what each of their leaves is. The list is empty if all are logits."""
        if not self._keras and torch.compiler.is_compiling():  # It leaves nothing in the graph.
            return _watched(forward)
        if training not in self._known:
            watch = torch.compiler.disable(self._learn) if self._keras else self._learn
            watched: _Result = watch(forward, training)
            return watched
        outputs, known = forward(), self._known[training]
        if not known:
            return outputs, []
        return outputs, [
            found._replace(logits=internals.keras_logits(leaf)) if found and direct else found
            for leaf, (found, direct) in zip(tree.leaves(outputs), known)
        ]

    def _learn(self, forward: Callable[[], Batch], training: bool) -> _Result:
        with contextlib.nullcontext() if training else _keeping_fast_paths(self._model):
            outputs, found = _watched(forward)
        if not self._needs_logits:
            found = [each and each._replace(logits=None) for each in found]
        direct = [each is not None and each.logits is not None for each in found]
        kept = [internals.keras_logits(leaf) is not None for leaf in tree.leaves(outputs)]
        if all(has for has, needed in zip(kept, direct) if needed):
            kinds = [each and each._replace(logits=None) for each in found]
            self._known[training] = list(zip(kinds, direct)) if any(found) else []
        return outputs, found


def _watched(forward: Callable[[], Batch]) -> _Result:
    notes = Notes("_xaccel_bounds")
    with _Watcher(notes):
        outputs = forward()
    leaves = tree.leaves(outputs)
    return outputs, [
        _bounds(notes, x).probabilities() if isinstance(x, Tensor) else None for x in leaves
    ]


@contextlib.contextmanager
def _keeping_fast_paths(model: Model) -> Iterator[None]:
    """Watched, torch's transformers would leave their fast path, which gives other numbers."""
    found = [x for x in model.modules() if isinstance(x, _WITH_FAST_PATHS)]
    modules = [each for each in found if "forward" not in vars(each)]
    for module in modules:
        vars(module)["forward"] = internals.hidden_from_modes(module.forward)
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


class _Watcher(TorchFunctionMode):
    """Notes its `Bounds` on each tensor that has any."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        name = _name_of(func)
        if name in _EFFECTS and (args or "input" in (kwargs or {})):
            found = _after(self._notes, name, args or (kwargs["input"],), kwargs or {}, result)
            parts = result if isinstance(result, (tuple, list)) else [result]
            for each in [parts[0]] if name in ("max", "min") else parts:  # Not their indices.
                _note(self._notes, each, found)
        elif args and (result is args[0] or name == "setitem"):  # It may have changed in place.
            _note(self._notes, args[0], Bounds())
        return result


def _note(notes: Notes, tensor: Any, found: Bounds) -> None:
    if isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter):
        is_bounded = found.low > -math.inf or found.high < math.inf
        if is_bounded or notes.get(tensor) is not None:
            notes.set(tensor, found if is_bounded else None)


def _after(
    notes: Notes, name: str, args: tuple[Any, ...], options: dict[str, Any], result: Any
) -> Bounds:
    effect, first = _EFFECTS[name], args[0]
    if name in ("sigmoid", "expit", "softmax"):
        axis = args[1] if len(args) > 1 else options.get("dim", options.get("axis"))
        usable = result is not first and (name != "softmax" or axis in (-1, first.ndim - 1))
        return Bounds(0.0, 1.0, effect, first if usable else None)
    stays_unbounded = effect in ("reshape", "move", "add")
    if options.get("alpha", 1) != 1 or (stays_unbounded and _is_unbounded(notes, first)):
        return Bounds()
    if effect == "clip":
        low = args[1] if len(args) > 1 else options.get("min", options.get("min_val"))
        high = args[2] if len(args) > 2 else options.get("max", options.get("max_val"))
        args = (first, -math.inf if low is None else low, math.inf if high is None else high)
    elif name in ("max", "min") and not (len(args) > 1 and isinstance(args[1], Tensor)):
        effect = "move"
    elif name == "dropout" and result is first:
        effect = "reshape"
    elif name in ("einsum", "full"):
        args = args[1:]
    elif effect == "select" and isinstance(first, (tuple, list)):
        args = tuple(first)
    elif effect == "select":
        args = tuple(x for x in args if getattr(x, "dtype", None) is not torch.bool)
    return bounds.after(effect, [_bounds(notes, each) for each in args])


def _is_unbounded(notes: Notes, value: Any) -> bool:
    return isinstance(value, Tensor) and notes.get(value) is None


def _bounds(notes: Notes, value: Any) -> Bounds:
    if isinstance(value, Tensor):
        noted: Bounds | None = notes.get(value)
        if noted is not None:
            return noted
        # A batch of one row is no single number, or the answer would depend on its size.
        is_parameter = isinstance(value, nn.Parameter)
        return Bounds(is_single=not value.ndim or (is_parameter and value.numel() == 1))
    if isinstance(value, (int, float, np.floating)):
        # To compute with a length that a compiler has left open would make it compile for each.
        if torch.compiler.is_compiling() and not _is_static(value):
            return Bounds(is_single=True)
        return Bounds(float(value), float(value))
    return Bounds()


def _is_static(number: Any) -> bool:
    from torch.fx.experimental import symbolic_shapes  # Slow to import.

    # torch 2.6 cannot say, so there a length is compiled for.
    return not hasattr(symbolic_shapes, "has_static_value") or symbolic_shapes.has_static_value(
        number
    )
