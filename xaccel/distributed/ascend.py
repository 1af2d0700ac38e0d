"""Where a process is on an Ascend cluster: from a rank table, or from its pod's variables.

A rank table has two templates: `server_list`, and the older `group_list`. The variables of
MindCluster and ModelArts describe a whole pod, and not one process.
"""

from __future__ import annotations

import json
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xaccel.distributed.variables import DEFAULT_PORT, LOOPBACK, Hints, Variables
from xaccel.errors import ConfigError

_CHIEF_NEEDS = ("CM_CHIEF_IP", "CM_CHIEF_PORT", "CM_CHIEF_DEVICE")
_DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Server:
    """A machine or a pod. `devices` has the physical id of each of its ranks' devices."""

    devices: dict[int, int]
    host: str
    container_ip: str | None = None
    pod_name: str | None = None

    def device_index(self, rank: int, env: Variables) -> int:
        """The table numbers a machine's devices; a process numbers only those that it sees."""
        ours, index = set(self.devices.values()), self.devices[rank]
        given = _given_devices(env) or (ours if self.container_ip or self.pod_name else set())
        if ours <= given:
            index = sorted(given).index(index)
        visible = env.listed("ASCEND_RT_VISIBLE_DEVICES")
        if len(visible) == 1:
            return 0
        return visible.index(str(index)) if str(index) in visible else index


@dataclass(frozen=True)
class Pod:
    """Pod `number` of `count`, with `devices` devices, according to the variables in `shown`."""

    number: int
    count: int
    devices: int
    shown: str


def hints(env: Variables, rank: int, world_size: int) -> Hints:
    if "RANK_TABLE_FILE" not in env:
        return chief_hints(env)
    if chief := env.shown(*_CHIEF_NEEDS):
        raise ConfigError(f"Ascend takes RANK_TABLE_FILE or {chief}, not both. Unset one.")
    if env.keys() >= {"RANK", "LOCAL_RANK"} and ("MASTER_ADDR" in env or first_host(env)):
        return Hints()  # The table has nothing to add, and may not even be written yet.
    return _rank_table_hints(env, rank, world_size)


def chief_hints(env: Variables) -> Hints:
    """Without a rank table, the CM_CHIEF_ variables name the machine of rank 0."""
    if not (chief := env.shown(*_CHIEF_NEEDS)):
        return Hints()
    if missing := [name for name in _CHIEF_NEEDS if name not in env]:
        raise ConfigError(f"The environment has {chief}. Set {' and '.join(missing)} too.")
    env.number("CM_CHIEF_DEVICE")
    # HCCL itself listens on the chief's port.
    taken = env.number("CM_CHIEF_PORT", least=1, most=65535) in (DEFAULT_PORT, DEFAULT_PORT + 1)
    return Hints(address=env["CM_CHIEF_IP"], port=DEFAULT_PORT + 2 if taken else None)


def _rank_table_hints(env: Variables, rank: int, world_size: int) -> Hints:
    servers = read_rank_table(env)
    ranks = sorted(each for server in servers for each in server.devices)
    if ranks != list(range(world_size)):
        raise ConfigError(
            f"{env.shown('RANK_TABLE_FILE')} lists the ranks {ranks}, but "
            f"{env.shown(*env.size_names())} needs each of 0 to {world_size - 1} once. Use the "
            "table that was made for this job."
        )
    address = env.get("MASTER_ADDR") or (LOOPBACK if len(servers) == 1 else None)
    # A pod is not reached by the address of the machine that it runs on.
    address = address or servers[0].container_ip or first_host(env)
    own_server = next(server for server in servers if rank in server.devices)
    sees_one = len(env.listed("ASCEND_RT_VISIBLE_DEVICES")) == 1
    return Hints(
        local_rank=own_server.device_index(rank, env),
        local_world_size=None if sees_one else len(own_server.devices),
        address=address or _address_of(servers[0], env),
    )


def this_pod(env: Variables) -> Pod | None:
    """None outside such a pod, or once a launcher has given this process a rank of its own."""
    if "," in env.get("LOCAL_RANK", ""):  # MindCluster lists the devices of a PyTorch pod there.
        return _from_mindcluster(env, "RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")
    if env.keys() & {"RANK", "RANK_ID", "SLURM_PROCID"}:
        return None
    if env.keys() >= {"CM_RANK", "CM_LOCAL_WORKER"}:
        return _from_mindcluster(env, "CM_RANK", "CM_LOCAL_WORKER", "CM_WORKER_SIZE")
    number, count = env.number("VC_TASK_INDEX"), env.number("MA_NUM_HOSTS", least=1)
    if number is None or count is None or count == 1 or env.get("WORLD_SIZE") == "1":
        return None
    env.check_below("VC_TASK_INDEX", "MA_NUM_HOSTS")
    shown = env.shown("VC_TASK_INDEX", "MA_NUM_HOSTS", "MA_NUM_GPUS")
    return Pod(number, count, env.number("MA_NUM_GPUS") or 1, shown)


def first_host(env: Variables) -> str | None:
    """The name of a ModelArts job's first pod."""
    hosts = env.listed("VC_WORKER_HOSTS")
    return hosts[0] if hosts and "MA_NUM_HOSTS" in env else None


def read_rank_table(env: Variables) -> list[Server]:
    """The servers of `RANK_TABLE_FILE`, rank 0's first."""
    path, shown = Path(env["RANK_TABLE_FILE"]), env.shown("RANK_TABLE_FILE")
    try:
        # ModelArts names the folder.
        table = json.loads((path / "jobstart_hccl.json" if path.is_dir() else path).read_bytes())
        if (status := table.get("status", "completed")) == "completed":
            servers = _by_pod(table) if "group_list" in table else _by_server(table)
            return sorted((s for s in servers if s.devices), key=lambda s: min(s.devices))
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ConfigError(
            f"{shown} is not a readable rank table ({type(error).__name__}: {error}). It must be "
            "JSON with a server_list or a group_list. `xaccel run -n N` needs no table."
        ) from None
    raise ConfigError(
        f"{shown} is still being written: its status is {status!r}. Wait until that is "
        "'completed', or launch with `xaccel run -n N`, which needs no table."
    )


def rank_of_pod(env: Variables) -> int | None:
    """The rank that `RANK_ID` means if it is a pod's name, as it is with a `group_list`."""
    named = [
        sorted(server.devices)
        for server in read_rank_table(env)
        if server.pod_name == env["RANK_ID"]
    ]
    if not named:
        return None
    if len(named[0]) == 1:
        return named[0][0]
    index = env.number("ASCEND_DEVICE_ID", most=len(named[0]) - 1)
    if index is None:
        raise ConfigError(
            f"{env.shown('RANK_ID')} names a pod of {len(named[0])} devices. Give each of its "
            "processes an ASCEND_DEVICE_ID, or launch with `xaccel run -n N`."
        )
    return named[0][index]


def _address_of(server: Server, env: Variables) -> str:
    try:
        socket.getaddrinfo(server.host, None)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"{env.shown('RANK_TABLE_FILE')} calls the machine of rank 0 {server.host!r}, which is "
            "a label and no address. Set MASTER_ADDR, or give that server a host_ip."
        ) from None
    return server.host


def _by_server(table: Any) -> Iterator[Server]:
    for server in table["server_list"]:
        devices = {int(each["rank_id"]): int(each["device_id"]) for each in server["device"]}
        if len(devices) != len(server["device"]):
            raise ValueError("a rank_id is given twice")
        has_ip = server.get("host_ip") not in (None, "", "reserve")
        host = str(server["host_ip" if has_ip else "server_id"])
        yield Server(devices, host, server.get("container_ip"))


def _by_pod(table: Any) -> Iterator[Server]:
    """This template has no ranks. ModelArts counts them by the number that ends a pod's name."""
    first = 0
    for group in table["group_list"]:
        pods = group["instance_list"] or []
        if all(re.fullmatch(r".*-[0-9]+", pod["pod_name"]) for pod in pods):
            pods = sorted(pods, key=lambda pod: int(pod["pod_name"].rpartition("-")[2]))
        for pod in pods:
            devices = [int(each["device_id"]) for each in pod["devices"] or []]
            yield Server(dict(enumerate(devices, first)), pod["server_id"], None, pod["pod_name"])
            first += len(devices)


def _given_devices(env: Variables) -> set[int]:
    """The physical ids of the devices that this machine or container has, where that shows."""
    files = (re.fullmatch(r"davinci([0-9]+)", path.name) for path in _DEVICE_FILES.glob("davinci*"))
    if present := {int(match[1]) for match in files if match}:
        return present
    given: set[int] = set()
    for item in env.listed("ASCEND_VISIBLE_DEVICES"):  # As "4", "4-7", "Ascend910-4" or "npu-4".
        if match := re.fullmatch(r"(?:[A-Za-z]\w*-)?([0-9]{1,4})(?:-([0-9]{1,4}))?", item):
            given.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return given


def _from_mindcluster(env: Variables, pod: str, in_pod: str, in_job: str) -> Pod:
    number, devices = env.number(pod), env.number(in_pod, least=1)
    total, shown = env.number(in_job, least=1), env.shown(pod, "LOCAL_RANK", in_pod, in_job)
    if number is None or not devices or not total or total % devices or number * devices >= total:
        raise ConfigError(
            f"The environment has {shown}, which describes neither a process nor a pod of "
            f"MindCluster's. There, {pod} numbers the pod, {in_pod} counts its devices, and "
            f"{in_job} those of all pods. Leave them as the operator sets them, or unset them."
        )
    return Pod(number, total // devices, devices, shown)
