"""The checks here run only in a process that is started with XACCEL_SIMULATE."""

import os

import pytest


@pytest.fixture(scope="session")
def name():
    import xaccel_sim

    xaccel_sim.install(os.environ["XACCEL_SIMULATE"])
    return os.environ["XACCEL_SIMULATE"]


@pytest.fixture
def device(name):
    import torch

    torch.manual_seed(0)
    kind = name.removeprefix("torch-").partition(":")[0]
    torch.get_device_module(kind).synchronize()
    return kind


@pytest.fixture
def module(device):
    import torch

    return torch.get_device_module(device)


@pytest.fixture
def only_on(name):
    def skip_unless(*names):
        if name not in names:
            pytest.skip(f"not a trait of {name}")

    return skip_unless
