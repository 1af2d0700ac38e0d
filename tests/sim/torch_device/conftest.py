import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def torch_build():
    torch = pytest.importorskip("torch")
    from xaccel_sim.torch_device import TESTED_VERSIONS

    if not torch.__version__.startswith(tuple(f"{version}." for version in TESTED_VERSIONS)):
        pytest.skip(f"the simulator is not tested with torch {torch.__version__}")
    return "cuda" if torch._C._has_cuda else "cpu"


@pytest.fixture
def python(torch_build):
    """Run a fresh interpreter, since a simulated device cannot be taken out of a process."""

    def run(*arguments, simulating=None, **variables):
        if simulating == "torch-cuda" and torch_build != "cpu":
            pytest.skip("simulated cuda needs a CPU build of torch")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XACCEL_", "KERAS_")) and not name.endswith("VISIBLE_DEVICES")
        }
        environment = {**inherited, "OMP_NUM_THREADS": "1", **variables}
        if simulating:
            environment["XACCEL_SIMULATE"] = simulating
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    return run
