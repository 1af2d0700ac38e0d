"""The process groups: the device's for gradients, and gloo for whatever the hosts agree on."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import xaccel
from xaccel.plugin import Cluster, collective_timeout, store_on_loopback
from xaccel_torch import internals
from xaccel_torch.distributed import collective_count, interface

_AXES = ("replicas", "shard", "tensor")


@dataclass(frozen=True)
class Groups:
    """Both are None in a process that is alone. `tensor` is the size of that axis of the mesh."""

    device: Any = None
    host: Any = None
    tensor: int = 1

    @property
    def size(self) -> int:
        return 1 if self.host is None else int(self.host.size())

    @functools.cached_property
    def data(self) -> Any:
        """The device's group along the mesh's data axis, over which gradients are averaged."""
        return self.device if self.tensor == 1 else self.along("shard", self.tensor)

    @property
    def data_size(self) -> int:
        return 1 if self.data is None else int(self.data.size())

    @classmethod
    def join(cls, cluster: Cluster, collectives: str | None) -> Groups:
        if dist.is_available() and dist.is_initialized():
            theirs = dist.get_rank(), dist.get_world_size()
            if theirs != (cluster.rank, cluster.world_size):
                raise xaccel.ConfigError(
                    f"torch.distributed is running as rank {theirs[0]} of {theirs[1]}, but the "
                    f"environment says rank {cluster.rank} of {cluster.world_size}. Set RANK, "
                    "WORLD_SIZE and LOCAL_RANK, or start the script with `xaccel run -n N`."
                )
            if cluster.world_size > 1 and (their_store := internals.default_store()) is not None:
                interface.choose_for_gloo(cluster, their_store)
        elif cluster.world_size > 1:
            rank, size, limit = cluster.rank, cluster.world_size, timeout()
            store = _open_store(cluster, limit)
            # torchrun's store outlives a restart, with the last ranks' addresses in it. Each
            # machine counts its own restarts, so the count can tell starts apart only on one.
            alone = cluster.local_world_size == size
            start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if alone else ""
            store = dist.PrefixStore(f"default_pg{start}", store)  # type: ignore[attr-defined]
            interface.choose_for_gloo(cluster, store)
            dist.init_process_group(
                collectives, store=store, rank=rank, world_size=size, timeout=limit
            )
            atexit.register(_leave)
        if collectives is None or cluster.world_size == 1:
            return cls()
        own = dist.group.WORLD if dist.get_backend() == collectives else _group(collectives, "")
        if collectives != "gloo" and own is dist.group.WORLD:
            collective_count.report_default_group()
        # Apart from the device's even on the CPU, where the two would otherwise queue together.
        return cls(own, _group("gloo", "host"))

    def along(self, axis: str, tensor: int, replicas: int = 1, *, host: bool = False) -> Any:
        """This rank's group along `"replicas"`, `"shard"` or `"tensor"`, or that of its `"copy"`.

        Those are the axes of the ranks, the slowest first. With one replica, `"shard"` is the data
        axis. Every rank must call it.
        """
        grid = torch.arange(self.size, device="cpu").view(replicas, -1, tensor)
        if axis == "copy":
            rows = grid.flatten(1)
        else:
            rows = grid.movedim(_AXES.index(axis), -1).flatten(0, 1)
        if len(rows) == 1 and not host:
            return self.device
        library = "gloo" if host else dist.get_backend(self.device)
        return _subgroup(library, tuple(map(tuple, rows.tolist())), host)

    def for_tables(self) -> Any:
        """A further group of all ranks. On `device`, a lookup would count as the step's own."""
        return _group(dist.get_backend(self.device), "rows")

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank rank 0's values, in few messages."""
        if self.device is not None and tensors:
            real = [
                torch.view_as_real(t) if t.is_complex() else t for t in map(Tensor.detach, tensors)
            ]
            internals.broadcast(real, self.device)


def _open_store(cluster: Cluster, limit: datetime.timedelta) -> Any:
    """Connect to the launcher's store, or else to one that rank 0 opens."""
    server = None
    # Under torch_npu_run the second is set, and the port is for Ascend's own kind of store.
    theirs = ("TORCHELASTIC_USE_AGENT_STORE", "TORCH_NPU_USE_PARALLEL_TCPSTORE")
    if "True" not in map(os.environ.get, theirs):
        assert cluster.port is not None
        os.environ.update(MASTER_ADDR=str(cluster.address), MASTER_PORT=str(cluster.port))
        server = None if cluster.rank else store_on_loopback(str(cluster.address), cluster.port)
    rendezvous = vars(dist.distributed_c10d)["rendezvous"]  # torch_npu wraps it under this name.
    store, _, _ = next(rendezvous("env://", cluster.rank, cluster.world_size, timeout=limit))
    del server  # `store` now shares it.
    return store


@functools.cache
def _group(collectives: str, purpose: str) -> Any:
    with unbound_for(collectives):
        return dist.new_group(backend=collectives, timeout=timeout())


@contextlib.contextmanager
def unbound_for(collectives: object) -> Iterator[None]:
    """A new group inherits `init_process_group`'s `device_id`, and gloo fails on a vendor's."""
    world: Any = dist.group.WORLD
    bound = getattr(world, "bound_device_id", None)
    if collectives != "gloo" or bound is None or bound.type == "cuda":
        yield
        return
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = bound


@functools.cache
def _subgroup(collectives: str, rows: tuple[tuple[int, ...], ...], host: bool) -> Any:
    ranks = list(map(list, rows))
    with unbound_for(collectives):
        return dist.new_subgroups_by_enumeration(ranks, backend=collectives, timeout=timeout())[0]


def timeout() -> datetime.timedelta:
    """A new group does not inherit a longer time-out that the script gave `init_process_group`."""
    ours = datetime.timedelta(seconds=collective_timeout())
    return max([ours, *internals.group_timeouts(dist.group.WORLD)])


def _leave() -> None:
    # After an error the other ranks may be inside a collective, which a shutdown would wait for.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
