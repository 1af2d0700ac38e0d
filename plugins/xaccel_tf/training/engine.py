"""The runner's tensor work. All of it is in graphs, since an NPU leaves eager ops to the host."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from xaccel import Capabilities, ConfigError, Mean, Sum
from xaccel.plugin import (
    Average,
    Batch,
    Culprit,
    Engine,
    GradientWatcher,
    Metrics,
    MetricValue,
    Objective,
    Observation,
    Recipe,
    Step,
    Tensor,
    Variable,
    WindowItem,
    tree,
)
from xaccel_tf import gradients as grads
from xaccel_tf.gradients import Gradient
from xaccel_tf.internals import EagerTensor, autographed, layout, naming_gradients
from xaccel_tf.optimizers.factory import stepper
from xaccel_tf.optimizers.optimizer import Optimizer
from xaccel_tf.training.accumulation import GradientAccumulator
from xaccel_tf.training.arithmetic import TensorFlowArithmetic
from xaccel_tf.training.divergence import trace_suspects
from xaccel_tf.training.lookups import direct_lookups
from xaccel_tf.training.norm import GradientCopies, GradientNorm
from xaccel_tf.training.scaler import ScalerHost, TensorFlowScaler
from xaccel_tf.training.tracing import Traced
from xaccel_tf.training.update_loop import MOST_UPDATES, UpdateLoops
from xaccel_tf.weights import (
    ModelWeights,
    as_variable,
    freezable,
    trainable,
    trainable_ids,
    unbuilt_error,
)


class EngineHost(ScalerHost, Protocol):
    """What the engine needs of its `TensorFlowBackend`, which describes the methods."""

    capabilities: Capabilities

    def autocast(self, precision: str) -> contextlib.AbstractContextManager[None]: ...
    def broadcaster(self, variables: list[Variable]) -> Callable[[], None]: ...


class TensorFlowEngine(Engine):
    """An update of one batch in one process is one graph. Any other is `add`s and an `apply`."""

    observes = takes_turns = compiles_updates = True

    def __init__(self, host: EngineHost, recipe: Recipe) -> None:
        if not isinstance(recipe.scaler, (TensorFlowScaler, type(None))):
            raise ConfigError("scaler belongs to another framework. Use backend.loss_scaler().")
        self._host = host
        self._recipe = recipe
        self._scaler = recipe.scaler
        self._objective = Objective(_with_autograph(recipe), TensorFlowArithmetic())
        self._weights = ModelWeights(recipe.model)
        self._variables = list(self._weights.tensors().values())
        self._constants = self._weights.constants()
        self._jit_compile = recipe.compile and not host.capabilities.accelerator
        self.most_updates = MOST_UPDATES if recipe.whole_update and self._jit_compile else 1
        self._evaluate = self._traced(lambda batch: self._trace_metrics(batch, training=False))
        self._predictors: dict[Any, Traced] = {}
        self._broadcasts: dict[frozenset[int], Callable[[], None]] = {}
        self._frozen: frozenset[int] = frozenset()
        self._untrained: list[str] = []
        self._norm = GradientNorm()
        self._show_gradients: Callable[[], None] = lambda: None
        self._freezable = freezable(recipe.model)
        self._trainable_flags: list[bool] = []
        self._retrace()

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._refresh_frozen()
        if not self._broadcasts:
            self._broadcast_weights()
        self._refresh_constants()
        self._report_untrained()
        yield

    def run_window(self, batches: Iterator[WindowItem]) -> tuple[list[Metrics | None], bool]:
        first = batch, rows, last = next(batches)
        self._retrace_if_changed()
        if self._scaler is not None:
            self._host.clear_overflow_flag()
        if last and batch is not None and self._single_graph:
            self.applying = True
            try:
                metrics, applied = self._update(_counted(batch, rows))
            except Exception:  # From the step, which comes first in the trace and in the graph.
                self.applying = False
                raise
            self._show_gradients()
            return [dict(metrics)], bool(applied)
        return super().run_window(itertools.chain([first], batches))

    def run_updates(
        self, batches: list[tuple[Batch, int]], rates: list[list[list[float]]]
    ) -> Iterator[Metrics]:
        self._retrace_if_changed()
        ours = [isinstance(each, Optimizer) for each in self._recipe.optimizers]
        flat = [[r for each in itertools.compress(update, ours) for r in each] for update in rates]
        self.applying = True
        try:
            found = self._loops.run(batches, flat) if self._single_graph else []
        except Exception:  # XLA writes its variables only once all has gone well.
            self.applying = False
            raise
        yield from found

    def add(self, batch: Batch, rows: int, last: bool) -> Metrics | None:
        if batch is None:
            return None
        metrics, added = self._add(_counted(batch, rows))
        self._accumulator.record(added)
        return dict(metrics)

    def apply(self) -> bool:
        applied = self._accumulator.apply()
        self._show_gradients()
        return applied

    def discard(self) -> None:
        self._accumulator.discard()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._refresh_frozen()
        self._broadcast_weights()
        self._refresh_constants()
        yield

    def evaluate(self, batch: Batch, rows: int) -> Metrics:
        metrics: Metrics = self._evaluate(_counted(batch, rows))
        return metrics

    def predictor(self, step: Step | None) -> Callable[[Batch], Batch]:
        if step not in self._predictors:
            predict = self._objective.predictor(step and autographed(step))
            self._predictors = {step: self._traced(lambda b: tree.map_leaves(_no_bf16, predict(b)))}
        return self._predictors[step]

    def want_grad_norm(self, wanted: bool) -> None:
        self._norm.want(wanted)

    def take_grad_norm(self) -> Tensor | None:
        return self._norm.take()

    def watch_gradients(self, watcher: GradientWatcher) -> None:
        copies = self._norm = GradientCopies()
        self._show_gradients = lambda: watcher(copies.pairs())
        self._retrace()

    def find_culprit(self, batches: Iterator[WindowItem]) -> Culprit | None:
        suspects: list[Culprit] = []

        def trace(batch: Batch) -> Tensor:
            with self._scope():
                layers = self._weights.layers()
                return trace_suspects(layers, lambda: self._trace_loss(batch)[1], suspects)

        statistics = [(v, v.numpy()) for v in self._variables if id(v) in self._frozen]
        try:
            for batch, rows, _ in batches:
                at_fault = Traced(trace)(_counted(batch, rows)) if rows else ()
                if culprit := next(itertools.compress(suspects, at_fault), None):
                    return culprit
        finally:
            for variable, value in statistics:
                variable.assign(value)
        return None

    def _retrace_if_changed(self) -> None:
        if self._trainable_flags != [each.trainable for each in self._freezable]:
            self._refresh_frozen()
        if self._accumulator.revision() != self._revision:
            self._retrace()

    def _refresh_frozen(self) -> None:
        """Trace again if layers have been frozen or unfrozen."""
        self._trainable_flags = [each.trainable for each in self._freezable]
        frozen = frozenset(map(id, self._variables)) - trainable_ids(self._recipe.model)
        if frozen != self._frozen:
            self._frozen = frozen
            self._retrace()

    def _report_untrained(self) -> None:
        covered = self._frozen | set(map(id, self._accumulator.variables))
        for optimizer in self._recipe.other_optimizers:
            covered |= {id(v) for group in stepper(optimizer).parameters() for v in group}
        left = [key for key, v in self._weights.tensors().items() if id(v) not in covered]
        if left and left != self._untrained:
            self._host.ranks.notice(
                f"{len(left)} trainable weights, {left[0]!r} the first, are in no optimizer. After "
                "unfreezing a layer, make a new one."
            )
        self._untrained = left

    def _refresh_constants(self) -> None:
        """Trace again if layers' derived constants have changed.

        The apply graph is kept, since this may happen on some ranks only.
        """
        constants = self._weights.constants()
        if constants != self._constants:
            self._constants = constants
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
            self._host, recipe.optimizers, scale, recipe.clip_norm, constraints, self._norm
        )
        self._accumulator, self._revision = accumulator, accumulator.revision()
        # XLA cannot compile the search for a lazy update's distinct rows.
        self._single_graph = self._host.ranks.size == 1 and not (
            self._jit_compile and accumulator.lazy_ids
        )
        self._update = Traced(self._trace_update, jit_compile=self._jit_compile)
        self._add = Traced(self._trace_add, jit_compile=self._jit_compile)
        groups = [group for each in ours for group in each.param_groups]
        self._loops = UpdateLoops(lambda *item: self._trace_update(_Counted(*item))[0], groups)

    def _broadcast_weights(self) -> None:
        """Give every rank rank 0's weights: all at first, and later those that no update moves."""
        shared = self._frozen if self._broadcasts else frozenset(map(id, self._variables))
        if shared not in self._broadcasts:
            variables = [variable for variable in self._variables if id(variable) in shared]
            self._broadcasts[shared] = self._host.broadcaster(variables)
        self._broadcasts[shared]()
        if self._host.ranks.size > 1:
            self._weights.derive_constants()

    def _trace_update(self, batch: Batch) -> tuple[Metrics, Tensor]:
        if self._jit_compile:
            self.on_compile()
        metrics, gradients = self._trace_gradients(batch)
        return metrics, self._accumulator.trace_update(gradients)

    def _trace_add(self, batch: Batch) -> tuple[Metrics, Any]:
        metrics, gradients = self._trace_gradients(batch)
        return metrics, self._accumulator.trace_add(gradients, metrics["loss"][-1])

    def _trace_gradients(self, batch: Batch) -> tuple[Metrics, list[Gradient]]:
        """The batch's loss and metrics, and the gradient of its mean loss, scaled."""
        sources = [v for v in self._accumulator.variables if id(v) not in self._frozen]
        with self._scope():
            with tf.GradientTape(watch_accessed_variables=False) as tape, tf.name_scope("forward"):
                tape.watch(sources)
                metrics, loss, count = self._trace_loss(batch)
            with naming_gradients("backward", "forward"):
                found = tape.gradient(loss, sources)
        known_count = tf.get_static_value(count)
        if known_count != 0 and all(gradient is None for gradient in found):
            raise ConfigError(
                "The loss has no gradient. Compute it from the model with TensorFlow's ops, and "
                "check that some parameter is not frozen."
            )
        own_count = isinstance(metrics["loss"], Mean) and not isinstance(self._recipe.loss, str)
        if own_count and not known_count:
            # The user's own total may be NaN where nothing was counted.
            found = [grads.kept_if(count > 0, gradient) for gradient in found]
        by_variable = dict(zip(map(id, sources), found))
        return metrics, [by_variable.get(id(variable)) for variable in self._accumulator.variables]

    def _trace_loss(self, batch: Batch) -> tuple[Metrics, Tensor, Tensor]:
        """The batch's loss and metrics, its mean loss, scaled, and its count."""
        metrics = self._trace_metrics(batch, training=True)
        loss, count = (tf.cast(part, tf.float32) for part in metrics["loss"])
        # The mean goes backward, not the total, which many tokens would overflow in fp16.
        if not isinstance(metrics["loss"], Average):
            loss *= tf.math.divide_no_nan(1.0, tf.stop_gradient(count))
        return metrics, loss if self._scaler is None else self._scaler.scale(loss), count

    def _trace_metrics(self, batch: Batch, *, training: bool) -> Metrics:
        metrics = self._objective(*_with_rows(batch), training)
        return {name: _widened(metric) for name, metric in metrics.items()}

    def _traced(self, function: Callable[[Batch], Batch]) -> Traced:
        def scoped(batch: Batch) -> Batch:
            with self._scope():
                return function(batch)

        return Traced(scoped, jit_compile=self._jit_compile)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        recipe = self._recipe
        lookups = direct_lookups(recipe.model, self._accumulator.lazy_ids)
        with self._host.autocast(recipe.precision), lookups:
            yield
        if trainable_ids(recipe.model) - set(map(id, self._variables)):
            raise unbuilt_error()


def _with_autograph(recipe: Recipe) -> Recipe:
    def convert(how: Any) -> Any:
        if isinstance(how, dict):
            return {name: convert(each) for name, each in how.items()}
        return autographed(how) if callable(how) else how

    step, loss, metrics = convert(recipe.step), convert(recipe.loss), convert(recipe.metrics)
    return dataclasses.replace(recipe, step=step, loss=loss, metrics=metrics)


class _Counted(NamedTuple):
    batch: Batch
    rows: Any


def _counted(batch: Batch, rows: int) -> Batch:
    """A graph reads the usual batch's rows off its shape. For any other, they are an input."""
    usual = type(batch) is tuple and batch and type(batch[0]) is EagerTensor
    return batch if usual and layout(batch[0])[1][:1] == (rows,) else _Counted(batch, rows)


def _with_rows(given: Any) -> _Counted:
    """Undo `_counted`, in a trace. If it serves many batch sizes, the rows are a tensor."""
    if isinstance(given, _Counted):
        return given
    return _Counted(given, given[0].shape[0] or tf.shape(given[0])[0])


def _widened(metric: MetricValue) -> MetricValue:
    if isinstance(metric, Observation):
        return Observation(*(tree.map_leaves(_no_bf16, part) for part in metric))
    if not isinstance(metric, Sum):
        return type(metric)(*map(_no_bf16, metric))
    array = tf.convert_to_tensor(metric.array)
    return Sum(tf.cast(array, tf.float32 if array.dtype.is_floating else tf.int64))


def _no_bf16(value: Tensor) -> Tensor:
    """NumPy has no bfloat16."""
    if tf.is_tensor(value) and value.dtype == tf.bfloat16:
        return tf.cast(value, tf.float32)
    return value
