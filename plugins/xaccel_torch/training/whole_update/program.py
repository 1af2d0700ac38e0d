"""One captured step with one `Finish` behind it, compiled, and the tensors that it runs on."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xaccel_torch import compiler_internals, internals
from xaccel_torch.optimizers.formulas import Slots
from xaccel_torch.training.whole_update.graph import Finish, Loss, Outcome, Tensors
from xaccel_torch.training.whole_update.state import cannot_capture

Compiled = Callable[..., Sequence[Any]]
_REBINDS = re.compile(r"\bset_\b|shallow_copy_data")


def mark_loss(value: Tensor, count: Any, averaged: bool) -> Tensor:
    """In a captured step, this call shows which of its values is the loss."""
    return value.detach().clone()


def expose_loss(step: GraphModule) -> None:
    """Make the graph return the arguments of `mark_loss` after its own outputs."""
    (mark,) = (node for node in step.graph.nodes if node.target is mark_loss)
    output = next(node for node in step.graph.nodes if node.op == "output")
    output.args = ((*output.args[0], *mark.args),)
    step.recompile()


def lift_tensors(step: GraphModule) -> list[Tensor]:
    """Make the tensors that the graph holds itself into its last inputs, and return them.

    Only an input is trained. Dynamo leaves weights in the graph once a step has read an optimizer.
    """
    graph, inputs = step.graph, dict[str, tuple[Node, Tensor]]()
    for node in list(graph.nodes):
        if node.op not in ("get_attr", "call_module"):
            continue
        held = attrgetter(node.target)(step)
        if node.op == "call_module" and any(p.requires_grad for p in held.parameters()):
            raise cannot_capture(f"torch.compile does not look inside its {type(held).__name__}")
        if isinstance(held, Tensor):
            if node.target not in inputs:
                with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                    inputs[node.target] = graph.placeholder(f"lifted_{len(inputs)}"), held
            node.replace_all_uses_with(inputs[node.target][0])
            graph.erase_node(node)
    step.recompile()
    return [tensor for _, tensor in inputs.values()]


class Sums:
    """The totals of an update's gradients and counts so far. Between updates they are zero."""

    def __init__(self, device: torch.device) -> None:
        self.count = torch.zeros((), dtype=torch.float32, device=device)
        self.reached: frozenset[int] = frozenset()
        self._totals: dict[int, Tensor] = {}

    def of(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._totals:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            self._totals[id(parameter)] = torch.zeros_like(parameter.detach(), dtype=dtype)
        return self._totals[id(parameter)]

    def tensors(self) -> list[Tensor]:
        return [self.count, *self._totals.values()]

    def clear(self) -> None:
        for total in self.tensors():
            total.zero_()
        self.reached = frozenset()


class Binding:
    """The tensors for a `Finish`. Its new slots join the optimizer once a step has moved them."""

    def __init__(self, finish: Finish, sums: Sums, numbers: Tensor) -> None:
        self.finish, held, purpose = finish, finish.held, finish.purpose
        slots: list[Slots] = [each.slots() if purpose.applies else {} for each in held]
        totals = [sums.of(each.parameter) for each in held] if purpose.adds else []
        count = sums.count if purpose.adds else None
        self.tensors = Tensors([each.parameter for each in held], slots, totals, count, numbers)
        self._adopted: list[tuple[Any, Tensor]] | None = None
        self._slots: list[int] = []

    def adopt(self, outcome: Outcome) -> None:
        if self._adopted is None:
            held = [self.finish.held[place] for place in outcome.reached]
            self._adopted = [(each.optimizer.state, each.parameter) for each in held]
            for place, (state, parameter) in zip(outcome.reached, self._adopted):
                state[parameter].update(self.tensors.slots[place])
            self._slots = self._their_slots()

    def is_current(self) -> bool:
        """Whether the optimizers still hold these slots, if they ever did."""
        if self._adopted is None:
            return not self.finish.purpose.applies
        return self._their_slots() == self._slots

    def _their_slots(self) -> list[int]:
        return [id(slot) for state, each in self._adopted or () for slot in state[each].values()]


class Program:
    def __init__(
        self,
        step: GraphModule,
        inputs: Sequence[Any],
        binding: Binding,
        compile: Callable[[GraphModule, list[Any]], Compiled],
    ) -> None:
        places = {id(each): place for place, each in enumerate(inputs)}
        self._places = [places.get(id(weight)) for weight in binding.tensors.weights]
        self._step, self._trains = step, [getattr(each, "requires_grad", False) for each in inputs]
        self.bind(binding)
        arguments = [x.detach() if isinstance(x, Tensor) else x for x in [*inputs, *self.others]]
        if any(_REBINDS.search(str(node.target)) for node in step.graph.nodes):
            raise cannot_capture("the step assigns to a tensor's `data`, rather than copy into it")
        try:
            self._compiled = compile(compiler_internals.trace(self._trace, arguments), arguments)
        except RuntimeError as error:
            raise cannot_capture(compiler_internals.explain_compiler_error(error)) from error

    def bind(self, binding: Binding) -> None:
        self.binding, tensors = binding, binding.tensors
        outside = [w for w, place in zip(tensors.weights, self._places) if place is None]
        slots = [slot for each in tensors.slots for slot in each.values()]
        counts = [] if tensors.count is None else [tensors.count]
        self.others = [tensors.numbers, *outside, *slots, *tensors.sums, *counts]

    def __call__(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Outcome]:
        """The step's outputs, and what became of its loss."""
        results = internals.call_without_grad(self._compiled, *inputs, *self.others)
        count, checks, measures = self._layout
        if len(results) == count:
            return results, self._plain
        finite = results[count] if checks else None
        norm = results[count + checks] if measures else None
        gradients = results[count + checks + measures :]
        return results[:count], Outcome(self._plain.reached, finite, norm, gradients)

    def _trace(self, *arguments: Any) -> list[Any]:
        given, real = iter(arguments), self.binding.tensors
        inputs = [x.detach().requires_grad_() if t else x for t, x in zip(self._trains, given)]
        numbers = next(given)
        weights = [next(given) if place is None else inputs[place] for place in self._places]
        slots = [{key: next(given) for key in each} for each in real.slots]
        sums = [next(given) for _ in real.sums]
        with torch.enable_grad():
            *outputs, value, count, averaged = self._step(*inputs)
            tensors = Tensors(weights, slots, sums, next(given, None), numbers)
            outcome = self.binding.finish(Loss(value, count, averaged), tensors)
        self._plain = Outcome(outcome.reached)
        self._layout = len(outputs), outcome.finite is not None, outcome.norm is not None
        extras = [each for each in (outcome.finite, outcome.norm) if each is not None]
        results = [*outputs, *extras, *outcome.gradients]
        return [each.detach() if isinstance(each, Tensor) else each for each in results]
