import pytest

import xaccel


@pytest.fixture
def backend():
    backend = xaccel.get_backend("torch-cpu")
    backend.seed(0)
    return backend
