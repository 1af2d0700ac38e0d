"""Chooses among torch.optim's implementations."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import xaccel
from xaccel.plugin import Group, OptimizerState, wrong_framework
from xaccel_torch import master_weights, optimizer_internals, shards
from xaccel_torch.device import TorchDevice
from xaccel_torch.optimizers import bare_steps, muon, replicas, sharded, state
from xaccel_torch.optimizers.gradients import GradientGuard, obstacle_to_fusing
from xaccel_torch.optimizers.vendor.delegating import delegate
from xaccel_torch.optimizers.vendor.libraries import OptimizerLibrary
from xaccel_torch.placement import require_one_device
from xaccel_torch.tables import layers
from xaccel_torch.weights import note_constraints

_FLAGS = {"fused": {"fused": True}, "foreach": {"foreach": True}, "plain": {"foreach": False}}


class TorchOptimizers(xaccel.OptimizerFactory):
    """`backend.optimizers` on torch. A device names its own subclass as `optimizers_class`.

    Attributes:
        libraries: the vendor's optimizers, under the implementation `"vendor"` or `"apex"`.
        backend: the `TorchBackend`.
    """

    libraries: ClassVar[Mapping[str, OptimizerLibrary]] = {}
    extra_hyperparameters: ClassVar[Mapping[str, Any]] = {"lazy": False}
    has_muon = True

    def __init__(self, backend: TorchDevice) -> None:
        self.backend = backend

    def collect(self, params: Any) -> list[Any]:
        weights = self.backend.weights(params)
        if weights is not None:
            weights.move()
            if self.backend.master_weights:
                weights.widen([each for each in weights.trainable() if each.requires_grad])
            if getattr(params, "per_rank", None) is True:
                replicas.note_per_rank(weights.trainable())
            return weights.trainable()
        if isinstance(getattr(params, "value", None), Tensor):  # A Keras variable.
            note_constraints([params])
            state.move_parameter(params.value, self.backend.device)
            return [params.value]
        if isinstance(params, Tensor):
            if not params.is_leaf:
                raise xaccel.ConfigError("params holds a computed tensor. Give the parameter.")
            state.move_parameter(params, self.backend.device)
            if self.backend.master_weights and params.requires_grad:
                master_weights.widen([params])
            return [params]
        if isinstance(params, tuple) and len(params) == 2 and isinstance(params[0], str):
            return self.collect(params[1])  # From named_parameters().
        if isinstance(params, (set, frozenset)):
            raise xaccel.ConfigError("A set's order differs between processes. Give a list.")
        if isinstance(params, (str, dict)) or not isinstance(params, Iterable):
            raise wrong_framework("torch", params)
        given = list(params)
        pairs = (each[-1] if isinstance(each, tuple) and each else each for each in given)
        require_one_device(each for each in pairs if isinstance(each, Tensor))
        return [parameter for each in given for parameter in self.collect(each)]

    def build(self, name: str, groups: list[Group], implementation: str) -> tuple[Any, str]:
        parameters = [parameter for group in groups for parameter in group.parameters]
        # Only a lazy group keeps the setting, which torch's own optimizers do not have.
        by_rows = [p for group in groups if group.settings["lazy"] for p in group.parameters]
        groups = [
            Group(each.parameters, {k: v for k, v in each.settings.items() if v or k != "lazy"})
            for each in groups
        ]
        if by_rows and (name == "muon" or implementation in ("vendor", "apex")):
            raise xaccel.ConfigError(
                f'{name} with implementation="{implementation}" steps every row, so it cannot be '
                'lazy. Give the tables an optimizer of their own, such as a plain "adagrad".'
            )
        if name == "muon":
            sharded.check(optimizer := muon.build(groups, implementation))
            return optimizer, "torch.optim's Muon, which has one implementation"
        if implementation in ("vendor", "apex"):
            if any(map(shards.count, parameters)):
                raise xaccel.ConfigError(
                    f'The "{implementation}" optimizers need whole weights, and the model is '
                    'sharded. Use implementation="auto".'
                )
            return self.build_third_party(name, groups, implementation)
        lazy = any(map(torch.nn.parameter.is_lazy, parameters))
        if lazy and name == "adagrad":
            raise xaccel.ConfigError("adagrad needs each shape. Call the lazy model once, first.")
        if by_rows:
            layers.make_sparse(self.backend, by_rows)
        obstacle = sharded.obstacle_to_fusing(name, parameters) or self._obstacle_to_fusing(
            name, groups
        )
        chosen, why = implementation, "as asked"
        if implementation == "auto" and (mixed := sharded.obstacle_to_foreach(parameters)):
            chosen, why = "plain", f"as {mixed}"
        elif implementation == "auto":
            chosen, why = self.choose_fastest(obstacle)
        elif implementation == "fused" and obstacle:
            raise xaccel.ConfigError(
                f'implementation="fused" cannot serve: {obstacle}. Use "auto" or "foreach".'
            )
        optimizer = state.construct(state.CLASSES[name], groups, **_FLAGS[chosen])
        if name == "adagrad":  # torch fills every group from the constructor's value.
            for group in groups:
                for parameter in group.parameters:
                    start = group.settings["initial_accumulator_value"]
                    optimizer.state[parameter]["sum"].fill_(start)
        guard = GradientGuard(name, self.backend.fused_dtypes, may_unfuse=implementation == "auto")
        guard.watch(optimizer)
        sharded.check(optimizer)
        why += ", lazy for sparse gradients" * bool(by_rows)
        return optimizer, f"torch.optim's {chosen} implementation, {why}"

    def build_third_party(
        self, name: str, groups: list[Group], implementation: str
    ) -> tuple[Any, str]:
        """`build`, for `vendor` and `apex`. Override it for what `libraries` cannot describe."""
        if implementation in self.libraries:
            return delegate(self.libraries[implementation], name, groups)
        raise xaccel.ConfigError(
            f'{self.backend.name} has no "{implementation}" optimizers. Use "auto", "fused", '
            '"foreach" or "plain".'
        )

    def watch_bare_steps(self, optimizer: Any) -> None:
        bare_steps.watch(self.backend, optimizer)

    def has_idle_scheduler(self, optimizer: Any, *, thorough: bool) -> bool:
        attached = optimizer_internals.has_scheduler(optimizer)
        if not (attached or thorough):
            return False
        found = _schedulers_of(optimizer)
        if found:
            return all(scheduler.last_epoch <= 0 for scheduler in found)
        # The script did not keep it.
        return attached and not optimizer_internals.has_stepped(optimizer)

    def describe(self, optimizer: Any) -> str:
        line, fused = super().describe(optimizer), optimizer.defaults.get("fused")
        unfused = fused and not all(group["fused"] for group in optimizer.param_groups)
        return line + (
            "; plain for a group that is sparse, or was converted since" if unfused else ""
        )

    def parameters(self, optimizer: Any) -> list[list[Any]]:
        if not isinstance(optimizer, Optimizer):
            raise xaccel.ConfigError(
                f"{type(optimizer).__module__}.{type(optimizer).__name__} is not a torch.optim "
                "optimizer. Make one with backend.optimizers.create, for a Keras model too."
            )
        sharded.check(optimizer)
        return [list(group["params"]) for group in optimizer.param_groups]

    def get_rates(self, optimizer: Any) -> list[float]:
        return [float(group["lr"]) for group in optimizer.param_groups]

    def set_rates(self, optimizer: Any, rates: list[float]) -> None:
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate

    def defaults(self, optimizer: Any) -> Mapping[str, Any]:
        return dict(optimizer.defaults)

    def gather_state(self, optimizer: Any) -> None:
        if state.is_sharded(optimizer):
            optimizer.consolidate_state_dict(to=0)

    def export_state(self, optimizer: Any) -> OptimizerState:
        return state.export_state(optimizer)

    def prepare_import(self, optimizer: Any, saved: OptimizerState) -> Callable[[], None]:
        return state.prepare_import(optimizer, saved)

    def prepare_groups(self, optimizer: Any, added: list[dict[str, Tensor]]) -> Callable[[], None]:
        def add() -> None:
            named = "param_names" in optimizer.param_groups[0]
            for group in added:
                names = [(key.partition("/")[2], each) for key, each in group.items()]
                optimizer.add_param_group({"params": names if named else list(group.values())})

        return add

    def keep_groups(self, optimizer: Any, count: int) -> None:
        while len(optimizer.param_groups) > count:
            for parameter in optimizer.param_groups.pop()["params"]:
                optimizer.state.pop(parameter, None)

    def choose_fastest(self, obstacle: str | None) -> tuple[str, str]:
        """What `"auto"` means, and why. `obstacle` says why it cannot be fused, if it cannot."""
        if obstacle is None:
            return "fused", "the fastest here"
        # On a CPU the foreach kernels are the same loop, with more memory.
        return "foreach" if self.backend.capabilities.accelerator else "plain", f"as {obstacle}"

    def _obstacle_to_fusing(self, name: str, groups: list[Group]) -> str | None:
        backend = self.backend
        if name not in backend.fused_optimizers:
            return f"{backend.name} has no fused {name} that is known to be right"
        found = (obstacle_to_fusing(p, backend.fused_dtypes) for g in groups for p in g.parameters)
        return next(filter(None, found), None)


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """An optimizer does not know them, so this asks the garbage collector, which is slow."""
    holders = gc.get_referrers(optimizer)
    # Before Python 3.13 an object may hold its attributes in a dict.
    if tables := [each for each in holders if type(each) is dict and "last_epoch" in each]:
        holders += gc.get_referrers(*tables)
    return [each for each in holders if issubclass(type(each), LRScheduler)]
