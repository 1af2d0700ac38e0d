"""The conformance suite, on the backend that XACCEL_SIMULATE or XACCEL_BACKEND names."""

import os

from xaccel.testing import conformance_tests

SIMULATED = os.environ.get("XACCEL_SIMULATE")

test_conformance = conformance_tests(
    SIMULATED or os.environ.get("XACCEL_BACKEND", "torch-cpu"), simulate=bool(SIMULATED)
)
