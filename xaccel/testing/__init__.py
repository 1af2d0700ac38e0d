"""The conformance suite: one body of contract tests for every backend.

`xaccel check NAME` runs it. So does a plugin's own pytest run:

    from xaccel.testing import conformance_tests

    test_conformance = conformance_tests("torch-acme", simulate=True)
"""

from xaccel.testing.kit import Kit
from xaccel.testing.suite import conformance_tests

__all__ = ["Kit", "conformance_tests"]
