import hashlib
import json
import subprocess
import sys
from collections import deque

import numpy as np
import pytest

from xaccel.checkpoints.files import Snapshot
from xaccel.storage import HostTensor


@pytest.fixture
def snapshot():
    """Return a function that makes a small snapshot in which every part holds `value`."""

    def make(value, size=6):
        weight = HostTensor("float32", np.full(size, value, np.float32))
        state = {"value": value, "moments": np.full(size, value, np.float64)}
        return Snapshot({"model": {"weight": weight}}, state, {"The weight 'weight'": weight})

    return make


@pytest.fixture
def describe():
    """Return a function whose results are equal for trees of equal types, values and order."""

    def describe(tree):
        if isinstance(tree, HostTensor):
            return HostTensor, tree.dtype, describe(tree.array)
        if isinstance(tree, (np.ndarray, np.generic)):
            return type(tree), tree.dtype.str, tree.shape, tree.tobytes()
        if isinstance(tree, dict):
            return type(tree), [(describe(key), describe(value)) for key, value in tree.items()]
        if isinstance(tree, (set, frozenset)):
            return type(tree), frozenset(map(describe, tree))
        if isinstance(tree, (list, tuple, deque)):
            return type(tree), getattr(tree, "maxlen", None), tuple(map(describe, tree))
        return type(tree), tree.hex() if isinstance(tree, float) else tree

    return describe


@pytest.fixture
def forge():
    """Return a function that edits a manifest, and gives it the checksum that the docs specify."""

    def forge(folder, edit):
        path = folder / "manifest.json"
        fields = {**json.loads(path.read_text()), "sha256": "0" * 64}
        edit(fields)
        text = json.dumps(fields)
        path.write_text(text.replace("0" * 64, hashlib.sha256(text.encode()).hexdigest(), 1))

    return forge


@pytest.fixture
def child():
    """Return a function that starts a Python program, with pipes to it. It ends with the test."""
    started = []

    def start(program, *arguments):
        command = [sys.executable, "-u", "-c", program, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, **pipes, text=True, bufsize=1))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
