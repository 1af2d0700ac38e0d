"""The uses of torch beyond its public API.

Where a private name is missing and torch has a public way to the same result, that way is taken.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.data import DataLoader

from xaccel.plugin import Batch

_MEAN = 1  # ATen's code for that reduction.
_NLL_LOSS = getattr(getattr(torch.ops.aten, "nll_loss_forward", None), "default", None)
_RUN_BACKWARD = getattr(torch.autograd.graph, "_engine_run_backward", None)
_SET_GRAD_ENABLED = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """In place. Like the next five, it launches one kernel for many tensors."""
    if tensors and hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def unscale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """`multiply_all` by the loss scaler's kernel, which takes a float32 on the tensors' device."""
    if tensors and hasattr(torch, "_amp_foreach_non_finite_check_and_unscale_"):
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, torch.zeros_like(factor), factor)
    else:
        multiply_all(tensors, factor)


def divide_all(tensors: list[Tensor], divisor: float) -> None:
    if tensors and hasattr(torch, "_foreach_div_"):
        torch._foreach_div_(tensors, divisor)
    else:
        for tensor in tensors:
            tensor.div_(divisor)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets and hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors and hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(tensors, ends, weight)
    else:
        for tensor, end in zip(tensors, ends):
            tensor.lerp_(end, weight)


def norms(tensors: list[Tensor], dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    if tensors and hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(tensors, 2, **({"dtype": dtype} if dtype else {}))
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values. The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def sparse_tensor(indices: Tensor, values: Tensor, shape: Any, *, coalesced: bool) -> Tensor:
    """Without the check of its indices, which would read them back."""
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=coalesced
    )


def local_rows(tensor: Tensor) -> Tensor:
    """What this rank holds of a DTensor, or any other tensor. `to_local` is many times slower."""
    return getattr(tensor, "_local_tensor", tensor)


def mean_nll(logs: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """`nll_loss` and its count. The kernel underneath gives both, which is quicker."""
    if _NLL_LOSS is None:
        count = (targets != ignored).sum()
        return nn.functional.nll_loss(logs, targets, ignore_index=ignored), count
    mean, count = _NLL_LOSS(logs, targets, None, _MEAN, ignored)
    return mean, count


def backward(loss: Tensor, gradient: Tensor) -> None:
    """`loss.backward(gradient)`, without the checks in Python that a small model would notice."""
    if _RUN_BACKWARD is None or torch.overrides.has_torch_function_unary(loss):
        loss.backward(gradient)
    else:
        _RUN_BACKWARD(
            (loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def call_without_grad(function: Callable[..., Any], *arguments: Any) -> Any:
    """Inside `torch.no_grad()`, without the objects that a small model would notice it make."""
    enabled = torch.is_grad_enabled()
    _SET_GRAD_ENABLED(False)
    try:
        return function(*arguments)
    finally:
        _SET_GRAD_ENABLED(enabled)


def expect_backward(ddp: nn.parallel.DistributedDataParallel) -> None:
    """The one part of DDP's forward pass that is needed once its buckets are laid out."""
    if prepare := getattr(getattr(ddp, "reducer", None), "prepare_for_backward", None):
        prepare([])
    else:
        ddp()


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it extends the base class of torch's batch norms, as other libraries' do."""
    return isinstance(module, nn.BatchNorm1d.__mro__[1])


def keras_logits(tensor: object) -> Tensor | None:
    """What went into the sigmoid or the softmax of Keras's that gave `tensor`, if one did."""
    return getattr(tensor, "_keras_logits", None)


def hidden_from_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose operations no `TorchFunctionMode` sees."""

    def hidden(*arguments: Any, **keywords: Any) -> Any:
        with getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)():
            return function(*arguments, **keywords)

    return hidden


def may_be_view(tensor: Tensor) -> bool:
    return getattr(tensor, "_base", tensor) is not None


def viewed_whole(tensor: Tensor) -> Tensor:
    """The tensor that this one only gives another shape, or else this one."""
    base: Tensor | None = getattr(tensor, "_base", None)
    if base is None or base.numel() != tensor.numel() or base.dtype != tensor.dtype:
        return tensor
    return base if base.is_contiguous() and tensor.is_contiguous() else tensor


def version(tensor: Tensor | None) -> int:
    """A number that each change in place raises."""
    return int(getattr(tensor, "_version", 0))


def default_store() -> Any:
    """The store of a process group that the script has made itself, or None."""
    find = getattr(dist.distributed_c10d, "_get_default_store", None)
    return None if find is None else find()


def broadcast(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """From rank 0, in few messages."""
    coalesced = getattr(getattr(torch._C, "_distributed_c10d", None), "_broadcast_coalesced", None)
    if coalesced is not None:
        coalesced(group, tensors, 2**26, 0)
        return
    for tensor in tensors:
        packed = tensor.contiguous()
        dist.broadcast(packed, 0, group)
        tensor.copy_(packed)


def buffer_finder(
    model: nn.Module, without: Sequence[nn.Module] = ()
) -> Callable[[], list[Tensor]]:
    """The function that lists the buffers in the model's state, quickly enough for every update.

    It may leave out those that the modules `without` own.
    """
    if not hasattr(model, "_buffers") or not hasattr(model, "_non_persistent_buffers_set"):
        return functools.partial(saved_buffers, model)
    left_out = set(map(id, without))
    owners = [
        module for module in model.modules() if module._buffers and id(module) not in left_out
    ]
    return lambda: [
        buffer
        for module in owners
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]


def saved_buffers(model: nn.Module) -> list[Tensor]:
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return [buffer for buffer in model.buffers() if id(buffer) in saved]


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, it lists one that is held twice under both names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def hold(owner: nn.Module, name: str, tensor: Tensor) -> None:
    """Make `tensor` a parameter of `owner`. The public route takes only an `nn.Parameter`."""
    if hasattr(owner, "_parameters"):
        owner._parameters[name] = tensor  # type: ignore[assignment]
    else:
        owner.register_parameter(name, tensor)  # type: ignore[arg-type]


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `model`."""
    return dict(model.named_children()).get("_orig_mod", model)


def has_run_compiled_code() -> bool:
    """Whether anything from `torch.compile` may have been called in this process."""
    guards = sys.modules.get("torch._dynamo.mutation_guard")
    tracker = getattr(guards, "GenerationTracker", None)
    return "torch._dynamo" in sys.modules and bool(getattr(tracker, "generation", True))


def is_profiling() -> bool:
    """Whether torch's profiler is known to be running."""
    return bool(getattr(torch._C._autograd, "_profiler_enabled", bool)())


def has_started_workers(loader: DataLoader[Batch]) -> bool:
    """Whether its persistent workers are known to be running."""
    return getattr(loader, "_iterator", None) is not None


def silence_unused_parameters_advice(run_ddp: Callable[[], object]) -> None:
    """Once in a process, DDP advises against find_unused_parameters, which no user of ours set.

    Provoke that here, under `apply_`, where torch turns a C++ warning into one that can be ignored.
    """
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        torch.zeros((), device="cpu").apply_(lambda _: run_ddp() is None)


def group_timeouts(group: dist.ProcessGroup | None) -> list[datetime.timedelta]:
    """The time-out of each of a group's backends that shows it."""
    found = []
    for device in getattr(group, "_device_types", ()):
        with contextlib.suppress(AttributeError, RuntimeError):
            found.append(group._get_backend(device).options._timeout)  # type: ignore[union-attr]
    return found


def held(owner: nn.Module, name: str) -> Any:
    """The parameter of that name, though an attribute may hide it."""
    return owner._parameters.get(name)


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns forward mode off."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not getattr(torch._C, "_is_fwd_grad_enabled", lambda: True)()


def in_function_transform() -> bool:
    """Whether `torch.func`'s `vmap` or `grad` is running, whose tensors have no values to read."""
    return torch._C._are_functorch_transforms_active()


def saved_by(node: Any, name: str) -> Any:
    """What a node of an autograd graph has kept of its operation's argument, or None."""
    return getattr(node, f"_saved_{name}", None)


def node_number(node: Any) -> int:
    """It rises with each node that a forward pass adds to the autograd graph."""
    return int(node._sequence_nr())


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def backward_pass_number() -> int:
    """That of the pass under way, or -1."""
    return torch._C._current_graph_task_id()


def in_backward_pass() -> bool:
    return backward_pass_number() != -1


def as_backward_pass_ends(action: Callable[[], None]) -> None:
    """Run `action` at the end of the pass under way, before whatever is queued there later."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def after_backward_pass(action: Callable[[], None], *, last: bool = False) -> None:
    """Run `action` at the end of the pass under way, after whatever torch is to run there.

    One that is `last` also follows the actions that are not.
    """
    queue = as_backward_pass_ends
    queue(lambda: after_backward_pass(action) if last else queue(action))


def convert_some(
    outputs: Any, chosen: Callable[[Tensor], bool], convert: Callable[[Tensor], Tensor]
) -> Any:
    """`outputs`, with each chosen tensor in it converted."""

    def is_chosen(leaf: object) -> bool:
        return isinstance(leaf, Tensor) and chosen(leaf)

    if not any(map(is_chosen, _pytree.tree_leaves(outputs))):
        return outputs
    return _pytree.tree_map(lambda leaf: convert(leaf) if is_chosen(leaf) else leaf, outputs)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], nested: Any) -> Any:
    return _pytree.tree_map(function, nested)


def copy_some(outputs: Any, chosen: Callable[[Tensor], bool]) -> Any:
    """`outputs`, with a copy of each chosen tensor in it."""
    return convert_some(outputs, chosen, Tensor.clone)


def keep_from_ddp(model: nn.Module, parameters: Collection[int]) -> None:
    """The parameters with these ids, and the buffers that are not saved.

    DDP would give every rank rank 0's, though they hold each rank's own state, as an RNN's.
    """
    saved = set(map(id, saved_buffers(model)))
    names = [name for name, buffer in model.named_buffers() if id(buffer) not in saved]
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in parameters:  # DDP also spells the model's own with a dot in front.
            names += [name, f".{name}"]
    if names:
        ignored = "_ddp_params_and_buffers_to_ignore"
        vars(model)[ignored] = list({*vars(model).get(ignored, ()), *names})


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(
        getattr(parameter, "_backward_hooks", None)
        or getattr(parameter, "_post_accumulate_grad_hooks", None)
    )


@contextlib.contextmanager
def functions_replaced(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Stand in for ATen's operators of these names, where `torch.nn` calls them.

    It looks them up at each call, however its own functions were imported. TorchScript is told to
    take each for the operator itself.
    """
    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            home = nn.functional if name == "scaled_dot_product_attention" else torch._VF
            torch.jit._builtins._register_builtin(function, f"aten::{name}")
            stack.enter_context(mock.patch.object(home, name, function))
        yield


def running_scale(scaler: torch.amp.GradScaler) -> float:
    """Its scale, or 1 if it has not scaled any loss."""
    return 1.0 if getattr(scaler, "_scale", None) is None else float(scaler.get_scale())


def written_arguments(operator: Any) -> dict[int, str]:
    """The names of the arguments that an operator's overload changes, by their places."""
    arguments = enumerate(operator._schema.arguments)
    return {n: each.name for n, each in arguments if each.alias_info and each.alias_info.is_write}


def uncompiled_code() -> contextlib.AbstractContextManager[object]:
    """A scope in which compiled functions run as they were written."""
    compiled = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()


def compiled_code_draws_as_eager() -> contextlib.AbstractContextManager[object]:
    """A scope in which Inductor calls ATen's random operators, and generates none of its own."""
    from torch._inductor import config

    scope: contextlib.AbstractContextManager[object] = config.patch(fallback_random=True)
    return scope


def collectives_counter(group: Any) -> Callable[[], int] | None:
    """A function that counts the collectives on a group so far, if its library keeps count."""
    with contextlib.suppress(AttributeError, RuntimeError):
        count: Callable[[], int] = group._get_sequence_number_for_group
        count()
        return count
    return None
