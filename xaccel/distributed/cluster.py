"""This process's place in a job, read from the variables of torchrun, Slurm or Ascend."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from xaccel.distributed import pods, rank_table, slurm
from xaccel.distributed.hangs.watch import Place
from xaccel.distributed.variables import Variables
from xaccel.errors import ConfigError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500

_T = TypeVar("_T")
_LAUNCHER_SETS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_CHIEF_NEEDS = ("CM_CHIEF_IP", "CM_CHIEF_PORT", "CM_CHIEF_DEVICE")


@dataclass(frozen=True)
class Cluster:
    """Which process this is, among how many, and where they meet.

    `local_rank` is the index of the device to use. `local_world_size` is the number of processes
    that share this machine's devices, or None if the variables do not say. `address` and `port`
    locate rank 0, and are set whenever `world_size` is above 1.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int | None = None
    address: str | None = None
    port: int | None = None

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Cluster:
        """Read the job from `environ`; raise ConfigError if it is malformed, partial or at odds."""
        env = _for_one_process(Variables(environ))
        rank, world_size = _rank_and_size(env)
        local_rank = env.agreed("the device", "LOCAL_RANK", "ASCEND_DEVICE_ID")
        local_size = env.number("LOCAL_WORLD_SIZE", least=1)
        env.check_below("LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if local_size is not None and local_size > world_size:
            raise ConfigError(
                f"LOCAL_WORLD_SIZE={local_size} is more than the {world_size} in the whole job. "
                "Correct it or unset it."
            )
        address = env.get("MASTER_ADDR")
        port = env.number("MASTER_PORT", least=1, most=65535)
        if world_size == 1:
            return cls(0, 1, local_rank or 0, local_size, address, port)

        hints = [_from_ascend(env, rank, world_size), _from_slurm(env)]
        address = _first(address, *(hint.address for hint in hints), pods.first_host(env))
        local_size = _first(local_size, *(hint.local_world_size for hint in hints))
        if address is None and local_size != world_size:
            raise ConfigError(
                f"The environment describes {world_size} processes ({env.shown(*_sizes(env))}) "
                "but not where they meet. Set MASTER_ADDR to the machine of rank 0, "
                "or launch with `xaccel run`."
            )
        address = address or LOOPBACK
        # With nothing else to go by: all on one machine, or else one to a machine.
        guess = rank if is_loopback(address) else 0
        local_rank = _first(local_rank, *(hint.local_rank for hint in hints), guess)
        port = _first(port, *(hint.port for hint in hints), DEFAULT_PORT)
        return cls(rank, world_size, local_rank or 0, local_size, address, port)


def outer_job(environ: Mapping[str, str]) -> Cluster:
    """The job that a launcher is a process of, when a scheduler starts one on each machine."""
    env, ours = Variables(environ), {*_LAUNCHER_SETS, "MASTER_ADDR", "MASTER_PORT"}
    outer = {name: env[name] for name in env if name in ours or name.startswith("SLURM_")}
    if pod := pods.this_pod(env):
        chief = _from_chief(env)
        outer.update(_as_rank(pod))
        outer.setdefault("MASTER_ADDR", chief.address or pods.first_host(env) or "")
        outer.setdefault("MASTER_PORT", str(chief.port or DEFAULT_PORT))
    return Cluster.from_environment(outer)


def place_of(cluster: Cluster) -> Place:
    """`cluster` as the hang monitor takes it, which cannot import this package."""
    return Place(*(getattr(cluster, name) for name in Place._fields))


def is_loopback(address: str) -> bool:
    """Whether `address` can only mean this machine."""
    return address in ("localhost", "::1") or address.startswith("127.")


@dataclass(frozen=True)
class _Hints:
    """What a scheduler's own variables say, for use where torchrun's are silent."""

    local_rank: int | None = None
    local_world_size: int | None = None
    address: str | None = None
    port: int | None = None


def _for_one_process(env: Variables) -> Variables:
    """Drop or translate the variables that describe a launcher, an allocation or a pod."""
    if env.keys() >= {*_LAUNCHER_SETS} or not slurm.is_task(env):
        env = Variables({name: env[name] for name in env if not name.startswith("SLURM_")})
    if pod := pods.this_pod(env):
        if pod.devices > 1:
            raise ConfigError(
                f"The environment describes a whole pod of {pod.devices} devices ({pod.shown}), "
                f"and each needs a process. Launch with `xaccel run -n {pod.devices}` in every pod."
            )
        env.update(_as_rank(pod))
    named = "RANK_TABLE_FILE" in env and not env.get("RANK_ID", "0").isdecimal()
    if named and (rank := rank_table.rank_of_pod(env)) is not None:
        env["RANK_ID"] = str(rank)
    return env


def _as_rank(pod: pods.Pod) -> dict[str, str]:
    return dict(zip(_LAUNCHER_SETS, (str(pod.number), str(pod.count), "0", "1")))


def _sizes(env: Variables) -> tuple[str, ...]:
    # SLURM_NTASKS may describe the allocation rather than this step.
    tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    return ("WORLD_SIZE", "RANK_SIZE", "CM_WORKER_SIZE", tasks)


def _rank_and_size(env: Variables) -> tuple[int, int]:
    ranks, sizes = ("RANK", "RANK_ID", "SLURM_PROCID"), _sizes(env)
    rank = env.agreed("this process's rank", *ranks)
    size = env.agreed("the number of processes", *sizes, least=1)
    if size is None and (given := env.shown(*ranks, "LOCAL_RANK", "CM_CHIEF_IP")):
        raise ConfigError(
            f"The environment has {given} but no number of processes. Set WORLD_SIZE "
            "(on Ascend, RANK_SIZE or CM_WORKER_SIZE), or unset the rest to run one process."
        )
    if rank is None and size not in (None, 1):
        raise ConfigError(
            f"The environment has {env.shown(*sizes)} but no rank. Give each process its own "
            "RANK (on Ascend, RANK_ID), launch with `xaccel run`, or unset it to run one process."
        )
    for rank_name in ranks:
        for size_name in sizes:
            env.check_below(rank_name, size_name)
    return rank or 0, size or 1


def _from_slurm(env: Variables) -> _Hints:
    if "SLURM_PROCID" not in env:
        return _Hints()
    return _Hints(*slurm.device(env), slurm.first_node(env), slurm.port(env))


def _from_ascend(env: Variables, rank: int, world_size: int) -> _Hints:
    if "RANK_TABLE_FILE" not in env:
        return _from_chief(env)
    if chief := env.shown(*_CHIEF_NEEDS):
        raise ConfigError(f"Ascend takes RANK_TABLE_FILE or {chief}, not both. Unset one.")
    if env.keys() >= {"RANK", "LOCAL_RANK"} and ("MASTER_ADDR" in env or pods.first_host(env)):
        return _Hints()  # The table has nothing to add, and may not even be written yet.
    return _from_rank_table(env, rank, world_size)


def _from_chief(env: Variables) -> _Hints:
    if not (chief := env.shown(*_CHIEF_NEEDS)):
        return _Hints()
    if missing := [name for name in _CHIEF_NEEDS if name not in env]:
        raise ConfigError(f"The environment has {chief}. Set {' and '.join(missing)} too.")
    env.number("CM_CHIEF_DEVICE")
    # HCCL itself listens on the chief's port.
    taken = env.number("CM_CHIEF_PORT", least=1, most=65535) in (DEFAULT_PORT, DEFAULT_PORT + 1)
    return _Hints(address=env["CM_CHIEF_IP"], port=DEFAULT_PORT + 2 if taken else None)


def _from_rank_table(env: Variables, rank: int, world_size: int) -> _Hints:
    servers = rank_table.read(env)
    ranks = sorted(each for server in servers for each in server.devices)
    if ranks != list(range(world_size)):
        raise ConfigError(
            f"{env.shown('RANK_TABLE_FILE')} lists the ranks {ranks}, but "
            f"{env.shown(*_sizes(env))} needs each of 0 to {world_size - 1} once. Use the table "
            "that was made for this job."
        )
    address = env.get("MASTER_ADDR") or (LOOPBACK if len(servers) == 1 else None)
    # A pod is not reached by the address of the machine that it runs on.
    address = address or servers[0].container_ip or pods.first_host(env)
    mine = next(server for server in servers if rank in server.devices)
    sees_one = len(env.listed("ASCEND_RT_VISIBLE_DEVICES")) == 1
    return _Hints(
        local_rank=mine.device_index(rank, env),
        local_world_size=None if sees_one else len(mine.devices),
        address=address or rank_table.address_of(servers[0], env),
    )


def _first(*values: _T | None) -> _T | None:
    return next((value for value in values if value is not None), None)
