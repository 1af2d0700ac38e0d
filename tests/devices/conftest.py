"""These tests run once for each simulated device, which XACCEL_SIMULATE names."""

import os
import subprocess
import sys

import pytest

import xaccel
import xaccel_sim

SIMULATED = os.environ.get("XACCEL_SIMULATE", "")


@pytest.fixture(scope="session")
def simulated():
    if not SIMULATED.startswith("torch-"):
        pytest.skip("XACCEL_SIMULATE names no torch device")
    try:
        xaccel_sim.install(SIMULATED)
    except xaccel.BackendUnavailableError as error:
        if "needs a CPU build" not in str(error):
            raise
        pytest.skip(str(error))
    return SIMULATED


@pytest.fixture(autouse=True)
def backend(simulated):
    backend = xaccel.get_backend()
    backend.seed(0)
    backend.end_gradients()
    return backend


@pytest.fixture
def npu(backend):
    if backend.name != "torch-npu":
        pytest.skip("only for an NPU")
    return backend


@pytest.fixture
def cuda(backend):
    if backend.name != "torch-cuda":
        pytest.skip("only for a GPU")
    return backend


@pytest.fixture(params=["vendor", "apex"])
def implementation(request, backend):
    if (backend.name, request.param) == ("torch-cuda", "vendor"):
        pytest.skip("torch_npu.optim is only for an NPU")
    return request.param


@pytest.fixture
def python():
    """Runs Python with these arguments and further variables, and returns the finished process."""

    def run(*arguments, status=0, **variables):
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert bool(result.returncode) == bool(status), result.stdout + result.stderr
        return result

    return run
