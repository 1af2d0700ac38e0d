"""Makes an update's gradient that of (sum of totals) / (sum of counts), over all micro-batches.

`LossWeighter` does it on one rank, and `MeanOverRanks` then combines the ranks. The gradients
always hold a mean, never a sum, so many tokens cannot overflow fp16. No count is read back from an
accelerator.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from xaccel.plugin import Average
from xaccel_torch import internals
from xaccel_torch.distributed.groups import Groups
from xaccel_torch.optimizers.gradients import gradient_values

TINY = 1e-20
"""The divisor in place of a count of zero."""
_COPIED_BYTES = 2**26  # Behind a larger tensor the count goes alone, to spare a copy of it.


class Share(NamedTuple):
    """A rank's part in a mean: its gradient times `weight` is the total for `count` things."""

    weight: Any
    count: Any

    @classmethod
    def equal(cls, ranks: int) -> Share:
        """For the plain average of the ranks' gradients."""
        return cls(1 / ranks, 1 / ranks)


class LossWeighter:
    """Between micro-batches, the gradients are those of (the totals so far) / `_divisor`.

    Usually each rank has a divisor of its own, and the counts travel with the gradients. Where
    gradients meet before that, the ranks first add up their counts, for a common divisor.
    """

    def __init__(self, groups: Groups, device: torch.device, accumulate: int) -> None:
        self._group, self._size = groups.data, groups.data_size
        self._device, self._accumulate = device, accumulate
        self._parameters: list[Tensor] = []
        self._ends_on_common_divisor = False
        self.reset()

    def reset(self) -> None:
        self._count: Any = None
        self._divisor: Any = None

    def set_parameters(
        self, parameters: list[Tensor], trained: list[Tensor], *, ends_on_common_divisor: bool
    ) -> None:
        """Half-precision weights always end an update on one, since no total would fit in them."""
        dtypes = {p.dtype for p in trained if p.requires_grad or p.dtype == torch.float16}
        self._parameters = parameters
        has_halves = not dtypes.isdisjoint([torch.float16, torch.bfloat16])
        self._ends_on_common_divisor = ends_on_common_divisor or has_halves

    def share(self) -> Share:
        """This rank's part in the mean over the ranks, once its last micro-batch is weighed."""
        if self._ends_on_common_divisor:
            return Share.equal(self._size)
        return Share(0.0, 0.0) if self._count is None else Share(self._divisor, self._count)

    def weigh(self, loss: Any, last: bool, common_divisor: bool) -> Any:
        """Make room in the gradients for a micro-batch, and return the multiplier of its loss.

        With `common_divisor`, every rank must call it.
        """
        averaged, count = isinstance(loss, Average), loss.count
        if averaged and last and self._count is None and self._size == 1:
            return 1.0  # The micro-batch is the whole update.
        if isinstance(count, Tensor):
            count = count.item() if count.is_cpu else count.detach().float()
        count = count if isinstance(count, Tensor) else float(count)
        before, self._count = self._divisor, count if self._count is None else self._count + count
        divisor: Any
        if self._size > 1 and (common_divisor or (last and self._ends_on_common_divisor)):
            total = torch.zeros((), device=self._device, dtype=torch.float32) + self._count
            dist.all_reduce(total, group=self._group)
            divisor = total / self._size  # The mean, since the ranks' gradients are averaged.
        elif isinstance(before, Tensor):  # It may cover totals that other ranks have sent.
            divisor = before + count
        elif last and before and self._size > 1:  # The reduction will divide by the true count.
            divisor = max(self._count, before)
        elif last or isinstance(self._count, Tensor):
            divisor = self._count
        else:  # Expect equal micro-batches. If they are, the gradients need no second pass.
            divisor = max(self._count, before or count * self._accumulate)
        self._divisor = divisor
        on_device = isinstance(divisor, Tensor)
        divisor = divisor.clamp(min=TINY) if on_device else divisor or TINY
        if before is not None and (on_device or before != divisor):
            internals.multiply_all(gradient_values(self._parameters), before / divisor)
        if averaged:
            return count / divisor
        return (count.sign() if isinstance(count, Tensor) else float(count > 0)) / divisor


class MeanOverRanks:
    """Replaces flat gradients with their weighted mean over the ranks, in place.

    Each rank multiplies its gradients by its share's weight, which makes them totals. The counts
    follow the last tensor in the same all-reduce, and the sums are divided by theirs. So no rank
    needs the others' counts before its backward pass.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        self._under_way: list[tuple[Tensor, Tensor, Any]] = []
        self._layout: object = None

    def send(self, flat: Tensor, share: Share, *, last: bool) -> None:
        """Start its all-reduce."""
        inside = len(flat) if last and flat.nbytes <= _COPIED_BYTES else 0
        if not inside:
            self._under_way.append((flat, flat, self._group.allreduce([flat.mul_(share.weight)])))
        if not last:
            return
        if self._layout != (inside, flat.dtype):
            self._message, self._layout = flat.new_empty(inside + 1), (inside, flat.dtype)
            self._front, self._count = self._message[:inside], self._message[inside]
        self._count.fill_(share.count)
        if inside:
            torch.mul(flat, share.weight, out=self._front)
        work = self._group.allreduce([self._message])
        self._under_way.append((self._front, flat if inside else self._front, work))

    def finish(self) -> None:
        """After the last `send`. On an accelerator the stream waits, and not the host."""
        under_way, self._under_way = self._under_way, []
        for _, _, work in under_way:
            work.wait()
        factor = self._count.clamp_min_(TINY).reciprocal_()
        for total, mean, _ in under_way:
            torch.mul(total, factor, out=mean)

    def of_gradients(self, parameters: Iterable[Tensor], share: Share) -> None:
        """All in one call, for parameters that no DDP holds. A missing gradient counts as zeros."""
        dense = [
            (p, (torch.zeros_like(p) if p.grad is None else p.grad.to_dense()).contiguous())
            for p in parameters
        ]
        for _, gradient in dense:
            flat = (torch.view_as_real(gradient) if gradient.is_complex() else gradient).view(-1)
            self.send(flat, share, last=gradient is dense[-1][1])
        if dense:
            self.finish()
        for parameter, gradient in dense:
            alike = gradient.stride() == parameter.stride()
            parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)
