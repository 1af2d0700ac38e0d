"""The runner's tensor work. All of it is in graphs, since an NPU leaves eager ops to the host."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from xaccel import ConfigError
from xaccel.plugin import (
    Batch,
    Culprit,
    Engine,
    Metrics,
    MicroBatch,
    Recipe,
    Step,
    Tensor,
    Update,
    UpdateInterrupted,
    UpdateResult,
)
from xaccel_tf.device import TensorFlowDevice
from xaccel_tf.gradients import Gradient
from xaccel_tf.optimizers.factory import stepper
from xaccel_tf.optimizers.optimizer import Optimizer
from xaccel_tf.tracing import Traced
from xaccel_tf.training.accumulation import Added, GradientAccumulator, GradientReport
from xaccel_tf.training.batch_norms import moving_statistics
from xaccel_tf.training.divergence import trace_suspects
from xaccel_tf.training.looped_updates import LoopedUpdates
from xaccel_tf.training.rollback import Rollback, StepGenerators
from xaccel_tf.training.scaler import TensorFlowScaler
from xaccel_tf.training.step import BatchWithRows, StepTracer, weight_of
from xaccel_tf.weights import ModelWeights, as_variable, freezable, trainable, trainable_ids

_MANY_TRACES = 10


class TensorFlowEngine(Engine):
    """An update of one micro-batch in one process is one graph.

    Any other runs a graph that adds each micro-batch's gradient, and then one that applies the sum.
    """

    def __init__(self, device: TensorFlowDevice, recipe: Recipe) -> None:
        if not isinstance(recipe.scaler, (TensorFlowScaler, type(None))):
            raise ConfigError("scaler belongs to another framework. Use backend.loss_scaler().")
        self._device, self._recipe, self._scaler = device, recipe, recipe.scaler
        self._weights = ModelWeights(recipe.model)
        self._variables = list(self._weights.tensors().values())
        self._constants = self._weights.constants()
        self._step = StepTracer(device, recipe, self._variables, self._scaler)
        generators = StepGenerators(device.generators([recipe.model]))
        self._rollback = Rollback(moving_statistics(recipe.model), generators)
        self._jit_compile = recipe.compile and not device.capabilities.accelerator
        self._evaluate = self._traced(functools.partial(self._step.metrics, training=False))
        self._predictors: dict[Step | None, Traced] = {}
        self._broadcasts: dict[frozenset[int], Callable[[], None]] = {}
        self._frozen: frozenset[int] = frozenset()
        self._untrained: list[str] = []
        self._report = GradientReport(norm=False, copies=False)
        self._freezable = freezable(recipe.model)
        self._trainable_flags: list[bool] = []
        self._python_changes = 0
        self._retrace()

    @contextlib.contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        self._refresh_frozen()
        if not (training and self._broadcasts):
            self._broadcast_weights()
        self._refresh_constants()
        if training:
            self._warn_of_untrained()
        yield

    def update(self, update: Update) -> UpdateResult:
        if update.replay:
            return UpdateResult([], False, culprit=self._find_culprit(update.micro_batches))
        try:
            result = self._run_update(update)
        except Exception:
            self._rollback.undo_failed()
            raise
        if not result.applied and result.metrics:
            self._rollback.undo_skipped()
        return result

    def evaluate(self, batch: Batch, rows: int) -> Metrics | None:
        return None if batch is None else self._evaluate(self._step.graph_input(batch, rows))

    def predict(self, batch: Batch, step: Step | None) -> Batch:
        if step not in self._predictors:
            self._predictors = {step: self._traced(self._step.predictor(step))}
        return None if batch is None else self._predictors[step](batch)

    def _run_update(self, update: Update) -> UpdateResult:
        micro_batches = iter(update.micro_batches)
        first = next(micro_batches)
        self._retrace_if_changed(update)
        self._report.switch_norm(bool(update.wants_grad_norm))
        if self._scaler is not None:
            self._device.clear_overflow_flag()

        if first.last and first.batch is not None and self._single_graph:
            result = self._run_single_graph(first, update)
        else:
            result = self._accumulate_and_apply(itertools.chain([first], micro_batches))

        try:
            next(micro_batches, None)  # The recorder looks at a step once the next is asked for.
            if update.on_gradients:
                update.on_gradients(list(self._report.copies.values()))
            if update.wants_grad_norm:
                result = result._replace(grad_norm=self._report.norm.read_value())
        except BaseException as error:
            raise UpdateInterrupted from error
        return result

    def _run_single_graph(self, micro_batch: MicroBatch, update: Update) -> UpdateResult:
        batch, rows = micro_batch.batch, micro_batch.rows
        inputs = self._step.graph_input(batch, rows)
        run_loop = None
        needs_host = update.wants_grad_norm or self._step.python_values.follows_run
        if update.look_ahead and self._jit_compile and not needs_host:
            run_loop = self._loops.prepare(batch, rows, update.look_ahead)
        try:
            if run_loop:
                each_update = run_loop()
                return UpdateResult(each_update, True, updates=len(each_update))
            metrics, applied = self._update(inputs)
            return UpdateResult([dict(metrics)], bool(applied))
        except Exception:
            # It is the step's, which comes first in the trace and in the graph. A loop's later
            # steps do not, but XLA writes its variables only once all has gone well.
            raise
        except BaseException as error:
            raise UpdateInterrupted from error

    def _accumulate_and_apply(self, micro_batches: Iterable[MicroBatch]) -> UpdateResult:
        metrics, added = [], []
        try:
            for batch, rows, *_ in micro_batches:
                if batch is not None:
                    its_metrics, its_gradients = self._add(self._step.graph_input(batch, rows))
                    metrics.append(dict(its_metrics))
                    added.append(its_gradients)
            self._rollback.end_update()
            try:
                return UpdateResult(metrics, self._accumulator.apply(added))
            except BaseException as error:
                raise UpdateInterrupted from error
        except BaseException:
            self._accumulator.discard()
            raise

    def _find_culprit(self, micro_batches: Iterable[MicroBatch]) -> Culprit | None:
        suspects: list[Culprit] = []

        def trace(batch: Batch) -> Tensor:
            with self._step.scope(self._accumulator.lazy_ids):
                layers = self._weights.layers()
                return trace_suspects(layers, lambda: self._step.loss(batch)[1], suspects)

        statistics = [(v, v.numpy()) for v in self._variables if id(v) in self._frozen]
        try:
            for batch, rows, *_ in micro_batches:
                at_fault = (
                    () if batch is None else Traced(trace)(self._step.graph_input(batch, rows))
                )
                if culprit := next(itertools.compress(suspects, at_fault), None):
                    return culprit
        finally:
            for variable, value in statistics:
                variable.assign(value)
        return None

    def _retrace_if_changed(self, update: Update) -> None:
        values = self._step.python_values
        if (update.may_have_unfrozen or values.follows_run) and values.changed():
            self._forget_steps()
            self._python_changes += 1
            if self._python_changes == _MANY_TRACES:
                self._device.ranks.notice(
                    "A Python value that the step reads keeps changing, and each change traces "
                    "the step again. For speed, make it a tf.Variable, and call its assign."
                )
        if update.may_have_unfrozen and self._trainable_flags != self._read_trainable_flags():
            self._refresh_frozen()
        norm, copies = update.wants_grad_norm is not None, update.on_gradients is not None
        if (norm, copies) != self._report.contents:
            self._report = GradientReport(norm=norm, copies=copies)
            self._retrace()
        elif self._accumulator.revision() != self._revision:
            self._retrace()

    def _read_trainable_flags(self) -> list[bool]:
        return [each.trainable for each in self._freezable]

    def _refresh_frozen(self) -> None:
        """Trace again if layers have been frozen or unfrozen."""
        self._trainable_flags = self._read_trainable_flags()
        frozen = frozenset(map(id, self._variables)) - trainable_ids(self._recipe.model)
        if frozen != self._frozen:
            self._frozen = frozen
            self._retrace()

    def _warn_of_untrained(self) -> None:
        covered = self._frozen | set(map(id, self._accumulator.variables))
        for optimizer in self._recipe.other_optimizers:
            covered |= {id(v) for group in stepper(optimizer).parameters() for v in group}
        left = [key for key, v in self._weights.tensors().items() if id(v) not in covered]
        if left and left != self._untrained:
            self._device.ranks.notice(
                f"{len(left)} trainable weights, {left[0]!r} the first, are in no optimizer, so "
                "they stay as they are."
            )
        self._untrained = left

    def _refresh_constants(self) -> None:
        """Trace again if layers' derived constants have changed, or the script's own values."""
        constants = self._weights.constants()
        if constants != self._constants or self._step.python_values.changed():
            self._constants = constants
            self._forget_steps()

    def _forget_steps(self) -> None:
        """The apply graph is kept, since this may happen on some ranks only."""
        for traced in (self._update, self._add, self._evaluate, *self._predictors.values()):
            traced.forget()
        self._loops.forget()

    def _retrace(self) -> None:
        recipe, scale = self._recipe, self._scaler and self._scaler.variable
        # A Keras optimizer applies its variables' constraints itself.
        ours = [each for each in recipe.optimizers if isinstance(each, Optimizer)]
        held = {id(v) for each in ours for group in each.parameters() for v in group}
        pairs = [(as_variable(v), v.constraint) for v in trainable(recipe.model) if v.constraint]
        constraints = [pair for pair in pairs if id(pair[0]) in held]
        accumulator = GradientAccumulator(
            self._device, recipe.optimizers, scale, recipe.clip_norm, constraints, self._report
        )
        self._accumulator, self._revision = accumulator, accumulator.revision()
        # XLA cannot compile the search for a lazy update's distinct rows.
        self._single_graph = self._device.ranks.size == 1 and not (
            self._jit_compile and accumulator.lazy_ids
        )
        self._update = Traced(self._trace_update, jit_compile=self._jit_compile)
        self._add = Traced(self._trace_add, jit_compile=self._jit_compile)
        self._loops = LoopedUpdates(
            lambda batch, rows: self._trace_update(BatchWithRows(batch, rows))[0], recipe.optimizers
        )

    def _broadcast_weights(self) -> None:
        """Give every rank rank 0's weights: all at first, and later those that no update moves."""
        shared = self._frozen if self._broadcasts else frozenset(map(id, self._variables))
        if shared not in self._broadcasts:
            variables = [variable for variable in self._variables if id(variable) in shared]
            self._broadcasts[shared] = self._device.broadcaster(variables)
        self._broadcasts[shared]()
        if self._device.ranks.size > 1:
            self._weights.derive_constants()

    def _trace_update(self, batch: Batch) -> tuple[Metrics, Tensor]:
        if self._jit_compile:
            self._recipe.on_compile()
        if self._jit_compile and self._scaler is None:  # XLA writes no variable if a step fails.
            metrics, gradients = self._trace_gradients(batch)
        else:
            with tf.control_dependencies([self._rollback.trace_copy()]):
                metrics, gradients = self._trace_gradients(batch)
            results = [
                x for x in tf.nest.flatten([metrics["loss"], gradients], True) if tf.is_tensor(x)
            ]
            with tf.control_dependencies(results):
                self._rollback.end_update()
        return metrics, self._accumulator.trace_update(gradients)

    def _trace_add(self, batch: Batch) -> tuple[Metrics, Added]:
        with tf.control_dependencies([self._rollback.trace_copy()]):
            metrics, gradients = self._trace_gradients(batch)
        self._step.require_known_weight()
        loss = metrics["loss"]
        return metrics, self._accumulator.trace_add(gradients, weight_of(loss), loss[-1])

    def _trace_gradients(self, batch: Batch) -> tuple[Metrics, list[Gradient]]:
        """A gradient, or None, for each of the accumulator's variables."""
        variables = self._accumulator.variables
        sources = [variable for variable in variables if id(variable) not in self._frozen]
        metrics, gradients = self._step.gradients(batch, sources, self._accumulator.lazy_ids)
        by_variable = dict(zip(map(id, sources), gradients))
        return metrics, [by_variable.get(id(variable)) for variable in variables]

    def _traced(self, function: Callable[[Batch], Batch]) -> Traced:
        def scoped(batch: Batch) -> Batch:
            with self._step.scope(self._accumulator.lazy_ids):
                return function(batch)

        return Traced(scoped, jit_compile=self._jit_compile)
