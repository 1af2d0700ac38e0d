"""The command with which `xaccel run` would start torchrun. Nothing is started or connected."""

import errno
import os
import socket
from unittest import mock

import pytest

from xaccel.cli import main
from xaccel.launch import launcher, torchrun

ENDPOINT, OWN_ADDRESS = "192.0.2.1", "198.51.100.7"


@pytest.fixture
def launch(monkeypatch):
    """Returns the machine's layout and torchrun's arguments. It can bind `addresses` alone."""

    def launch(*options, environ=(), addresses=(OWN_ADDRESS,)):
        def resolve(host, port, *_):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]

        def listen(address, **_):
            if address[0] not in addresses:
                raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
            return mock.Mock()

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(socket, "create_server", listen)
        monkeypatch.setattr(torchrun, "free_endpoint", lambda cluster: (OWN_ADDRESS, 1))
        monkeypatch.setattr(torchrun, "is_installed", lambda: True)
        monkeypatch.setattr("xaccel.launch.layout._is_free", lambda port: True)
        with (
            mock.patch.dict(os.environ, environ, clear=True),
            mock.patch.object(launcher, "run", return_value=launcher.Ending(0)) as started,
        ):
            assert main(["run", *options, "-m", "train"]) == 0
        layout = started.call_args.args[1]
        return layout, torchrun.command(layout, "control")

    return launch


@pytest.mark.parametrize("nodes", [2, 3, 4])
def test_a_range_of_machines_takes_the_nodes_that_slurm_gave(launch, nodes):
    srun = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": str(nodes),
        "SLURM_PROCID": "1",
        "SLURM_NODEID": "1",
        "SLURM_STEP_TASKS_PER_NODE": f"1(x{nodes})",
        "SLURM_STEP_NODELIST": f"n[1-{nodes}]",
    }
    layout, command = launch("-n", "8", "--nnodes", "2:4", environ=srun)
    assert (layout.machines, layout.machine, layout.address) == (nodes, 1, "n1")
    assert {f"--nnodes=2:{nodes}", "--max-restarts=3"} <= set(command)


@pytest.mark.parametrize(
    ("addresses", "advertised"),
    [([OWN_ADDRESS, ENDPOINT], ENDPOINT), ([OWN_ADDRESS], OWN_ADDRESS)],
    ids=["its own", "forwarded"],
)
def test_machine_0_advertises_the_endpoint_unless_it_is_only_forwarded(
    launch, addresses, advertised
):
    options = ["--nnodes", "1:2", "--rdzv-endpoint", f"{ENDPOINT}:29400", "--node-rank", "0"]
    _, command = launch(*options, addresses=addresses)
    assert {f"--local-addr={advertised}", f"--rdzv-endpoint={ENDPOINT}:29400"} <= set(command)
    assert any(word.endswith("is_host=1") for word in command)
