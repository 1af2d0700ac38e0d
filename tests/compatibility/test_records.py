"""Compares the records that a release wrote, of runs in pinned_runs.py, with today's."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BACKEND = os.environ.get("XACCEL_BACKEND", "torch-cpu")
RECORDS = HERE / "fixtures" / "0.2.0" / "records" / BACKEND


def xaccel(*arguments):
    command = [sys.executable, "-m", "xaccel", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def recorded_today(tmp_path_factory):
    @functools.cache
    def record(name):
        folder = tmp_path_factory.mktemp(name)
        options = ["--backend", BACKEND, "--record", folder / "record"]
        done = xaccel("run", *options, HERE / "pinned_runs.py", folder, name)
        assert done.returncode == 0, done.stderr
        return folder / "record"

    return record


@pytest.mark.parametrize("name", ["short_last_batch", "gan"])
def test_a_released_record_agrees_with_todays_of_the_same_run(recorded_today, name):
    done = xaccel("compare", RECORDS / name, recorded_today(name), "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["agree"] is True


def test_a_released_record_of_another_rate_differs_at_the_first_step(recorded_today):
    other = RECORDS / "short_last_batch_at_another_rate"
    done = xaccel("compare", other, recorded_today("short_last_batch"), "--json")
    assert done.returncode == 1, done.stdout + done.stderr
    answer = json.loads(done.stdout)
    assert (answer["agree"], answer["update"], answer["stage"]) == (False, 1, "optimizer")
