"""The variables that real schedulers set, for `python script.py` and for `xaccel run -n N`.

Slurm's follow src/common/env.c and gres_common.c, at 23.02.8 and 26.05.3. MindCluster's follow
its operator's env.go and ranktable/. ModelArts' and the rank tables' follow Huawei's manuals.
"""

import json
import socket

import pytest

from xaccel.distributed import ascend
from xaccel.distributed.cluster import Cluster
from xaccel.errors import ConfigError
from xaccel.launch.layout import Layout, plan


def servers(*rows):
    """Template 1. A row is a server's fields, and the physical ids of its devices."""
    ranks = iter(range(100))
    listed = [
        {**fields, "device": [{"device_id": str(d), "rank_id": str(next(ranks))} for d in devices]}
        for fields, devices in rows
    ]
    return {"status": "completed", "version": "1.0", "server_list": listed}


def groups(*rows):
    """Template 2. A row is a pod's name, its machine, and the physical ids of its devices."""
    pods = [
        {"pod_name": name, "server_id": host, "devices": [{"device_id": str(d)} for d in devices]}
        for name, host, devices in rows
    ]
    return {"status": "completed", "group_count": "1", "group_list": [{"instance_list": pods}]}


TABLES = {
    "one": servers(({"server_id": "node_0"}, [4, 5, 6, 7])),
    "labels": servers(({"server_id": "node_0"}, [0, 1]), ({"server_id": "node_1"}, [0, 1])),
    "names": servers(({"server_id": "head"}, [0, 1]), ({"server_id": "other"}, [0, 1])),
    "host_ip": servers(
        ({"server_id": "node_0", "host_ip": "192.0.2.1"}, [0, 1]),
        ({"server_id": "node_1", "host_ip": "192.0.2.2"}, [0, 1]),
    ),
    "mindcluster": servers(
        ({"server_id": "uid0", "host_ip": "192.0.2.1", "container_ip": "198.51.100.7"}, [2, 3]),
        ({"server_id": "uid1", "host_ip": "192.0.2.1", "container_ip": "198.51.100.8"}, [6, 7]),
    ),
    "jobstart_hccl.json": groups(("j-10", "192.0.2.2", [4, 5]), ("j-9", "192.0.2.1", [2, 3])),
    "pod_each": groups(("tf-b", "192.0.2.1", [0]), ("tf-a", "192.0.2.1", [1])),
    "unfinished": {"status": "initializing"},
    "version2": {"status": "completed", "version": "2.0", "rank_list": [{"rank_id": 0}]},
}


@pytest.fixture
def variables(tmp_path, monkeypatch):
    """Parses NAME=value words, on a machine without NPUs where only `head` has an address."""

    def resolve(host, _):
        if host != "head" and not host.startswith("192.0.2."):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")

    for name, table in TABLES.items():
        (tmp_path / name).write_text(json.dumps(table))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(ascend, "_DEVICE_FILES", tmp_path)
    return lambda text: dict(word.split("=", 1) for word in text.split())


STEP = (
    "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[1-2] SLURM_JOB_NODELIST=gpu[1-2] "
    "SLURM_NODEID=1 SLURM_GPUS_ON_NODE=4 MASTER_PORT=1234"
)
TASK = (
    f"{STEP} SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2) "
    "SLURM_PROCID=7 SLURM_LOCALID=3"
)
NODE = (
    f"{STEP} SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) "
    "SLURM_PROCID=1 SLURM_LOCALID=0 CUDA_VISIBLE_DEVICES=0,1,2,3"
)
SEES = "CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("more", "device", "needed"),
    [
        pytest.param(f"{SEES}=0,1,2,3", 3, 4, id="--gpus-per-node=4"),
        pytest.param(f"SLURM_GPUS_PER_TASK=1 {SEES}=3", 0, None, id="23.02 --gpus-per-task=1"),
        pytest.param(
            f"SLURM_TRES_PER_TASK=cpu=8,gres/gpu=1 {SEES}=0", 0, None, id="26.05, cgroups"
        ),
        pytest.param(f"SLURM_NTASKS_PER_GPU=1 {SEES}=3", 0, None, id="--ntasks-per-gpu=1"),
        pytest.param(f"SLURM_GPU_BIND=single:1 {SEES}=3", 0, None, id="23.02 --gpu-bind"),
        pytest.param(f"{SEES}=GPU-5e2f", 0, None, id="srun --gpu-bind, by UUID"),
        pytest.param(f"SLURM_GPUS_ON_NODE=8 {SEES}=6,7", 1, None, id="--gpus-per-task=2"),
        pytest.param(f"SLURM_GPUS_PER_TASK=1 {SEES}=0,1,2,3", 3, 4, id="--gpu-bind=none"),
        pytest.param("SLURM_GPUS_ON_NODE= ASCEND_RT_VISIBLE_DEVICES=3", 0, None, id="a wrapper"),
        # Tasks that would share a device: the backend refuses, as it sees fewer than are needed.
        pytest.param(f"SLURM_GPUS_ON_NODE=1 {SEES}=0", 3, 4, id="--gpus-per-node=1"),
        pytest.param(f"SLURM_GPUS_ON_NODE=2 {SEES}=1", 3, 4, id="--ntasks-per-gpu=2"),
    ],
)
def test_a_task_of_srun_takes_a_device_of_its_own(variables, more, device, needed):
    found = Cluster.from_environment(variables(f"{TASK} {more}"))
    assert found == Cluster(7, 8, device, needed, "gpu1", 1234)


TORCH_POD = (
    "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 LOCAL_RANK=0,1 MASTER_ADDR=192.0.2.9 MASTER_PORT=2222 "
    "ASCEND_VISIBLE_DEVICES=Ascend910-6,Ascend910-7"
)
TF_POD = (
    "CM_RANK=1 CM_WORKER_SIZE=4 CM_LOCAL_WORKER=2 CM_CHIEF_IP=192.0.2.9 CM_CHIEF_PORT=2222 "
    "CM_CHIEF_DEVICE=0 CM_WORKER_IP=198.51.100.8"
)
MODELARTS = (
    "MA_NUM_HOSTS=2 MA_NUM_GPUS=2 VC_TASK_INDEX=1 VC_WORKER_NUM=2 RANK_TABLE_FILE=. "
    "VC_WORKER_HOSTS=j-worker-0.j,j-worker-1.j"
)
LAST = "RANK_ID=3 RANK_SIZE=4 RANK_TABLE_FILE"
TORCHRUN = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head RANK_TABLE_FILE"

PROCESSES = {
    "MindCluster, torch, one device a pod": (
        f"{TORCH_POD} WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 LOCAL_RANK=0",
        (1, 2, 0, 1, "192.0.2.9", 2222),
    ),
    "MindCluster, TensorFlow, one device a pod": (
        f"{TF_POD} CM_WORKER_SIZE=2 CM_LOCAL_WORKER=1",
        (1, 2, 0, 1, "192.0.2.9", 29500),
    ),
    "MindCluster, TensorFlow, a start script": (
        f"{TF_POD} RANK_ID=3 ASCEND_DEVICE_ID=1",
        (3, 4, 1, None, "192.0.2.9", 29500),
    ),
    "MindCluster's table": (f"{LAST}=mindcluster", (3, 4, 1, 2, "198.51.100.7", 29500)),
    "ModelArts, one node": (f"{MODELARTS} MA_NUM_HOSTS=1 VC_TASK_INDEX=0", (0, 1, 0)),
    "ModelArts, alone on purpose": (f"{MODELARTS} WORLD_SIZE=1", (0, 1, 0)),
    "ModelArts, one device a node": (
        f"{MODELARTS} MA_NUM_GPUS=1 RANK_TABLE_FILE=unfinished",
        (1, 2, 0, 1, "j-worker-0.j", 29500),
    ),
    "ModelArts, Ascend-Powered-Engine": (
        f"{MODELARTS} {LAST}=labels ASCEND_DEVICE_ID=1",
        (3, 4, 1, 2, "j-worker-0.j", 29500),
    ),
    "template 1, a machine": (f"{LAST}=one", (3, 4, 7, 4, "127.0.0.1", 29500)),
    **{
        f"template 1, a container given {given}": (
            f"{LAST}=one ASCEND_VISIBLE_DEVICES={given}",
            (3, 4, index, 4, "127.0.0.1", 29500),
        )
        for given, index in {"7,4,5,6": 3, "2,4-7": 4, "npu-4,npu-5,Ascend910-6,npu-7": 3}.items()
    },
    "template 1, a container with a choice among its devices": (
        f"{LAST}=one ASCEND_VISIBLE_DEVICES=2-7 ASCEND_RT_VISIBLE_DEVICES=2,3,4,5",
        (3, 4, 3, 4, "127.0.0.1", 29500),
    ),
    "template 1, host_ip": (f"{LAST}=host_ip", (3, 4, 1, 2, "192.0.2.1", 29500)),
    "template 1, host names": (f"{LAST}=names", (3, 4, 1, 2, "head", 29500)),
    "template 1, labels": (f"{LAST}=labels MASTER_ADDR=head", (3, 4, 1, 2, "head", 29500)),
    "template 2, by its folder": (f"{LAST}=.", (3, 4, 1, 2, "192.0.2.1", 29500)),
    "template 2, by a pod's name and a device": (
        f"{LAST}=. RANK_ID=j-10 ASCEND_DEVICE_ID=0",
        (2, 4, 0, 2, "192.0.2.1", 29500),
    ),
    "template 2, by a pod's name": (
        "RANK_ID=tf-a RANK_SIZE=2 RANK_TABLE_FILE=pod_each ASCEND_DEVICE_ID=1",
        (1, 2, 1, 1, "192.0.2.1", 29500),
    ),
    **{
        f"torchrun beside the table {name}": (f"{TORCHRUN}={name}", (3, 4, 1, 2, "head", 29500))
        for name in ("labels", "unfinished", "version2", "missing", ".")
    },
}


@pytest.mark.parametrize("case", PROCESSES)
def test_a_script_finds_its_place(variables, case):
    text, place = PROCESSES[case]
    assert Cluster.from_environment(variables(text)) == Cluster(*place)


@pytest.mark.parametrize(("present", "index"), [(range(4, 8), 3), (range(8), 7)])
def test_the_device_files_count_for_more_than_what_a_container_was_promised(
    variables, tmp_path, present, index
):
    for name in ("_manager", *present):
        (tmp_path / f"davinci{name}").touch()
    found = Cluster.from_environment(variables(f"{LAST}=one ASCEND_VISIBLE_DEVICES=2-7"))
    assert found.local_rank == index


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (TORCH_POD, "LOCAL_RANK=0,1.*`xaccel run -n 2` in every pod"),
        (TF_POD, "CM_LOCAL_WORKER=2.*`xaccel run -n 2` in every pod"),
        (MODELARTS, "MA_NUM_GPUS=2.*`xaccel run -n 2` in every pod"),
        (f"{MODELARTS} VC_TASK_INDEX=2", "VC_TASK_INDEX=2 must be below MA_NUM_HOSTS=2"),
        (f"{TORCH_POD} RANK=2", "neither a process nor a pod"),
        (f"{TORCH_POD} WORLD_SIZE=5", "neither a process nor a pod"),
        ("LOCAL_RANK=0,1", "neither a process nor a pod"),
        (f"{LAST}=labels", "'node_0', which is a label.*Set MASTER_ADDR"),
        (f"{LAST}=unfinished", "'initializing'. Wait"),
        (f"{LAST}=version2", "not a readable rank table.*xaccel run"),
        (f"{LAST}=. RANK_ID=j-10", "a pod of 2 devices.*ASCEND_DEVICE_ID"),
        (f"{LAST}=. RANK_ID=j-11", "RANK_ID.*'j-11'"),
    ],
)
def test_a_script_that_cannot_know_its_place_is_told_the_remedy(variables, text, remedy):
    with pytest.raises(ConfigError, match=remedy):
        Cluster.from_environment(variables(text))


LAUNCHERS = {
    "Slurm 23.02": (f"{NODE} SLURM_GPUS_PER_TASK=4", 4, "gpu1", 1234),
    "Slurm 26.05": (f"{NODE} SLURM_TRES_PER_TASK=gres/gpu=4", 4, "gpu1", 1234),
    "MindCluster, torch": (TORCH_POD, 2, "192.0.2.9", 2222),
    "MindCluster, torch, fewer than the devices": (TORCH_POD, 1, "192.0.2.9", 2222),
    "MindCluster, torch, a table": (
        f"{TORCH_POD} RANK_TABLE_FILE=mindcluster",
        2,
        "192.0.2.9",
        2222,
    ),
    "MindCluster, TensorFlow": (TF_POD, 2, "192.0.2.9", 29500),
    "MindCluster, HCCL on our port": (f"{TF_POD} CM_CHIEF_PORT=29500", 2, "192.0.2.9", 29502),
    "ModelArts": (f"{MODELARTS} RANK_SIZE=4", 2, "j-worker-0.j", 29500),
    "ModelArts, early": (f"{MODELARTS} RANK_TABLE_FILE=unfinished", 2, "j-worker-0.j", 29500),
}


@pytest.mark.parametrize("case", LAUNCHERS)
def test_a_launcher_finds_its_machine_and_its_ranks_find_their_places(variables, caplog, case):
    text, n, address, port = LAUNCHERS[case]
    environ = variables(text)
    layout = plan(environ, n)
    assert layout == plan(environ, n, machines=2) == Layout(n, 2, 1, address, port)
    last = Cluster.from_environment({**environ, **layout.variables(2 * n - 1)})
    assert last == Cluster(2 * n - 1, 2 * n, n - 1, n, address, port)
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        f"{TORCH_POD} RANK=0 WORLD_SIZE=2",
        f"{TF_POD} CM_RANK=0 CM_WORKER_SIZE=2",
        f"{MODELARTS} MA_NUM_HOSTS=1 VC_TASK_INDEX=0 RANK_TABLE_FILE=unfinished",
    ],
)
def test_a_launcher_in_a_jobs_only_pod_stays_on_loopback(variables, text):
    layout = plan(variables(text), 2)
    assert layout == Layout(2, 1, 0, "127.0.0.1", layout.port)


@pytest.mark.parametrize(
    ("text", "n", "remedy"),
    [
        (f"{TASK} {SEES}=0", 4, "--ntasks-per-node=1"),
        (TF_POD, 1, "pass -n 2"),
        (f"{MODELARTS} {LAST}=labels ASCEND_DEVICE_ID=1", 2, "leave out -n"),
        ("RANK_TABLE_FILE=host_ip", 2, "lists 2 machines. Pass --nnodes 2"),
        ("RANK_TABLE_FILE=.", 2, "lists 2 machines. Pass --nnodes 2"),
    ],
)
def test_a_launcher_that_would_start_the_wrong_job_is_told_the_remedy(variables, text, n, remedy):
    with pytest.raises(ConfigError, match=remedy):
        plan(variables(text), n)


def test_a_launcher_warns_of_a_table_that_is_for_another_job(variables, caplog):
    plan(variables("RANK_TABLE_FILE=labels"), 2, machines=2, machine=1, address="head")
    assert not caplog.text
    plan(variables("RANK_TABLE_FILE=labels"), 2, machines=1)
    assert "lists 4 ranks, but this job has 2" in caplog.text
