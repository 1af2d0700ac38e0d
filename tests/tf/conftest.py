import contextlib
import json
import os
import subprocess
import sys

import pytest

import xaccel


@pytest.fixture
def backend():
    backend = xaccel.get_backend("tf-cpu")
    backend.seed(0)
    return backend


@contextlib.contextmanager
def _watch(*, traced):
    from tensorflow.python.framework import op_callbacks

    seen = []

    def callback(op_type, inputs, attrs, outputs, op_name=None, graph=None):
        if traced and graph is not None:
            seen.append(graph.get_operations()[-1])
        elif not traced and graph is None:
            seen.append(op_type)
        return outputs

    op_callbacks.add_op_callback(callback)
    try:
        yield seen
    finally:
        op_callbacks.remove_op_callback(callback)


@pytest.fixture
def traced_ops():
    """A scope that lists the operations which are added to graphs inside it."""
    return lambda: _watch(traced=True)


@pytest.fixture
def eager_ops():
    """A scope that lists the name of each op or function that runs eagerly inside it."""
    return lambda: _watch(traced=False)


@pytest.fixture(scope="session")
def launch():
    """Call `xaccel run`, and return the finished process."""

    def run(*arguments, env=None):
        command = [sys.executable, "-m", "xaccel", "run", *map(str, arguments)]
        return subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


@pytest.fixture(scope="session")
def observe(launch, tmp_path_factory):
    """Launch a script, and return what each rank wrote to its JSON file."""

    def run(script, *flags, env=None):
        folder = tmp_path_factory.mktemp("ranks")
        done = launch(*flags, script, folder, env=env)
        assert done.returncode == 0, done.stderr[-6000:]
        return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]

    return run
