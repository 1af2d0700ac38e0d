"""Chooses among torch.optim's implementations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import xaccel
from xaccel.plugin import Group, OptimizerState, wrong_framework
from xaccel_torch.optimizers import state
from xaccel_torch.optimizers.gradients import GradientGuard

if TYPE_CHECKING:
    from xaccel_torch.backend import TorchBackend

_FLAGS = {"fused": {"fused": True}, "foreach": {"foreach": True}, "plain": {"foreach": False}}


class TorchOptimizers(xaccel.OptimizerFactory):
    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend

    def collect(self, params: Any) -> list[Any]:
        weights = self.backend.weights(params)
        if weights is not None:
            weights.move()
            return weights.trainable()
        if isinstance(getattr(params, "value", None), Tensor):  # A Keras variable.
            params = params.value
        if isinstance(params, Tensor):
            if not params.is_leaf:
                raise xaccel.ConfigError("params holds a computed tensor. Give the parameter.")
            state.move_parameter(params, self.backend.device)
            return [params]
        if isinstance(params, tuple) and len(params) == 2 and isinstance(params[0], str):
            return self.collect(params[1])  # From named_parameters().
        if isinstance(params, (set, frozenset)):
            raise xaccel.ConfigError("A set's order differs between processes. Give a list.")
        if isinstance(params, (str, dict)) or not isinstance(params, Iterable):
            raise wrong_framework("torch", params)
        return [parameter for each in params for parameter in self.collect(each)]

    def build(self, name: str, groups: list[Group], implementation: str) -> tuple[Any, str]:
        if implementation in ("vendor", "apex"):
            return self.build_third_party(name, groups, implementation)
        obstacle = self._obstacle_to_fusing(name, groups)
        chosen, why = implementation, "as asked"
        if implementation == "auto":
            chosen, why = self._fastest(obstacle)
        elif implementation == "fused" and obstacle:
            raise xaccel.ConfigError(
                f'implementation="fused" cannot serve: {obstacle}. Use "auto" or "foreach".'
            )
        defaults = {key: value for key, value in groups[0].settings.items() if key != "name"}
        given = [{"params": group.parameters, **group.settings} for group in groups]
        optimizer = state.CLASSES[name](given, **defaults, **_FLAGS[chosen])
        if name == "adagrad":  # torch fills every group from the constructor's value.
            for group in groups:
                for parameter in group.parameters:
                    start = group.settings["initial_accumulator_value"]
                    optimizer.state[parameter]["sum"].fill_(start)
        optimizer.register_step_pre_hook(GradientGuard(name, may_unfuse=implementation == "auto"))
        return optimizer, f"torch.optim's {chosen} implementation, {why}"

    def build_third_party(
        self, name: str, groups: list[Group], implementation: str
    ) -> tuple[Any, str]:
        """`build`, for `vendor` and `apex`. A device that has them overrides this."""
        raise xaccel.ConfigError(
            f'{self.backend.name} has no "{implementation}" optimizers. Use "auto", "fused", '
            '"foreach" or "plain".'
        )

    def describe(self, optimizer: Any) -> str:
        line, fused = super().describe(optimizer), optimizer.defaults.get("fused")
        unfused = fused and not all(group["fused"] for group in optimizer.param_groups)
        return line + ("; plain for a group with sparse gradients" if unfused else "")

    def parameters(self, optimizer: Any) -> list[list[Any]]:
        if not isinstance(optimizer, Optimizer):
            raise xaccel.ConfigError(
                f"{type(optimizer).__name__} is not a torch optimizer. Make one with "
                "backend.optimizers.create."
            )
        return [list(group["params"]) for group in optimizer.param_groups]

    def get_rates(self, optimizer: Any) -> list[float]:
        return [float(group["lr"]) for group in optimizer.param_groups]

    def set_rates(self, optimizer: Any, rates: list[float]) -> None:
        for group, rate in zip(optimizer.param_groups, rates):
            group["lr"] = rate

    def export_state(self, optimizer: Any) -> OptimizerState:
        return state.export_state(optimizer)

    def prepare_import(self, optimizer: Any, saved: OptimizerState) -> Callable[[], None]:
        return state.prepare_import(optimizer, saved)

    def _fastest(self, obstacle: str | None) -> tuple[str, str]:
        if obstacle is None:
            return "fused", "the fastest here"
        # On a CPU the foreach kernels are the same loop, with more memory.
        return "foreach" if self.backend.capabilities.accelerator else "plain", f"as {obstacle}"

    def _obstacle_to_fusing(self, name: str, groups: list[Group]) -> str | None:
        backend = self.backend
        if name not in backend.fused_optimizers:
            return f"{backend.name} has no fused {name} that is known to be right"
        for parameter in (p for group in groups for p in group.parameters):
            if torch.nn.parameter.is_lazy(parameter):
                return "a lazy module's parameters have no layout yet"
            if parameter.dtype not in backend.fused_dtypes:
                return f"the fused kernel is not known to be right for {parameter.dtype}"
            if parameter.is_sparse or not _is_dense(parameter):
                return "a parameter does not lie in one block of memory"
        return None


def _is_dense(tensor: Tensor) -> bool:
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(axes).is_contiguous()
