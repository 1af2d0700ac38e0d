"""Continues the checkpoints that releases wrote, on the backend that XACCEL_BACKEND names."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BACKEND = os.environ.get("XACCEL_BACKEND", "torch-cpu")


def continues_here(name):
    if name in ("keras-torch", "keras-tf", "keras-tf26"):
        return True
    if BACKEND == "torch-cpu":
        return not name.startswith("keras-tf")
    return name.startswith("keras-tf26-" if version("keras").startswith("2.") else "keras-tf-")


def launches():
    for folder in sorted(HERE.glob("fixtures/*/checkpoints")):
        names = sorted(filter(continues_here, (path.stem for path in folder.glob("*.json"))))
        for processes in (1, 2):
            mine = [name for name in names if name.startswith("two-ranks") == (processes == 2)]
            if mine:
                yield pytest.param(folder, processes, mine, id=f"{folder.parent.name}-{processes}")


@pytest.mark.parametrize(("folder", "processes", "names"), list(launches()))
def test_a_released_checkpoint_continues_to_the_unbroken_runs_weights(
    folder, processes, names, tmp_path
):
    folder = shutil.copytree(folder, tmp_path / "checkpoints")
    launch = [sys.executable, "-m", "xaccel", "run", "--backend", BACKEND, "-n", str(processes)]
    command = [*launch, HERE / "runs.py", "continue", folder, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("is done") == len(names) * processes
    for notice in ("starts afresh", "is dropped", "has changed"):
        assert notice not in done.stderr


@pytest.mark.skipif(BACKEND != "torch-cpu", reason="the example's model is torch's")
def test_the_digits_example_resumes_on_two_simulated_npus(tmp_path):
    release = HERE / "fixtures" / "0.2.0"
    for precision in ("fp32", "auto"):
        shutil.copytree(release / "digits", tmp_path / precision)
    launch = [sys.executable, "-m", "xaccel", "run", "--simulate", "torch-npu", "-n", "2"]
    command = [*launch, HERE / "digits_run.py", release / "examples" / "digits.py", tmp_path]
    environment = {key: value for key, value in os.environ.items() if key != "XACCEL_BACKEND"}
    done = subprocess.run(
        [*command, "fp32", "auto"], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr

    unbroken = json.loads((release / "digits.json").read_text())
    for precision, tolerance in (("fp32", 1e-4), ("auto", 1e-2)):  # On an NPU, "auto" is bf16.
        resumed = json.loads((tmp_path / f"{precision}.json").read_text())
        assert resumed["device"] == "npu:0"
        assert resumed["samples"] == [1437] * 10
        # It stopped in its fifth epoch. Only a checkpoint has the CPU's very losses before that.
        assert resumed["losses"][:4] == unbroken["losses"][:4]
        assert resumed["losses"] == pytest.approx(unbroken["losses"], abs=tolerance)
        assert resumed["valid loss"] == pytest.approx(unbroken["valid loss"], abs=tolerance)
