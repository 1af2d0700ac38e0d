"""Runs an engine's updates as compiled graphs, for `compile="update"`."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

import xaccel
from xaccel.plugin import (
    Average,
    Batch,
    LaterUpdate,
    Metrics,
    Objective,
    Recipe,
    ScriptOptions,
    Total,
    Update,
    UpdateInterrupted,
    UpdateResult,
    mark,
)
from xaccel_torch import compiler_internals, optimizer_internals
from xaccel_torch.device import TorchDevice
from xaccel_torch.tensors import autocast
from xaccel_torch.training.arithmetic import widened
from xaccel_torch.training.graph_outputs import with_own_code
from xaccel_torch.training.metrics import kept
from xaccel_torch.training.norm_rollback import NormRollback
from xaccel_torch.training.whole_update.cuda_graph import Replayed
from xaccel_torch.training.whole_update.graph import Finish, Loss, Outcome, Purpose
from xaccel_torch.training.whole_update.look_ahead import alike_updates, layout_of
from xaccel_torch.training.whole_update.program import (
    Binding,
    Compiled,
    Program,
    Sums,
    expose_loss,
    lift_tensors,
    mark_loss,
)
from xaccel_torch.training.whole_update.state import OptimizerInputs, cannot_capture
from xaccel_torch.weights import TorchWeights

_MOST_CAPTURES = 6  # Below torch's own limit, past which it raises.
_NONE = frozenset[int]()
_NO_UPDATE = Update(())
torch.compiler.allow_in_graph(mark_loss)


class CompiledUpdate:
    """torch.compile captures the step, and calls `_run_captured` in its place.

    That call can return only the step's own outputs, so it leaves the rest in `_result`.
    """

    def __init__(
        self, device: TorchDevice, recipe: Recipe, weights: TorchWeights, objective: Objective
    ) -> None:
        self._device, self._recipe = device, recipe
        self._weights, self._objective = weights, objective
        self._inputs = OptimizerInputs(recipe.optimizers, device.device)
        self._sums = Sums(device.device)
        on_host = ScriptOptions.from_environment().record  # A replay could not draw on the host.
        self._replays = bool(device.options.get("cuda_graphs")) and not on_host
        self._captured = _capture_each(self._step, self._compile_backend)
        self._captures = 0
        self._update = _NO_UPDATE
        self._adds = self._applies = self._may_have_applied = False
        self._result: UpdateResult | None = None  # Of the batch that ran last, without metrics.
        self._uncaptured: Loss | None = None
        # The last graph that ran, for as long as nothing but a schedule can touch the optimizers.
        self._last_program: tuple[Any, Program] | None = None

    def run(self, update: Update) -> UpdateResult:
        if update.look_ahead is None:
            self._last_program = None
        before, runs_later = self._last_program, False
        found: list[Metrics] = []
        self._update, self._may_have_applied = update, False
        self._refresh()
        try:
            for batch, rows, last, *_ in update.micro_batches:
                if not (rows or last):
                    continue
                self._adds, self._applies, self._result = bool(found) or not last, last, None
                layout = before and layout_of(batch)  # Now, since the step may take it apart.
                with mark("update"):
                    if rows:
                        self._run_step(batch, rows, found)
                    result = self._result or self._finish_uncompiled()
            if update.look_ahead and layout and self._has_repeated(before):
                runs_later = True
                self._run_later(alike_updates(layout, rows, update.look_ahead), found)
            return result._replace(metrics=found, updates=len(found) if runs_later else 1)
        except BaseException as error:
            if self._may_have_applied:
                raise UpdateInterrupted(len(found) if runs_later else 0) from error
            raise
        finally:
            self._update = _NO_UPDATE  # It refers to the loader.

    def discard(self) -> None:
        """Forget half an update, and all that was known of the optimizers."""
        self._sums.clear()
        self._last_program = None

    def _refresh(self) -> None:
        if self._last_program is None or self._inputs.rates_have_moved():
            scaler = self._recipe.scaler
            self._inputs.refresh(1.0 if scaler is None else scaler.value)
            optimizer_internals.note_stepped(self._recipe.optimizers)

    def _has_repeated(self, program: object) -> bool:
        """Whether the graph of an earlier update has just run again.

        Its guards then show that the step does not read `runner.updates`, which stands still
        during a call.
        """
        is_same = program is not None and self._last_program is program
        return is_same and self._captures < _MOST_CAPTURES

    def _run_later(self, updates: list[LaterUpdate], found: list[Metrics]) -> None:
        """Add the metrics of each that runs. A step that reads a moving rate ends them early."""
        factory, program = self._device.optimizers, self._last_program
        for rates, alike in itertools.groupby(updates, operator.attrgetter("rates")):
            for optimizer, own in zip(self._recipe.optimizers, rates):
                if factory.moves_per_update(optimizer):
                    factory.set_rates(optimizer, own)
            self._refresh()
            try:
                self._captured([each[:2] for each in alike], found)
            except Exception:
                if self._result is None:  # It came from the graph, so weights may have moved.
                    raise
                break  # The step did not compile. The next call finds that, with these counted.
            if not self._has_repeated(program):
                break

    def _conclude(self, binding: Binding, outcome: Outcome) -> UpdateResult:
        """After each batch's gradients have been added up or applied."""
        update, weights = self._update, binding.tensors.weights
        if self._adds:
            reached = {id(weights[place]) for place in outcome.reached}
            self._sums.reached = _NONE if self._applies else self._sums.reached | reached
        if not self._applies:
            return UpdateResult((), False)
        if update.on_gradients is not None:
            update.on_gradients(list(zip((weights[n] for n in outcome.reached), outcome.gradients)))
        if applied := outcome.finite is None or bool(outcome.finite):
            binding.adopt(outcome)
            self._weights.constrain()
        if not update.wants_grad_norm:
            return UpdateResult((), applied)
        return UpdateResult((), applied, torch.zeros(()) if outcome.norm is None else outcome.norm)

    def _run_step(self, batch: Batch, rows: int, found: list[Metrics]) -> None:
        if not self._captures:
            self._recipe.on_compile()
        try:
            if self._captures < _MOST_CAPTURES:
                return self._captured([(batch, rows)], found)
            with torch.compiler.set_stance("eager_on_recompile"):
                return self._captured([(batch, rows)], found)
        except compiler_internals.compiler_errors() as error:
            buffers = NormRollback(self._weights.statistics())
            buffers.remember()
            try:
                self._step(batch, rows)  # A fault of the step's own is raised as it is.
            finally:
                buffers.undo()
                self._uncaptured = None
            raise cannot_capture(compiler_internals.explain_compiler_error(error)) from error

    def _step(self, batch: Batch, rows: int) -> Metrics:
        """torch.compile captures this, or else runs it as it is."""
        with autocast(self._device.device.type, self._recipe.precision):
            metrics = self._objective(batch, rows, True)
        loss: Any = metrics["loss"]
        if not isinstance(loss[0], Tensor):
            raise xaccel.ConfigError("The loss has no gradient. Return the tensor itself.")
        count = None if isinstance(loss, Total) else loss[1]
        arguments = widened(loss[0]), count, isinstance(loss, Average)
        if not torch.compiler.is_compiling():
            self._uncaptured = Loss(*arguments)
        metrics["loss"] = type(loss)(mark_loss(*arguments), loss[1])
        return kept(metrics, _copied, _copied)

    def _compile_backend(self, step: GraphModule, examples: list[Any]) -> Compiled:
        """The backend for torch.compile. What it returns is called in the step's place."""
        step = GraphModule(step, copy.deepcopy(step.graph))  # Dynamo goes on reading its own.
        expose_loss(step)
        lifted = lift_tensors(step)
        self._captures += 1
        if self._captures == _MOST_CAPTURES:
            self._device.ranks.notice(
                f"The update has been compiled {_MOST_CAPTURES} times, since the batch's shape or "
                "some state in Python keeps changing. Any further kind runs uncompiled. Pad the "
                "batches, keep counters in buffers, or use compile=True."
            )
        trained = [n for n, x in enumerate(examples + lifted) if getattr(x, "requires_grad", False)]
        run = functools.partial(self._run_captured, step, trained, {})
        return (lambda *inputs: run(*inputs, *lifted)) if lifted else run

    def _run_captured(
        self, step: GraphModule, trained: list[int], programs: dict[Any, Any], *inputs: Any
    ) -> Sequence[Any]:
        if self._last_program and self._last_program[0] is programs:
            program = self._last_program[1]
        else:
            program = self._program_for(step, trained, programs, inputs)
            reusable = self._update.look_ahead and not program.binding.finish.purpose.fresh
            self._last_program = (programs, program) if reusable else None
        self._may_have_applied, self._result = self._applies, None
        outputs, outcome = program(inputs)
        self._result = self._conclude(program.binding, outcome)
        return outputs

    def _program_for(
        self, step: GraphModule, trained: list[int], programs: dict[Any, Any], inputs: Sequence[Any]
    ) -> Program:
        ids, held = tuple([id(inputs[place]) for place in trained]), self._inputs.held
        key = ids, self._purpose()
        known, program = programs.get(key, (None, None))
        if known is not held or not program.binding.is_current():
            binding = self._bind(ids, key[1])
            if program is not None and _is_alike(program.binding, binding):
                program.bind(binding)
            else:
                self._recipe.on_compile()
                program = Program(step, inputs, binding, self._compile)
            programs[key] = held, program
        found: Program = program
        return found

    def _finish_uncompiled(self) -> UpdateResult:
        loss, self._uncaptured, self._last_program = self._uncaptured, None, None
        ids = tuple(key for key, each in self._inputs.held.items() if each.parameter.requires_grad)
        binding = self._bind(ids, self._purpose())
        self._may_have_applied = self._applies
        return self._conclude(binding, binding.finish(loss, binding.tensors))

    def _purpose(self) -> Purpose:
        if not self._applies:
            return Purpose(True, False, _NONE, _NONE, False, False)
        dampened = self._inputs.dampened
        fresh = frozenset(id(h.parameter) for h in dampened if h.is_fresh()) if dampened else _NONE
        wanted = bool(self._update.wants_grad_norm), self._update.on_gradients is not None
        return Purpose(self._adds, True, self._sums.reached, fresh, *wanted)

    def _bind(self, ids: tuple[int, ...], purpose: Purpose) -> Binding:
        wanted, recipe = {*ids, *purpose.summed}, self._recipe
        held = [each for key, each in self._inputs.held.items() if key in wanted]
        finish = Finish(held, purpose, recipe.clip_norm, recipe.scaler is not None)
        return Binding(finish, self._sums, self._inputs.numbers)

    def _compile(self, graph: GraphModule, examples: list[Any]) -> Compiled:
        compiled = compiler_internals.compile_with_inductor(graph, examples)
        return Replayed(compiled, self._lasting_tensors) if self._replays else compiled

    def _lasting_tensors(self) -> list[Tensor]:
        state = [each.state.values() for each in self._recipe.optimizers]
        slots = [slot for each in state for slots in each for slot in slots.values()]
        model, held = self._recipe.model, self._inputs.held.values()
        own = [*model.parameters(), *model.buffers(), *(each.parameter for each in held)]
        return [*own, *slots, self._inputs.numbers, *self._sums.tensors()]


def _capture_each(
    step: Callable[[Batch, int], Metrics], backend: Callable[..., Compiled]
) -> Callable[[list[tuple[Batch, int]], list[Metrics]], None]:
    """A function that runs the captured `step` on each batch, and appends its metrics to a list.

    The guards check every batch, but the slow entry into torch.compile is made only once.
    """
    step = with_own_code(step)

    def each(batches: list[tuple[Batch, int]], found: list[Metrics]) -> None:
        found.extend(itertools.starmap(step, batches))

    compiler_internals.skip_frame(each)
    return torch.compile(each, backend=backend, fullgraph=True, dynamic=False)


def _copied(value: Any) -> Any:
    """A metric may be a weight, which the graph is about to change."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _is_alike(one: Binding, other: Binding) -> bool:
    """Whether one graph serves both."""

    def described(binding: Binding) -> object:
        slots = [slot for each in binding.tensors.slots for slot in each.values()]
        layouts = [(t.shape, t.stride(), t.dtype) for t in [binding.tensors.numbers, *slots]]
        return layouts, [(id(h.parameter), h.row, h.formula) for h in binding.finish.held]

    return described(one) == described(other)
