"""How ids and rows travel between the ranks: ids between the hosts, and rows between the devices.

HCCL's all-to-all takes only float32, and every host must know the sizes of the rows' messages.
On a CPU, the rows take the ids' way.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from xaccel.plugin import Array
from xaccel_torch.device import TorchDevice


class Channel:
    """Every rank makes each call. Ids and rows come in kinds, each sorted by the other rank.

    A table of counts, such as `sent`, has a row for each rank and a column for each kind.
    """

    def __init__(self, device: TorchDevice) -> None:
        self.ranks, self.size, self.device = device.ranks, device.ranks.size, device.device
        self._group = None if self.device.type == "cpu" else device.groups.for_tables()

    def swap_ids(
        self, ids: list[Array], sent: Array, number: float = 0
    ) -> tuple[list[Array], Array, float]:
        """The ids that come to this rank, their counts, and the sum of the ranks' `number`s."""
        kinds, bits = len(ids), np.array([number], np.float64).view(np.int64)
        by_rank = zip(*(_split(each, counts) for each, counts in zip(ids, sent.T)))
        theirs = self.ranks.swap([np.concatenate([bits, n, *p]) for n, p in zip(sent, by_rank)])
        headers = np.array([message[: 1 + kinds] for message in theirs])
        received = headers[:, 1:]
        by_kind = zip(*(_split(message[1 + kinds :], n) for message, n in zip(theirs, received)))
        total = sum(headers.view(np.float64)[:, 0].tolist())
        return list(map(np.concatenate, by_kind)), received, total

    def add_up(self, number: Tensor | float) -> Tensor:
        """The sum over the ranks, on the device."""
        total = torch.zeros((), dtype=torch.float32, device=self.device) + number
        dist.all_reduce(total, group=self._group)
        return total

    def swap_rows(self, rows: list[Tensor], sent: Array, received: Array) -> list[Tensor]:
        """For each kind, the rows that come to this rank, in float32 at least."""
        dtype = functools.reduce(torch.promote_types, [each.dtype for each in rows], torch.float32)
        widths = np.array([math.prod(each.shape[1:]) for each in rows])
        if len(rows) == 1:
            mine = rows[0].to(dtype).reshape(-1)
        else:
            parts = [each.to(dtype).split_with_sizes(n.tolist()) for each, n in zip(rows, sent.T)]
            mine = torch.cat([part.reshape(-1) for to_rank in zip(*parts) for part in to_rank])
        sizes = received * widths
        flat = [self._all_to_all(mine, (sent * widths).sum(1).tolist(), sizes.sum(1).tolist())]
        if len(rows) > 1:
            pieces = flat[0].split_with_sizes(sizes.ravel().tolist())
            flat = [torch.cat(pieces[kind :: len(rows)]) for kind in range(len(rows))]
        counts = received.sum(0).tolist()
        return [new.view(n, *old.shape[1:]) for new, n, old in zip(flat, counts, rows)]

    def _all_to_all(self, mine: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self._group is None:  # The host is the device.
            return torch.from_numpy(np.concatenate(self.ranks.swap(_split(mine.numpy(), sent))))
        # Some releases of HCCL refuse an empty buffer. A rank with one sends itself a zero.
        rank, has_empty = self.ranks.rank, not (sum(sent) and sum(received))
        if has_empty:
            place = sum(sent[:rank])
            mine = torch.cat([mine[:place], mine.new_zeros(1), mine[place:]])
            sent[rank] = received[rank] = 1
        found = mine.new_empty(sum(received))
        dist.all_to_all_single(found, mine, received, sent, group=self._group)
        if not has_empty:
            return found
        place = sum(received[:rank])
        return torch.cat([found[:place], found[place + 1 :]])


def _split(array: Array, counts: Iterable[int]) -> list[Array]:
    stops = list(itertools.accumulate(counts))
    return [array[start:stop] for start, stop in zip([0, *stops], stops)]
