"""Real processes, killed while they save."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

SCRIPT = str(Path(__file__).parent / "scripts" / "killed.py")


def final_weights(folder):
    return load_file(max(folder.glob("checkpoint-*")) / "model.safetensors")


def assert_identical(one, other):
    torch.testing.assert_close(final_weights(one), final_weights(other), rtol=0, atol=0)


def test_kills_at_many_points_of_a_save_always_resume_to_the_unbroken_weights(tmp_path):
    draw = random.Random(0)
    points = [str(draw.randrange(1, 45)) for _ in range(40)]
    done = subprocess.run(
        [sys.executable, SCRIPT, "series", tmp_path, *points], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("killed") >= 25
    runs = list(tmp_path.glob("run-*"))
    assert len(runs) >= 3
    for run in runs:
        assert_identical(run, tmp_path / "unbroken")


def test_two_ranks_killed_in_the_second_save_continue_from_the_first(tmp_path):
    def launch(*arguments):
        command = [sys.executable, "-m", "xaccel", "run", "-n", "2", SCRIPT, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert launch("second-save", tmp_path / "broken").returncode != 0
    assert [path.name[-8:] for path in tmp_path.glob("broken/checkpoint-*")] == ["update-1"]
    done = launch("finish", tmp_path / "broken", tmp_path / "unbroken")
    assert done.returncode == 0, done.stderr
    assert_identical(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="Workers need Linux to outlast it.")
@pytest.mark.parametrize("loader", ["ours", "plain"])
def test_sigterm_to_every_process_saves_although_the_loader_has_workers(tmp_path, loader):
    command = [sys.executable, SCRIPT, loader, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            assert child.stdout.readline() == b"training\n"
            os.killpg(child.pid, signal.SIGTERM)
            assert child.wait(120) == 143
        finally:
            child.kill()
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_a_process_with_fork_server_workers_exits():
    script = """
import torch, xaccel
options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "forkserver"}
loader = torch.utils.data.DataLoader(torch.ones(2), **options)
print(xaccel.get_backend("torch-cpu").runner(torch.nn.Identity()).predict(loader))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"[1. 1.]\n"
