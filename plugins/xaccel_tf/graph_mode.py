"""Loss scaling for graph-mode code, which runs `tf.compat.v1` optimizers in a session."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from xaccel import ConfigError
from xaccel.plugin import Optimizer, Tensor, Variable, arguments
from xaccel_tf.gradients import all_finite, divided, widened

# A session never returns to Python between steps, so the defaults of `backend.loss_scaler` are
# restated here, in the graph.
INITIAL = 65536.0
GROWTH_INTERVAL = 2000
MINIMUM = 2.0**-14


class LossScaleOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Scale the loss, unscale the gradients, and skip a step whose gradients are not finite.

    `loss_scale` is a number or "dynamic". A dynamic scale starts at 65536, halves on overflow
    and doubles after 2000 good steps in a row. The wrapped optimizer is never altered.

        optimizer = LossScaleOptimizer(tf.compat.v1.train.AdamOptimizer(1e-3), "dynamic")
        train_op = optimizer.minimize(loss)
    """

    def __init__(self, optimizer: Optimizer, loss_scale: float | str) -> None:
        if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
            raise ConfigError(
                f"optimizer must be a tf.compat.v1.train.Optimizer, not {type(optimizer).__name__}."
                " For any other optimizer use backend.loss_scaler()."
            )
        if isinstance(optimizer, LossScaleOptimizer):
            raise ConfigError("optimizer scales its loss already. Wrap the plain optimizer once.")
        super().__init__(use_locking=False, name="LossScale")
        self._optimizer = optimizer
        self._state: dict[Any, tuple[Any, Any]] = {}
        self._static: float | None = None
        if isinstance(loss_scale, str):
            arguments.choice("loss_scale", loss_scale, ["dynamic"])
        else:
            self._static = arguments.positive("loss_scale", loss_scale)

    @property
    def loss_scale(self) -> Tensor:
        """The current scale, as a float32 tensor."""
        if self._static is not None:
            return tf.constant(self._static, tf.float32)
        return self._dynamic_state()[0].read_value()

    def compute_gradients(
        self, loss: Tensor, var_list: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Return unscaled `(gradient, source)` pairs. A source may be a variable or a tensor."""
        scale = self.loss_scale

        def scaled() -> Tensor:
            value = widened(tf.convert_to_tensor(loss() if callable(loss) else loss))
            return value * tf.cast(scale, value.dtype)

        pairs = self._optimizer.compute_gradients(
            scaled if callable(loss) else scaled(), var_list, *args, **kwargs
        )
        return [(divided(gradient, scale), source) for gradient, source in pairs]

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Variable = None, name: str | None = None
    ) -> Any:
        """Apply all gradients, or none if one is not finite; `global_step` counts applied steps."""
        pairs = list(grads_and_vars)
        finite = all_finite(gradient for gradient, _ in pairs)

        def apply() -> Tensor:
            with tf.control_dependencies([self._optimizer.apply_gradients(pairs, global_step)]):
                return tf.constant(True)

        with _control_flow_for([global_step, *(variable for _, variable in pairs)]):
            applied = tf.cond(finite, apply, lambda: tf.constant(False))
        updates = [] if self._static is not None else self._update_scale(applied)
        return tf.group(applied, *updates, name=name)

    def get_slot(self, var: Any, name: str) -> Variable:
        """Return a slot of the wrapped optimizer."""
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        """Return the slot names of the wrapped optimizer."""
        return self._optimizer.get_slot_names()

    def variables(self) -> list[Variable]:
        """Return the wrapped optimizer's variables, and those of a dynamic scale."""
        own = () if self._static is not None else self._dynamic_state()
        return [*self._optimizer.variables(), *own]

    def _dynamic_state(self) -> tuple[Variable, Variable]:
        """The scale and the count of good steps, made once for each graph."""
        with tf.init_scope():
            graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
            if graph not in self._state:
                self._state[graph] = (
                    tf.Variable(INITIAL, trainable=False, name="loss_scale"),
                    tf.Variable(0, trainable=False, name="loss_scale_good_steps"),
                )
        return self._state[graph]

    def _update_scale(self, applied: Tensor) -> list[Tensor]:
        scale, good_steps = self._dynamic_state()
        with tf.control_dependencies([applied]):
            old, good = scale.read_value(), tf.where(applied, good_steps.read_value() + 1, 0)
        grows = (good >= GROWTH_INTERVAL) & (old < tf.float32.max / 2)
        new = tf.where(applied, tf.where(grows, old * 2, old), tf.maximum(old / 2, MINIMUM))
        return [scale.assign(new), good_steps.assign(good % GROWTH_INTERVAL)]


@contextlib.contextmanager
def _control_flow_for(variables: list[Variable]) -> Iterator[None]:
    """Only TensorFlow 1's conditional can assign to its kind of variable, which has no handle."""
    old_kind = any(isinstance(v, tf.Variable) and not hasattr(v, "handle") for v in variables)
    with contextlib.ExitStack() as stack:
        if old_kind and tf.compat.v1.control_flow_v2_enabled():
            tf.compat.v1.disable_control_flow_v2()
            stack.callback(tf.compat.v1.enable_control_flow_v2)
        yield
