from xaccel.testing import conformance_tests

# On the real device, leave out simulate.
test_conformance = conformance_tests("torch-acme", simulate=True)
