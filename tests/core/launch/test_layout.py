import socket

import pytest

from xaccel.errors import ConfigError
from xaccel.launch import layout
from xaccel.launch.layout import Layout, plan

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "3",
    "SLURM_PROCID": "2",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "1(x3)",
    "SLURM_STEP_NODELIST": "n[4-6]",
    "MASTER_PORT": "1234",
}


def test_one_machine_meets_on_loopback_at_two_free_ports():
    planned = plan({"MASTER_ADDR": "stale"}, 2)
    assert planned == Layout(2, 1, 0, "127.0.0.1", planned.port)
    for port in (planned.port, planned.port + 1):
        socket.create_server(("127.0.0.1", port)).close()


def test_ranks_are_numbered_machine_by_machine():
    planned = plan({}, 4, machines=3, machine=2, address="head")
    assert list(planned.ranks) == [8, 9, 10, 11]
    assert planned.variables(9) == {
        "RANK": "9",
        "WORLD_SIZE": "12",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "GROUP_RANK": "2",
        "MASTER_ADDR": "head",
        "MASTER_PORT": "29500",
    }
    assert "GLOO_SOCKET_IFNAME" not in planned.environment({})


def test_an_empty_job_key_is_replaced_on_one_machine():
    assert len(plan({}, 2).environment({"XACCEL_JOB_KEY": ""})["XACCEL_JOB_KEY"]) == 64


def test_under_srun_each_task_is_a_machine():
    assert plan(SRUN, 8) == plan(SRUN, 8, machines=3) == Layout(8, 3, 2, "n4", 1234)
    assert plan(SRUN, 8, machines=1).machines == 1


def test_ascends_variables_for_the_whole_job_may_be_exported_beforehand():
    assert plan({"RANK_SIZE": "2"}, 2).processes == 2


@pytest.mark.parametrize(("processes", "threads"), [(1, None), (3, "5"), (32, "1")])
def test_the_cores_are_shared_out(monkeypatch, processes, threads):
    monkeypatch.setattr(layout, "usable_cores", lambda: 16)
    defaults = plan({}, processes).environment({})
    assert defaults.get("OMP_NUM_THREADS") == defaults.get("TF_NUM_INTRAOP_THREADS") == threads


def test_a_containers_quota_limits_the_cores(tmp_path):
    quota = tmp_path / "cpu.max"
    unlimited = layout.usable_cores(quota)
    quota.write_text("max 100000\n")
    assert layout.usable_cores(quota) == unlimited
    quota.write_text("50000 100000\n")
    assert layout.usable_cores(quota) == 1


@pytest.mark.parametrize(
    ("environ", "settings", "message"),
    [
        ({}, {"processes": 0}, "-n must be"),
        ({}, {"machines": 0}, "--nnodes must be"),
        ({}, {"machines": 2, "address": "head"}, "needs --node-rank"),
        ({}, {"machines": 2, "machine": 1}, "--master-addr"),
        ({}, {"machine": 1}, "--node-rank 1 must be below --nnodes"),
        ({}, {"port": 65535}, "--master-port must be"),
        ({"RANK_SIZE": "8"}, {}, "WORLD_SIZE=2, RANK_SIZE=8"),
        ({"ASCEND_DEVICE_ID": "0"}, {}, "LOCAL_RANK=1, ASCEND_DEVICE_ID=0"),
        ({**SRUN, "SLURM_STEP_TASKS_PER_NODE": "3", "SLURM_NODEID": "0"}, {}, "one per machine"),
    ],
)
def test_bad_settings_are_refused(environ, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan(environ, **{"processes": 2, **settings})


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ConfigError, match="use"):
        plan({}, 2, port=server.getsockname()[1])
