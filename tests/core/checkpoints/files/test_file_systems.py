"""What NFS, Lustre and mounted buckets do differently, played by the calls that they answer."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from xaccel.checkpoints import files
from xaccel.checkpoints.files import CheckpointFolder, locks
from xaccel.errors import CheckpointError


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def value(folder):
    return files.read(folder).state["value"]


@pytest.fixture
def patch_rename(monkeypatch):
    return lambda rename: monkeypatch.setattr(Path, "rename", rename)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(errno.ENOSYS, id="Lustre with noflock"),
        pytest.param(errno.ENOLCK, id="NFS without a lock manager"),
        pytest.param(524, id="DVS"),
        errno.ENOTSUP,
        errno.EINVAL,
    ],
)
def test_without_locks_a_run_saves_and_is_told_once(
    tmp_path, snapshot, monkeypatch, caplog, number
):
    locks._warn_once.cache_clear()
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with CheckpointFolder(tmp_path, 1) as run:
        assert value(run.add(snapshot(1), 1)) == 1
    assert caplog.text.count("has no locks") == 1
    locks._warn_once.cache_clear()


@pytest.mark.parametrize("number", [errno.EAGAIN, errno.EACCES])
def test_a_held_lock_names_the_file_to_delete_after_a_crash(tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with pytest.raises(CheckpointError, match=r"Another run.*delete .*\.xaccel-lock"):
        CheckpointFolder(tmp_path, 1).__enter__()


def test_a_lock_file_that_another_machine_removed_is_made_again(tmp_path, monkeypatch):
    answers = iter([failing(errno.ESTALE), fcntl.flock, fcntl.flock])
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: next(answers)(*arguments))
    with CheckpointFolder(tmp_path, 1), pytest.raises(CheckpointError, match="Another run"):
        CheckpointFolder(tmp_path, 1).__enter__()
    monkeypatch.setattr(fcntl, "flock", failing(errno.ESTALE))
    with pytest.raises(CheckpointError, match="replaced each time"):
        CheckpointFolder(tmp_path, 1).__enter__()


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSYS, 524])
def test_a_mount_without_fsync_or_chmod_can_be_saved_to(tmp_path, snapshot, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    for each in (1, 2):
        files.write(tmp_path / "last", snapshot(each))
    assert value(tmp_path / "last") == 2


@pytest.mark.parametrize(
    ("number", "renames_empty_ones"),
    [
        pytest.param(errno.ENOSYS, False, id="Mountpoint on S3"),
        pytest.param(errno.EPERM, False, id="Mountpoint on S3 Express"),
        pytest.param(errno.EXDEV, False, id="Lustre without remote renames"),
        pytest.param(errno.ENOTSUP, True, id="only empty folders"),
    ],
)
def test_a_mount_that_cannot_rename_folders_is_refused_before_any_save(
    tmp_path, snapshot, patch_rename, number, renames_empty_ones
):
    def rename(source, target):
        allowed = renames_empty_ones and not os.listdir(source)
        (os.rename if allowed else failing(number))(source, target)

    patch_rename(rename)
    with pytest.raises(CheckpointError, match=r"Cannot rename a folder.*Save to a disk"):
        CheckpointFolder(tmp_path, 1).__enter__()
    with pytest.raises(CheckpointError, match="Cannot rename a folder"):
        files.write(tmp_path / "last", snapshot(1))
    assert os.listdir(tmp_path) == []


def test_a_run_that_was_killed_while_trying_a_rename_stops_no_other(tmp_path):
    for name in (".xaccel-probe-1", ".xaccel-probe-2"):
        (tmp_path / name / "file").mkdir(parents=True)
    with CheckpointFolder(tmp_path, 1):
        assert os.listdir(tmp_path) == [".xaccel-lock"]


def test_a_rename_that_nfs_did_but_reported_as_failed_counts(tmp_path, snapshot, patch_rename):
    def twice(source, target):
        os.rename(source, target)
        os.rename(source, target)

    patch_rename(twice)
    for each in (1, 2):
        files.write(tmp_path / "last", snapshot(each))
    assert (value(tmp_path / "last"), os.listdir(tmp_path)) == (2, ["last"])


def test_a_file_that_is_still_open_on_nfs_stops_no_later_save(tmp_path, snapshot, monkeypatch):
    last, unlink = tmp_path / "last", os.unlink
    files.write(last, snapshot(1))
    with (last / "model.safetensors").open("rb") as reader, monkeypatch.context() as patch:

        def nfs_unlink(name, *, dir_fd=None):
            if not os.path.samestat(os.lstat(name, dir_fd=dir_fd), os.fstat(reader.fileno())):
                unlink(name, dir_fd=dir_fd)
            elif name == ".nfs01":
                failing(errno.EBUSY)()
            else:
                os.rename(name, ".nfs01", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

        patch.setattr(os, "unlink", nfs_unlink)
        for each in (2, 3):
            files.write(last, snapshot(each))
        assert (value(last), len(list(tmp_path.glob("*/.nfs01")))) == (3, 1)
    files.write(last, snapshot(4))
    assert os.listdir(tmp_path) == ["last"]


@pytest.mark.parametrize("finds", [files.is_checkpoint, lambda at: not files.is_absent(at)])
def test_what_another_nfs_client_has_just_saved_is_found(tmp_path, snapshot, monkeypatch, finds):
    files.write(tmp_path / "server" / "run" / "last", snapshot(1))
    (tmp_path / "client").mkdir()
    plain_open = os.open

    def nfs_open(path, *arguments, **options):
        if path == tmp_path / "client":  # Until then, the client remembers that it was empty.
            os.rename(tmp_path / "server" / "run", tmp_path / "client" / "run")
        return plain_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", nfs_open)
    assert finds(tmp_path / "client" / "run" / "last")


@pytest.mark.parametrize(
    ("later", "takes_over"),
    [("job:1 b:8", True), ("job:1 a:7", False), ("job:2 b:8", False), ("", False)],
)
def test_only_a_later_start_of_the_same_job_takes_over_a_lock(
    tmp_path, monkeypatch, later, takes_over
):
    monkeypatch.setenv("XACCEL_ATTEMPT", "job:1 a:7")
    lost = files.CheckpointFolder(tmp_path, None).__enter__()
    monkeypatch.setenv("XACCEL_ATTEMPT", later)
    if takes_over:
        holder = files.CheckpointFolder(tmp_path, None).__enter__()
        lost.__exit__()  # Its machine comes back, and must not free the new holder's lock.
    else:
        holder = lost
    with pytest.raises(CheckpointError, match="Another run"):
        files.CheckpointFolder(tmp_path, None).__enter__()
    holder.__exit__()
