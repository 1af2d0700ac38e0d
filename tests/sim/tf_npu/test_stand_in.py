import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import xaccel
from xaccel_sim import tf_npu

SUPPORTED = tf.__version__.startswith("2.6.")


@pytest.fixture(scope="module")
def ranks():
    if not SUPPORTED:
        pytest.skip("Ascend's adapter needs TensorFlow 2.6")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    command = [sys.executable, str(Path(__file__).with_name("traps.py"))]
    children = [subprocess.Popen([*command, n, port], stdout=subprocess.PIPE) for n in "01"]
    try:
        return [json.loads(child.communicate(timeout=300)[0]) for child in children]
    finally:
        for child in children:
            child.kill()


def test_another_tensorflow_is_refused(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.16.1")
    with pytest.raises(xaccel.BackendUnavailableError, match=r"2\.16\.1.*tensorflow==2\.6\.5"):
        tf_npu.install(saturating=False)


@pytest.mark.parametrize(
    ("trap", "error"),
    [
        ("unknown option", "ValueError"),
        ("wrong value", "ValueError"),
        ("both sizes", "ValueError"),
        ("no rendezvous", "RuntimeError"),
        ("both rendezvous", "RuntimeError"),
        ("other device", "existed instance"),
        ("early variable", "Could not find variable"),
        ("early XLA", "no XLA"),
        ("float64", "no float64"),
        ("unordered status", "control_dependencies"),
        ("int64", "does not take int64"),
        ("shapes differ", "would hang"),
        ("one recompiles", "would hang"),
        ("indivisible", "divisible"),
    ],
)
def test_what_the_adapter_refuses_or_hangs_on_is_an_error(ranks, trap, error):
    for seen in ranks:
        assert error in seen[trap]


@pytest.mark.parametrize(
    ("trap", "value"),
    [
        ("same device", True),
        ("before as_default", 1),  # Unreduced.
        ("in a graph", 1),  # The default is float16, and the late option is ignored.
        ("eagerly", 1 + 2**-12),  # On the host.
        ("late XLA", 3),  # The flag is dropped.
        ("overflow", [65504, 1]),
        ("still flagged", [1, 1]),
        ("cleared", [1, 0]),
        ("gradient of a loop", 4),
        ("several outputs", True),
        ("sum", [3, None]),
        ("mean of int32", "float64"),
        ("compiled together", 4),
    ],
)
def test_what_the_adapter_does_silently_happens_here_too(ranks, trap, value):
    assert [seen[trap] for seen in ranks] == [value, value]


def test_hccl_numbers_the_ranks_itself(ranks):
    assert [seen["worker"] for seen in ranks] == [1, 0]
    assert [seen["broadcast"] for seen in ranks] == [2, 2]
    assert [seen["shard"] for seen in ranks] == [[1, 3], [0, 2, 4]]
