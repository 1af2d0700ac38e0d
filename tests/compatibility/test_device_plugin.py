"""A device plugin that was written from a release's docs/writing-a-backend.md keeps working."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ON_TORCH = os.environ.get("XACCEL_BACKEND", "torch-cpu") == "torch-cpu"


def train_on(name, flag, folder):
    site = shutil.copytree(HERE / "fixtures" / "0.2.0" / "plugin", folder / "site")
    installed = site / "xaccel_zeta-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: xaccel-zeta\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[xaccel]\nxaccel_zeta = xaccel_zeta\n")
    environment = {key: value for key, value in os.environ.items() if key != "XACCEL_BACKEND"}
    paths = [str(site), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "xaccel", "run", "-n", "2", flag, name]
    command += [HERE / "device_plugin_run.py", name]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )


@pytest.mark.skipif(not ON_TORCH, reason="it needs torch")
def test_every_override_of_a_simulated_torch_device_takes_effect(tmp_path):
    done = train_on("torch-zeta", "--simulate", tmp_path)
    assert (done.returncode, done.stdout.count("The plugin works.")) == (0, 2), done.stderr


@pytest.mark.skipif(ON_TORCH, reason="it needs TensorFlow")
def test_a_tensorflow_device_trains_over_its_own_collectives(tmp_path):
    done = train_on("tf-zeta", "--backend", tmp_path)
    assert (done.returncode, done.stdout.count("The plugin works.")) == (0, 2), done.stderr
