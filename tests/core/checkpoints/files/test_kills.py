"""A real process gets SIGKILL in the middle of a save."""

import itertools
import os
import random
import signal

import pytest

from xaccel import CheckpointError
from xaccel.checkpoints.files import CheckpointFolder, is_checkpoint, read, write

# For each request, forks a process that saves, and is killed before its nth change to the disk.
SAVER = """
import os, signal, sys
import numpy as np
from xaccel.checkpoints.files import CheckpointFolder, Snapshot, write
from xaccel.storage import HostTensor

CHANGES = {"mkdir", "open", "flock", "write", "flush", "fsync", "rename", "unlink", "rmdir"}

def count_down(frame, event, function):
    global point
    if event == "c_call" and function.__name__ in CHANGES:
        if point == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        point -= 1

for line in sys.stdin:
    how, value, point, folder = line.rstrip().split(" ", 3)
    value, point = int(value), int(point)
    if os.fork() == 0:
        weight = HostTensor("float32", np.full(5000, value, np.float32))
        snapshot = Snapshot({"model": {"weight": weight}}, {"value": value})
        sys.setprofile(count_down)
        if how == "write":
            write(folder, snapshot)
        else:
            with CheckpointFolder(folder, keep=2) as run_folder:
                run_folder.add(snapshot, value)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture
def killed(child):
    """Return a function that saves in another process, and says whether it was killed first."""
    saver = child(SAVER)

    def save(how, folder, value, point):
        saver.stdin.write(f"{how} {value} {point} {folder}\n")
        status = int(saver.stdout.readline())
        assert status in (0, -signal.SIGKILL)
        return status != 0

    return save


def value_in(folder):
    assert is_checkpoint(folder)
    saved = read(folder)
    assert (saved.models["model"]["weight"].array == saved.state["value"]).all()
    return saved.state["value"]


def test_a_first_save_leaves_nothing_or_everything(tmp_path, killed):
    outcomes = []
    for point in itertools.count():
        folder = tmp_path / str(point)
        if not killed("write", folder, 1, point):
            break
        outcomes.append(value_in(folder) if folder.exists() else 0)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_a_replacement_leaves_the_old_or_the_new(tmp_path, killed, snapshot):
    folder, outcomes = tmp_path / "last", []
    for point in itertools.count():
        write(folder, snapshot(1))
        assert os.listdir(tmp_path) == ["last"]
        if not killed("write", folder, 2, point):
            break
        outcomes.append(value_in(folder))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}


def test_a_script_that_makes_the_folder_again_loses_nothing(tmp_path, killed, snapshot, caplog):
    folder = tmp_path / "last"
    for point in itertools.count():
        write(folder, snapshot(1))
        assert killed("write", folder, 2, point)
        if not folder.exists():
            break
    folder.mkdir()
    assert value_in(folder) == 1
    assert "did not finish" in caplog.text
    (folder / "config.json").touch()
    with pytest.raises(CheckpointError, match="Will not replace"):
        write(folder, snapshot(3))
    assert value_in(folder) == 1


def test_a_series_lists_only_whole_checkpoints_and_goes_on(tmp_path, killed, snapshot):
    outcomes = set()
    for point in itertools.count():
        run_folder = CheckpointFolder(tmp_path / str(point), keep=2)
        with run_folder:
            run_folder.add(snapshot(1), 1)
            run_folder.add(snapshot(2), 2)
        if not killed("add", run_folder.directory, 3, point):
            break
        outcomes.add(tuple(map(value_in, run_folder.newest_first())))
        with run_folder:
            run_folder.add(snapshot(4), 4)
        assert sorted(run_folder.directory.iterdir(), reverse=True) == run_folder.newest_first()
        assert len(run_folder.newest_first()) == 2
    assert outcomes == {(2, 1), (3, 2, 1), (3, 2)}


@pytest.mark.parametrize("how", ["write", "add"])
def test_kill_after_kill_never_loses_the_last_commit(tmp_path, killed, how):
    rng, folder = random.Random(0), tmp_path / "run"
    assert not killed(how, folder, 0, -1)
    last, kills = 0, 0
    for value in range(1, 100):
        died = killed(how, folder, value, rng.randrange(60))
        folders = CheckpointFolder(folder, None).newest_first() if how == "add" else [folder]
        found = list(map(value_in, folders))
        assert found[0] in ((last, value) if died else (value,))
        last, kills = found[0], kills + died
    assert 30 < kills < 99
