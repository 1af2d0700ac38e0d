"""Runs the checks in on_device/ and on_ranks.py, in processes that have a simulated device."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["torch-npu", "torch-npu:saturating", "torch-cuda", "torch-acme"])
def test_the_device_behaves_like_hardware(python, name):
    folder = HERE / "on_device"
    options = ["-q", "-p", "no:cacheprovider", "-o", "python_files=check_*.py"]
    result = python("-m", "pytest", folder, f"--confcutdir={folder}", *options, simulating=name)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "ranks"), [("torch-npu", 3), ("torch-cuda", 2), ("torch-acme", 2)]
)
def test_collectives_behave_like_the_vendors(python, tmp_path, name, ranks):
    script = HERE / "on_ranks.py"
    result = python(script, ranks, tmp_path / "store", simulating=name, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("every check passed") == ranks
