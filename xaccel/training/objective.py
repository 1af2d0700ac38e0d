"""From a batch to its loss and metrics: by the user's step, or from the model's outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Optional

from xaccel.contract import running_step, tree
from xaccel.contract.arithmetic import Arithmetic, Probabilities
from xaccel.contract.metrics import Average, Mean, Metrics, Total, Unmeasured, read_step
from xaccel.contract.scalars import Scalars
from xaccel.contract.types import Batch, Model, Step, Tensor, Tree
from xaccel.errors import ConfigError, DataError
from xaccel.keras import conventions as keras
from xaccel.keras import is_keras
from xaccel.keras.compiled import Compiled
from xaccel.keras.layout import overrides
from xaccel.training import output_losses
from xaccel.training.auc import Auc
from xaccel.training.joined_outputs import JoinRows, are_small
from xaccel.training.measures import Measures, Output
from xaccel.training.metric_adapters import required_arguments
from xaccel.training.recipe import Recipe

_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy", "accuracy")
_Found = list[tuple[Tensor, Optional[Probabilities]]]


class Objective:
    """For backends: call it inside autocast and the gradient's scope, compiled or not.

    Args:
        join: an engine that evaluates eagerly may give it. A small batch then comes back
            `Unmeasured`, if the loss and the metrics are all named.
    """

    def __init__(
        self, recipe: Recipe, arithmetic: Arithmetic, join: JoinRows | None = None
    ) -> None:
        self._model = model = recipe.model
        self._arithmetic, self._join = arithmetic, join
        self._step = recipe.step and bind_step(recipe.step, model)
        self._loss = recipe.loss
        self._metrics = recipe.metrics
        self._stateful = list(recipe.stateful_metrics)
        self._takes_targets = {
            name: required_arguments(metric) != 1
            for name, metric in recipe.stateful_metrics.items()
        }
        self._aucs = [name for name, how in recipe.stateful_metrics.items() if isinstance(how, Auc)]
        self._input_count: int | None = None
        # Whether to follow the step, in training and in evaluation. None until its first call.
        self._follows: dict[bool, Any] = dict.fromkeys((True, False), recipe.compile or None)
        self._measures = Measures(arithmetic, is_keras(model))
        named = all(isinstance(how, str) for how in [self._loss, *self._metrics.values()])
        self._all_named = named and not (is_keras(model) or self._stateful)
        self._classifies = self._loss == "cross_entropy" and all(
            how == "accuracy" for how in self._metrics.values()
        )
        losses = self._loss.values() if isinstance(self._loss, Mapping) else [self._loss]
        measures = [*losses, *self._metrics.values()]
        self._needs_activations = bool(self._aucs) or any(how in _TAKE_LOGITS for how in measures)
        self._keras = keras.KerasBatches(model) if is_keras(model) else None
        self._compiled: Compiled | None = None
        if self._keras and self._loss is not None:
            self._compiled = Compiled(
                model, self._loss, {**self._metrics, **recipe.stateful_metrics}
            )
            if recipe.ranks and (notices := list(self._compiled.notices())):
                recipe.ranks.notice(" ".join(notices))

    def __call__(self, batch: Batch, rows: Tensor, training: bool) -> Any:
        """The batch's `Metrics`, or with `join` perhaps an `Unmeasured`."""
        running_step.running.gathered_with_gradient = False
        if self._step is not None:
            return self._run_step(self._step, batch, rows, training)
        if not isinstance(batch, (tuple, list)) or len(batch) < 2:
            raise DataError(
                f"With loss=..., each batch must be (*inputs, targets), not this "
                f"{type(batch).__name__}. For any other layout, give the runner a step."
            )
        assert self._loss is not None
        inputs, targets, weights = (
            self._keras.split(batch) if self._keras else (batch[:-1], batch[-1], None)
        )
        if weights is not None and self._compiled:
            self._compiled.require_unweighted_metrics()
        outputs, found = self._forward(inputs, training)
        if self._all_named and not found:
            if self._join and not training and are_small(outputs, targets):
                # Joining one tensor copies it. The next batch may be written into its memory.
                copies = self._join([outputs]), self._join([targets])
                return Unmeasured(*copies, self._measure_joined)
            return self._measure_named(outputs, targets)
        whole = Output(outputs, targets, weights, self._lookup(None, found, outputs), self._loss)
        return self._measured(whole, found, rows, training)

    def _run_step(self, step: Step, batch: Batch, rows: Tensor, training: bool) -> Metrics:
        follows = self._follows[training]
        if follows is False:
            output, scalars = step(batch, training), self._arithmetic.unfollowed()
        else:
            output, scalars = self._arithmetic.follow(step, batch, training)
        metrics = read_step(output, self._measures.weigher(scalars, rows), self._stateful)
        if not follows:
            self._follows[training] = _needs_following(output, scalars)
        return metrics

    def _measure_joined(self, batches: list[Unmeasured]) -> Metrics:
        assert self._join is not None
        outputs, targets, _ = map(list, zip(*batches))
        return self._measure_named(self._join(outputs), self._join(targets))

    def _measure_named(self, outputs: Tree, targets: Tree) -> Metrics:
        shape: Any = getattr(outputs, "shape", ())
        is_table = len(shape) == 2 and shape[1] != 1 and getattr(targets, "shape", 0) == shape[:1]
        if not (self._classifies and is_table):
            return self._measured(Output(outputs, targets, None, None, self._loss), [], None, False)
        # The commonest case, which a small model should not wait for the general rules to find.
        metrics = {"loss": self._arithmetic.cross_entropy(outputs, targets)}
        for name in self._metrics:
            metrics[name] = self._arithmetic.accuracy(outputs, targets)
        return metrics

    def _measured(self, whole: Output, found: _Found, rows: Tensor, training: bool) -> Metrics:
        assert self._loss is not None
        parts: dict[str, Output] = {}
        if isinstance(self._loss, Mapping):
            losses = {}
            for name in self._loss:
                losses[name], parts[name] = self._loss_of(
                    name, self._part(name, whole, found), rows
                )
            metrics = self._sum_of_losses(losses, rows, training)
        else:
            loss, whole = self._loss_of(None, whole, rows)
            metrics = {"loss": loss}
        if self._keras:
            loss = metrics["loss"]
            metrics["loss"] = keras.with_penalties(self._arithmetic, self._model, loss)
        for name, metric in self._metrics.items():
            output = parts.get(name, whole) if isinstance(metric, str) else whole
            metrics[name] = self._measures.metric(name, metric, output, rows)
        for name, takes in self._takes_targets.items():
            output = parts.get(name, whole)
            if name in self._aucs:
                metrics[name] = self._measures.scores(output)
            else:
                metrics[name] = self._measures.observe(output, with_targets=takes)
        return metrics

    def _loss_of(self, name: str | None, output: Output, rows: Tensor) -> tuple[Any, Output]:
        loss, output = self._measures.loss(output, rows)
        if self._compiled and name in self._compiled.loss_weights:
            loss = keras.weighted(loss, self._compiled.loss_weights[name])
        return loss, output

    def predictor(self, step: Step | None) -> Callable[[Tree], Tree]:
        """The function from a batch to the outputs that `predict` keeps."""
        if step is not None:
            bound = bind_step(step, self._model)
            return lambda batch: bound(batch, False)
        if self._keras and overrides(self._model, "predict_step"):
            return self._predict_by_keras
        return self._predict

    def _predict_by_keras(self, batch: Batch) -> Tree:
        assert self._keras is not None
        inputs = self._keras.inputs(batch if isinstance(batch, (tuple, list)) else (batch,))
        # Keras gives it the inputs as they are, but packs several.
        return self._model.predict_step(inputs[0] if len(inputs) == 1 else (list(inputs),))

    def _predict(self, batch: Batch) -> Tree:
        if type(batch) is tuple and len(batch) == self._input_count and not self._keras:
            return self._arithmetic.forward(self._model, batch, False)
        keywords = (
            isinstance(batch, Mapping) and hasattr(self._model, "forward") and not self._keras
        )
        if keywords and _accepts(self._model, **batch):
            return self._model(**batch)
        inputs: Sequence[Tree] = batch if isinstance(batch, (tuple, list)) else (batch,)
        if self._keras:
            inputs = self._keras.inputs(inputs)
        if len(inputs) != self._input_count and not _accepts(self._model, *inputs):
            raise DataError(
                f"The model does not take the batch's {len(inputs)} parts. For predict, leave the "
                "targets out of the batch, or pass a step(model, batch)."
            )
        self._input_count = len(inputs)  # Reading a signature takes as long as a small model.
        return self._arithmetic.forward(self._model, inputs, False)

    def _forward(self, inputs: Sequence[Tree], training: bool) -> tuple[Tree, _Found]:
        if not self._needs_activations:
            return self._arithmetic.forward(self._model, inputs, training), []
        outputs, found = self._arithmetic.forward_with_activations(self._model, inputs, training)
        if found is None and self._keras:
            found = keras.find_probabilities(self._model, outputs)
        return outputs, list(zip(tree.leaves(outputs), found)) if found and any(found) else []

    def _lookup(self, name: str | None, found: _Found, values: Tree) -> Probabilities | None:
        """Whether an output holds probabilities. A compiled cross entropy says so outright."""
        seen = None
        for leaf, probabilities in found:
            if leaf is values:
                seen = probabilities
        from_logits = self._compiled.from_logits.get(name) if self._compiled else None
        if from_logits is None or (seen and seen.logits is not None):
            return seen
        return None if from_logits else Probabilities(seen.activation if seen else None)

    def _part(self, name: str, whole: Output, found: _Found) -> Output:
        """The output of that name, with its targets and its weights."""
        values = self._named("outputs", whole.values, name)
        weights = whole.weights
        if isinstance(weights, Mapping) and set(weights) <= set(whole.loss):
            weights = weights.get(name)
        elif isinstance(weights, (Mapping, tuple, list)):
            weights = self._named("sample weights", weights, name)
        targets = self._named("targets", whole.targets, name)
        return Output(values, targets, weights, self._lookup(name, found, values), whole.loss[name])

    def _named(self, what: str, parts: Tree, name: str) -> Tree:
        if self._keras:
            parts = keras.named_outputs(self._model, parts)
        if not isinstance(parts, Mapping) or name not in parts:
            have = list(parts) if isinstance(parts, Mapping) else f"a {type(parts).__name__}"
            raise DataError(
                f"loss names the output {name!r}, but the {what} are {have}. Make them a dict "
                "with that key."
            )
        return parts[name]

    def _sum_of_losses(self, losses: dict[str, Any], rows: Tensor, training: bool) -> Metrics:
        losses = {
            k: Average(x.total, rows) if isinstance(x, Total) else x for k, x in losses.items()
        }
        metrics = output_losses.add_losses(self._arithmetic, losses, with_shares=training)
        if self._keras:
            nothing = Mean(0.0, metrics["loss"][-1])
            penalties = keras.with_penalties(self._arithmetic, self._model, nothing)
            output_losses.add_penalties(metrics, penalties)
        return metrics


def _needs_following(output: Tree, scalars: Scalars) -> bool:
    for value in output.values() if hasattr(output, "keys") else [output]:
        if not isinstance(value, (tuple, list)) and scalars.must_follow(value):
            return True
    return False


def bind_step(step: Step, model: Model) -> Callable[[Batch, bool], Tree]:
    """A user's step as a function of `(batch, training)`."""
    signature = inspect.signature(step)
    if "training" in signature.parameters and _binds(signature, model, None, training=True):
        return lambda batch, training: step(model, batch, training=training)
    third = [*signature.parameters, "", "", ""][2]
    if "train" in third and _binds(signature, model, None, True):
        return lambda batch, training: step(model, batch, training)
    if not _binds(signature, model, None):
        raise ConfigError(
            f"step must take (model, batch) or (model, batch, training), not {signature}."
        )
    return lambda batch, training: step(model, batch)


def _binds(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _accepts(model: Model, /, *args: Any, **kwargs: Any) -> bool:
    """Whether the arguments suit the model's `forward`, if it has one that says."""
    forward = getattr(model, "forward", None)
    return not inspect.ismethod(forward) or _binds(inspect.signature(forward), *args, **kwargs)
