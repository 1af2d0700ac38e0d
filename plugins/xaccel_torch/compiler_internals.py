"""The uses of dynamo and inductor beyond their public API."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_T = TypeVar("_T")

TRACES_MODES = torch.__version__ >= "2.9"
"""Whether dynamo runs a function mode as eager code does, even one that sets attributes."""


def constant(function: Callable[..., _T]) -> Callable[..., _T]:
    """`torch.compiler.assume_constant_result`, which would import dynamo, and that is slow."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def skip_frame(function: Callable[..., Any]) -> None:
    """Have dynamo run `function` as it is, and capture each function that it calls."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def trace(function: Callable[..., Any], examples: list[Any]) -> torch.fx.GraphModule:
    """Its operators, those of any backward pass too, without running them."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def compile_with_inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
    """It has no guards of its own, and it draws the random numbers that eager code would."""
    options: dict[str, Any] = {"fallback_random": True}
    if not any(getattr(each, "is_cuda", False) for each in examples):
        options["cpp_wrapper"] = True  # On a GPU, a CUDA graph is the way to leave Python.
    with torch.no_grad(), _mending_inductor():
        if not hasattr(torch, "_TorchCompileInductorWrapper"):
            return torch.compile(graph, options=options)
        return torch._TorchCompileInductorWrapper(None, options, False)(graph, examples)


@contextlib.contextmanager
def _mending_inductor() -> Iterator[None]:
    """torch 2.6 would draw other dropout masks, and read its cache only under dynamo's metrics."""
    from torch._dynamo import utils
    from torch._inductor import decomposition

    table, dropout = getattr(decomposition, "decompositions", {}), torch.ops.aten.bernoulli.p
    removed = {dropout: table.pop(dropout)} if dropout in table else {}
    try:
        with getattr(utils, "get_metrics_context", contextlib.nullcontext)():
            yield
    finally:
        table.update(removed)


def show_every_call_to_modes() -> None:
    """Dynamo passes function modes by in two cases, which would hide how a loss is made.

    One is an `nn.CrossEntropyLoss` that compiled code builds, as Hugging Face's encoders do. The
    other, in torch 2.14, is `tensor[index] = value`.
    """
    variables = sys.modules.get("torch._dynamo.variables")
    owner = getattr(variables, "UserDefinedClassVariable", None)
    if variables and owner and hasattr(owner, "_call_cross_entropy_loss"):
        inlined = variables.UserFunctionVariable(_cross_entropy_function)
        owner._call_cross_entropy_loss = lambda _, *call: inlined.call_function(*call)
    owner = getattr(variables, "TensorVariable", None)
    if owner and "mp_ass_subscript_impl" in vars(owner):
        owner.mp_ass_subscript_impl = _assign_item


def _assign_item(tensor: Any, tracer: Any, index: Any, value: Any) -> Any:
    if value is None:
        raise TypeError("Tensor does not support deleting items")
    return tensor.call_method(tracer, "__setitem__", [index, value], {})


def _cross_entropy_function(*options: Any, **named: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda input, target: nn.functional.cross_entropy(input, target, *options, **named)


def compiler_errors() -> tuple[type[Exception], ...]:
    """What capturing, tracing and compiling raise for code that they cannot follow."""
    homes = {
        "torch._dynamo.exc": ["TorchDynamoException", "FailOnRecompileLimitHit"],
        "torch._subclasses.fake_tensor": [
            "DataDependentOutputException",
            "DynamicOutputShapeException",
            "UnsupportedOperatorException",
        ],
        "torch.fx.experimental.symbolic_shapes": ["GuardOnDataDependentSymNode"],
    }
    found = (
        getattr(sys.modules.get(home), n, None) for home, names in homes.items() for n in names
    )
    return tuple(filter(None, found))


def explain_compiler_error(error: Exception) -> str:
    """Its first line, and the last line of the user's that it shows."""
    what = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
    frames = getattr(error, "real_stack", None) or ()
    return what + "".join(f", at {each.filename}:{each.lineno}" for each in frames[-1:])
