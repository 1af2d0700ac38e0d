"""How Ascend's fused optimizers work: tensors are moved into flat buffers once, and trusted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
import torch_npu
from torch import Tensor


def flatten(tensors: list[Any]) -> Tensor:
    """Move the tensors' whole storages into one new buffer, which the caller must keep alive."""
    for tensor in tensors:
        if tensor.device.type != "npu":
            raise RuntimeError(f"Tensors to combine must be on NPU, got {tensor.device.type}.")
        if not tensor.is_contiguous():
            raise RuntimeError("Tensors to combine must be contiguous.")
    sizes = [torch_npu.get_storage_size(tensor) for tensor in tensors]
    buffer = torch.zeros(sum(sizes), dtype=tensors[0].dtype, device=tensors[0].device)
    for place, tensor in enumerate(tensors):
        values = tensor.clone()
        torch_npu.npu_change_data_ptr(tensor, buffer, sum(sizes[:place]))
        tensor.copy_(values)
    return buffer


@dataclass
class Block:
    """A group's parameters of one dtype that had a gradient when they were flattened."""

    parameters: list[Tensor]
    weights: Tensor
    gradients: Tensor
    state: dict[str, Any] = field(default_factory=dict)


class FlatOptimizer(torch.optim.Optimizer):
    """A subclass gives the formula, through `_start` and `_update`."""

    counts_steps = True

    def __init__(self, params: Any, default: dict[str, Any]) -> None:
        for key, value in default.items():
            if key != "dampening" and isinstance(value, (int, float)) and value < 0:
                raise ValueError(f"Invalid {key} value: {value}")
        super().__init__(params, default)
        self._blocks: list[list[Block]] = []
        self.is_states_combined = False

    def _start(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """A parameter's state before its first step."""
        raise NotImplementedError

    def _update(self, block: Block, group: dict[str, Any]) -> None:
        """One step on a block's buffers."""
        raise NotImplementedError

    def _taken(self, group: dict[str, Any]) -> list[Tensor]:
        return [parameter for parameter in group["params"] if parameter.grad is not None]

    def _every_block(self) -> list[Block]:
        return [block for blocks in self._blocks for block in blocks]

    @torch.no_grad()
    def _flatten_once(self) -> None:
        if not self._every_block():
            self._blocks = [_blocks_of(self._taken(group)) for group in self.param_groups]

    @torch.no_grad()
    def _step_blocks(self) -> None:
        self._flatten_once()
        if not self.is_states_combined:
            for group, blocks in zip(self.param_groups, self._blocks):
                for block in blocks:
                    self._flatten_state(block, group)
            self.is_states_combined = True
        for place, group in enumerate(self.param_groups):
            for parameter in group["params"] if self.counts_steps else ():
                if parameter.grad is not None:
                    self.state[parameter]["step"] += 1
            for block in self._blocks[place]:
                self._update(block, group)

    def _flatten_state(self, block: Block, group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in block.parameters]
        for parameter, state in zip(block.parameters, states):
            state.update(state or self._start(parameter, group))
            state.update({key: state[key].clone() for key in state if key != "step"})
        # The first parameter's count serves for all. If it is a tensor, the two share it.
        block.state = {
            key: value if key == "step" else flatten([state[key] for state in states])
            for key, value in states[0].items()
        }


def _blocks_of(parameters: list[Tensor]) -> list[Block]:
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.dtype not in (torch.float32, torch.float16):
            raise TypeError(
                "Fused optimizer's parameters must be either float32 or float16, "
                f"but received {parameter.dtype}"
            )
        by_dtype.setdefault(parameter.dtype, []).append(parameter)
    return [Block(ps, flatten(ps), flatten([p.grad for p in ps])) for ps in by_dtype.values()]
