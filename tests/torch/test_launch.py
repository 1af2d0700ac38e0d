"""`xaccel run` through torch.distributed.run, with real collectives.

Workers inherit the launcher's pipes, so `communicate` returns only once none of them is left.
"""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from xaccel.launch.layout import free_port

PREAMBLE = """
import os, signal, sys, time
import xaccel
backend = xaccel.get_backend("torch-cpu")
"""
TOTAL = "print(backend.rank, backend.local_rank, int(backend.all_reduce(backend.rank + 1)))\n"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(source, *words, **variables):
        script = tmp_path / f"train{len(started)}.py"
        script.write_text(PREAMBLE + textwrap.dedent(source))
        ours = {name: value for name, value in os.environ.items() if not name.startswith("XACCEL_")}
        process = subprocess.Popen(
            [sys.executable, *map(str, words), script],
            env={**ours, **variables},
            cwd=tmp_path,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


RUN = ("-m", "xaccel", "run")


def lines_of(*processes):
    outputs = [process.communicate(timeout=240) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return sorted(line for out, _ in outputs for line in out.splitlines())


def test_two_launchers_make_one_job_through_torchrun(start):
    source = TOTAL + "assert 'TORCHELASTIC_RUN_ID' in os.environ\n"
    source += "assert 'TORCH_DEVICE_BACKEND_AUTOLOAD' not in os.environ"
    options = ("-n", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    launchers = [start(source, *RUN, *options, "--node-rank", machine) for machine in (0, 1)]
    assert lines_of(*launchers) == ["0 0 10", "1 1 10", "2 0 10", "3 1 10"]


def test_slurms_and_ascends_variables_need_no_launcher(start, tmp_path):
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in (0, 1)]
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"server_list": [{"server_id": "a", "device": devices}]}))
    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "0"}
    ascend = {"RANK_ID": "1", "RANK_SIZE": "2", "RANK_TABLE_FILE": str(table)}
    shared = {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    first = start(TOTAL, **slurm, **shared, SLURM_STEP_NODELIST="localhost")
    assert lines_of(first, start(TOTAL, **ascend, **shared)) == ["0 0 3", "1 1 3"]


@pytest.mark.parametrize(
    ("failure", "status", "last_words"),
    [
        ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "it was killed by SIGKILL"),
    ],
)
def test_the_rank_that_fails_during_a_reduction_is_the_cause(start, failure, status, last_words):
    source = f"""
        signal.signal(signal.SIGTERM, lambda *_: None)
        backend.barrier()
        if backend.rank == 1:
            {failure}
        backend.all_reduce(1.0)
    """
    process = start(source, *RUN, "-n", 3)
    _, err = process.communicate(timeout=240)
    assert process.returncode == status
    assert "rank 1 failed first" in err
    assert last_words in err.splitlines()[-1]
    assert "by peer" not in err


def test_sigterm_saves_a_checkpoint_on_the_way_out(start, tmp_path):
    source = """
        import torch
        class Announce(xaccel.Callback):
            def on_update(self, runner):
                if runner.updates == 2:
                    backend.print("training")
        model = torch.nn.Linear(1, 1)
        optimizer = backend.optimizers.create("sgd", model, lr=0.01)
        runner = backend.runner(model, optimizer, loss="mse", callbacks=[Announce()])
        loader = backend.loader((torch.ones(10**6, 1), torch.ones(10**6, 1)), batch_size=1)
        runner.fit(loader, epochs=1, checkpoints=xaccel.Checkpoints("run"))
    """
    process = start(source, *RUN, "-n", 2)
    assert process.stdout.readline() == "training\n"
    process.terminate()
    _, err = process.communicate(timeout=240)
    assert process.returncode == 143, err
    assert list((tmp_path / "run").rglob("*.safetensors"))


def test_a_killed_launcher_takes_torchrun_and_the_workers_with_it(start):
    process = start("backend.barrier()\nbackend.print('ready')\ntime.sleep(600)", *RUN, "-n", 2)
    assert process.stdout.readline() == "ready\n"
    process.kill()
    process.communicate(timeout=120)
    assert process.returncode == -signal.SIGKILL


def test_doctor_finds_torch_and_its_version():
    import torch

    listed = subprocess.check_output([sys.executable, "-m", "xaccel", "doctor", "--json"])
    cpu = next(found for found in json.loads(listed) if found["name"] == "torch-cpu")
    assert cpu["available"]
    assert cpu["versions"]["torch"] == torch.__version__
