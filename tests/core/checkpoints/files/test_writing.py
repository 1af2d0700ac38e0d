import errno
import itertools
import os
import re
import resource
import stat

import numpy as np
import pytest

from xaccel import CheckpointError, DivergedError
from xaccel.checkpoints.files import Snapshot, is_checkpoint, read, write
from xaccel.storage import HostTensor, strict_json


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_write_creates_parents_and_a_second_replaces_it(tmp_path, snapshot):
    folder = tmp_path / "runs" / "a b" / "last"
    assert not is_checkpoint(folder)
    write(str(folder), snapshot(1))
    folder.chmod(0o700)
    write(folder, snapshot(2))
    assert is_checkpoint(folder)
    assert read(folder).state["value"] == 2
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert os.listdir(folder.parent) == ["last"]
    assert sorted(os.listdir(folder)) == ["manifest.json", "model.safetensors", "state.safetensors"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["net"], {"model"}),
        (["../critic", "model"], {"model-0", "model"}),
        (["state", "a/b", "", "\0" * 999], {"model-0", "model-1", "model-2", "model-3"}),
    ],
)
def test_the_names_of_models_never_become_paths(tmp_path, describe, names, expected):
    models = {name: {"w": HostTensor("int64", np.array(i))} for i, name in enumerate(names)}
    write(tmp_path / "last", Snapshot(models, {}))
    assert {path.stem for path in contents(tmp_path)} == {"last", "manifest", "state", *expected}
    assert describe(read(tmp_path / "last").models) == describe(models)


def test_a_link_to_a_folder_stays_a_link(tmp_path, snapshot):
    write(tmp_path / "real", snapshot(1))
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", snapshot(2))
    assert (tmp_path / "link").is_symlink()
    assert read(tmp_path / "real").state["value"] == read(tmp_path / "link").state["value"] == 2


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", "manifest.json"])
def test_a_users_folder_or_file_is_not_replaced(tmp_path, snapshot, name):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name, tmp_path / name / "inside"):
        with pytest.raises(CheckpointError, match=re.escape(str(target))):
            write(target, snapshot(1))
        assert not is_checkpoint(target)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("name", ["config.json", "model-1.safetensors"])
def test_a_users_file_inside_a_checkpoint_is_not_destroyed(tmp_path, snapshot, name):
    write(tmp_path, snapshot(1))
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=name):
        write(tmp_path, snapshot(2))
    assert contents(tmp_path) == before
    assert read(tmp_path).state["value"] == 1


def test_a_file_that_arrives_during_the_save_is_not_destroyed(tmp_path, snapshot, monkeypatch):
    write(tmp_path, snapshot(1))
    monkeypatch.setattr(os, "fsync", lambda _: (tmp_path / "late.txt").touch())
    with pytest.raises(CheckpointError, match="late"):
        write(tmp_path, snapshot(2))
    assert (tmp_path / "late.txt").exists()


def test_a_damaged_checkpoint_is_replaced_but_a_newer_one_is_not(tmp_path, snapshot, forge):
    write(tmp_path, snapshot(1))
    os.truncate(tmp_path / "manifest.json", 60)
    write(tmp_path, snapshot(2))
    assert read(tmp_path).state["value"] == 2
    forge(tmp_path, lambda fields: fields.update(version=3))
    with pytest.raises(CheckpointError, match="newer"):
        write(tmp_path, snapshot(3))


def test_the_working_directory_is_not_replaced(tmp_path, snapshot, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="working directory"):
        write(".", snapshot(1))
    write("checkpoint", snapshot(1))
    assert is_checkpoint(tmp_path / "checkpoint")


def test_non_finite_weights_are_refused_but_a_mask_is_not(tmp_path, snapshot):
    masked = snapshot(1)
    masked.models["model"]["mask"] = HostTensor("float32", np.float32("-inf"))
    write(tmp_path, masked)
    with pytest.raises(DivergedError, match="'weight'"):
        write(tmp_path, snapshot(float("nan")))
    assert read(tmp_path).models["model"]["mask"].array == -np.inf


@pytest.mark.parametrize("key", ["__metadata__", 3, "not_a_tensor"])
def test_what_safetensors_cannot_hold_is_refused(tmp_path, key):
    value = {} if key == "not_a_tensor" else HostTensor("int64", np.array(1))
    with pytest.raises(CheckpointError, match=repr(key)):
        write(tmp_path, Snapshot({"model": {key: value}}, {}))


def test_a_manifest_too_large_to_read_is_not_written(tmp_path, snapshot, monkeypatch):
    monkeypatch.setattr(strict_json, "MAX_BYTES", 2000)
    write(tmp_path, snapshot(1))
    with pytest.raises(CheckpointError, match="arrays"):
        write(tmp_path, Snapshot({}, {"losses": [0.5] * 1000}))
    assert read(tmp_path).state["value"] == 1


@pytest.mark.parametrize(
    "limit", [0, 20_000, 60_000, 100_000], ids=["none", "model", "state", "json"]
)
def test_running_out_of_space_leaves_the_earlier_checkpoint(tmp_path, snapshot, limit):
    write(tmp_path / "last", snapshot(1))
    before = contents(tmp_path)
    large = snapshot(2, size=10_000)
    large.state["text"] = "x" * 120_000
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=os.strerror(errno.EFBIG)):
            write(tmp_path / "last", large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_any_failed_sync_leaves_the_earlier_checkpoint(tmp_path, snapshot, monkeypatch):
    write(tmp_path / "last", snapshot(1))
    before = contents(tmp_path)
    for failing in range(5):  # three files, their folder, and its parent

        def fsync(_, calls=itertools.count(-failing)):  # noqa: B008
            if next(calls) == 0:
                raise OSError(errno.EIO, "bad disk")

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(CheckpointError, match="bad disk"):
            write(tmp_path / "last", snapshot(2))
        assert contents(tmp_path) == before


def test_all_is_synced_before_the_rename_and_the_parent_after(tmp_path, snapshot, monkeypatch):
    folder, synced = tmp_path / "last", {}

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = folder.exists(), status.st_size

    monkeypatch.setattr(os, "fsync", fsync)
    write(folder, snapshot(1))
    assert synced == {
        path.stat().st_ino: (path == tmp_path, path.stat().st_size)
        for path in (*folder.iterdir(), folder, tmp_path)
    }


def test_two_writes_to_one_folder_do_not_overlap(tmp_path, snapshot, monkeypatch):
    def second_write(_):
        with pytest.raises(CheckpointError, match="Another run"):
            write(tmp_path, snapshot(2))

    monkeypatch.setattr(os, "fsync", second_write)
    write(tmp_path, snapshot(1))
    assert read(tmp_path).state["value"] == 1
