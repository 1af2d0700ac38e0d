"""Messages between the ranks' hosts: values over a gloo group, and each update's over TCP."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xaccel.plugin import Array, Cluster, TcpTransport, Transport
from xaccel_torch.distributed import interface
from xaccel_torch.distributed.groups import timeout

_LENGTH = struct.Struct("<Q")
_latest_work: list[Any] = []


class GlooTransport(Transport):
    """`group` is a gloo group that carries nothing else.

    `union` and `swap` run in every update. gloo would pass them through two further threads on each
    rank, so they take the core's connections instead.
    """

    def __init__(self, cluster: Cluster, group: Any) -> None:
        self._cluster, self._group = cluster, group

    def union(self, bits: bytes) -> bytes:
        return self.start_union(bits)()

    def start_union(self, bits: bytes) -> Callable[[], bytes]:
        return self._direct.start_union(bits)

    def swap(self, messages: Sequence[Array], rank: int) -> list[Array]:
        return self._direct.swap(messages, rank)

    @functools.cached_property
    def _direct(self) -> Transport:
        place = {"rank": self._group.rank(), "world_size": self._group.size()}
        among = dataclasses.replace(self._cluster, **place)
        direct = TcpTransport(among, timeout().total_seconds())
        return direct.connect_through(self, interface.own_address(self._cluster))

    def share(self, payload: bytes) -> list[bytes]:
        lengths = [_LENGTH.unpack(each)[0] for each in self._all_gather(_LENGTH.pack(len(payload)))]
        padded = self._all_gather(payload.ljust(max(*lengths, 1)))
        return [data[:length] for data, length in zip(padded, lengths)]

    def combine(self, payload: bytes, function: Callable[[Iterator[bytes]], bytes]) -> bytes:
        if self._group.rank():
            for message in filter(None, (_LENGTH.pack(len(payload)), payload)):
                dist.send(_as_tensor(message), group=self._group, group_dst=0)
            result = b""
        else:
            others = map(self._receive, range(1, self._group.size()))
            result = function(itertools.chain([payload], others))
        (length,) = _LENGTH.unpack(self._broadcast(_LENGTH.pack(len(result))))
        return self._broadcast(result.ljust(length)) if length else b""

    def _all_gather(self, payload: bytes) -> list[bytes]:
        mine = _as_tensor(payload)
        everyone = [torch.empty_like(mine) for _ in range(self._group.size())]
        _wait(dist.all_gather(everyone, mine, group=self._group, async_op=True))
        return [_as_bytes(each) for each in everyone]

    def _receive(self, rank: int) -> bytes:
        def read(length: int) -> bytes:
            message = torch.empty(length, dtype=torch.uint8, device="cpu")
            dist.recv(message, group=self._group, group_src=rank)
            return _as_bytes(message)

        (length,) = _LENGTH.unpack(read(_LENGTH.size))
        return read(length) if length else b""

    def _broadcast(self, payload: bytes) -> bytes:
        message = _as_tensor(payload)
        _wait(dist.broadcast(message, group=self._group, async_op=True, group_src=0))
        return _as_bytes(message)


@functools.cache
def transport_for(cluster: Cluster, group: Any) -> GlooTransport:
    """One for the process, though it may have a backend for each precision."""
    return GlooTransport(cluster, group)


def _as_tensor(payload: bytes) -> Tensor:
    return torch.frombuffer(bytearray(payload), dtype=torch.uint8)


def _as_bytes(tensor: Tensor) -> bytes:
    return bytes(tensor.numpy().data)


def _wait(work: Any) -> None:
    work.wait()
    # If gloo's thread were left to free it while Python exits, the process would abort.
    _latest_work[:] = [work]
