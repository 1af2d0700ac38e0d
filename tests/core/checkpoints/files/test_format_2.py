import errno
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest

from xaccel import CheckpointError
from xaccel.checkpoints.files import (
    CheckpointFolder,
    History,
    NewerFormatError,
    Snapshot,
    disk,
    history,
    read,
    write,
)
from xaccel.storage import codec, copy_for_saving, pack


class Run:
    """A history that gains entries, and counts the work that saving it takes."""

    def __init__(self, length, numbers=4):
        self.items, self.numbers, self.exported = [], numbers, 0
        self.history = History(self.items, self._export)
        self.add(length)

    def add(self, count=1):
        self.items += [np.full(self.numbers, len(self.items) + n) for n in range(count)]
        return self

    def snapshot(self):
        return Snapshot(
            {}, copy_for_saving({"objects": {"progress": {"history": self.history}}}, None)
        )

    def _export(self, item):
        self.exported += 1
        return {"sum": item}


def saved(folder):
    return [int(x["sum"][-1]) for x in read(folder).state["objects"]["progress"]["history"]]


def listed(folder):
    fields = json.loads((folder / "manifest.json").read_text())
    return fields["version"], fields["features"]


def flip(path, place):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1]))
    os.utime(path, (1, 1))  # the file system's clock may not have ticked since the save


@pytest.mark.parametrize("length", [0, 1, 128, 129])
def test_a_history_of_any_length_and_one_rank_have_their_files(tmp_path, length):
    write(tmp_path, Snapshot({}, {**Run(length).snapshot().state, "ranks": [{"rank": 0}]}))
    assert listed(tmp_path) == (2, ["history", "ranks"])
    assert (saved(tmp_path), read(tmp_path).state["ranks"]) == (list(range(length)), [{"rank": 0}])


def test_a_checkpoint_that_needs_no_feature_is_format_2_too(tmp_path, snapshot):
    write(tmp_path, snapshot(1))
    assert listed(tmp_path) == (2, [])


@pytest.mark.parametrize(
    ("length", "numbers", "short"),
    [(128, 4, True), (129, 4, False), (2, 1 << 16, True), (3, 1 << 16, False)],
)
def test_only_a_long_history_is_linked(tmp_path, length, numbers, short):
    run = Run(length, numbers)
    with CheckpointFolder(tmp_path, None) as run_folder:
        first, _, third = (run_folder.add(run.snapshot(), n) for n in range(3))
    assert (first / "history.bin").samefile(third / "history.bin") != short


def test_a_change_to_an_entry_of_a_short_history_reaches_only_later_saves(tmp_path):
    run = Run(2)
    before = run.snapshot()
    run.items[0] += 7
    write(tmp_path / "before", before)
    write(tmp_path / "after", run.snapshot())
    assert (saved(tmp_path / "before"), saved(tmp_path / "after")) == ([0, 1], [7, 1])


@pytest.mark.parametrize("target", [1, 2, 3, None, "one folder", "new folders"])
def test_a_late_save_costs_what_an_early_one_does(tmp_path, monkeypatch, target):
    monkeypatch.setattr(history, "SHORT_ENTRIES", 0)
    run, costs, sizes = Run(0, numbers=1000), [], {}
    with CheckpointFolder(tmp_path, None if isinstance(target, str) else target) as run_folder:
        with monkeypatch.context() as patch:
            patch.setattr(disk, "verify", lambda path, *_, **__: pytest.fail(f"{path} was read"))
            for number in range(30):
                snapshot = run.add().snapshot()
                if isinstance(target, str):
                    write(last := tmp_path / str(target == "new folders" and number), snapshot)
                else:
                    last = run_folder.add(snapshot, number)
                stat = (last / "history.bin").stat()
                costs.append(stat.st_size - sizes.get(stat.st_ino, 0))
                sizes[stat.st_ino] = stat.st_size
        assert len(sizes) == 2
        assert max(costs) < 2 * 8500
        assert run.exported == 30
        assert len(os.listdir(last)) == 3
        assert (last / "manifest.json").stat().st_size < 600
        assert saved(last) == list(range(30))


def test_each_checkpoint_stays_whole_and_its_own_wherever_it_goes(tmp_path):
    run = Run(200)
    with CheckpointFolder(tmp_path / "run", 3) as run_folder:
        added = [run_folder.add(run.add().snapshot(), n) for n in range(4)]
        added[2].rename(tmp_path / "renamed")
        shutil.copytree(added[1], tmp_path / "copied")
        added = [run_folder.add(run.add().snapshot(), n) for n in range(4)]
        assert [len(saved(folder)) for folder in run_folder.newest_first()] == [208, 207, 206]
        assert not (added[-1] / "history.bin").samefile(added[-2] / "history.bin")
    shutil.rmtree(tmp_path / "run")
    assert saved(tmp_path / "renamed") == list(range(203))
    assert saved(tmp_path / "copied") == list(range(202))


def test_damage_spares_the_checkpoint_before_and_is_not_handed_on(tmp_path):
    run = Run(200)
    with CheckpointFolder(tmp_path, 3) as run_folder:
        *_, before, newest = (run_folder.add(run.add().snapshot(), n) for n in range(4))
        flip(newest / "history.bin", 100)
        with pytest.raises(CheckpointError, match=r"history\.bin is damaged"):
            read(newest)
        assert len(saved(before)) == 203
        later = [run_folder.add(run.add().snapshot(), n) for n in range(2)]
    assert [len(saved(folder)) for folder in (before, *later)] == [203, 205, 206]


def test_a_save_that_fails_midway_harms_no_other(tmp_path, monkeypatch):
    run = Run(200)
    with CheckpointFolder(tmp_path, 2) as run_folder:
        earlier = [run_folder.add(run.add().snapshot(), n) for n in range(2)]
        run.add().items.append({1, "a set, which is fine"})
        snapshot = run.snapshot()

        def fill_up(entry):
            if isinstance(entry["sum"], set):
                raise OSError(errno.ENOSPC, "full")
            return pack(entry)

        monkeypatch.setattr(history, "pack", fill_up)
        with pytest.raises(CheckpointError, match="full"):
            run_folder.add(snapshot, 2)
        assert [len(saved(folder)) for folder in earlier] == [201, 202]
        del run.items[150:]
        for number in range(3):
            last = run_folder.add(run.add().snapshot(), number)
            assert saved(last) == list(range(151 + number))


def test_a_file_system_without_links_gets_copies_and_one_notice(tmp_path, monkeypatch, caplog):
    def link(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", link)
    run = Run(200)
    with CheckpointFolder(tmp_path, 2) as run_folder:
        for number in range(5):
            last = run_folder.add(run.add().snapshot(), number)
    assert saved(last) == list(range(205))
    assert caplog.text.count("Cannot make a hard link") == 1


def with_ranks(count):
    return Snapshot({}, {"ranks": [pack({"rank": n}) for n in range(count)]})


def test_writing_one_ranks_large_state_makes_no_copy(tmp_path):
    array = np.arange(1 << 20)
    tracemalloc.start()
    try:
        write(tmp_path, Snapshot({}, {"ranks": [{"buffer": array}]}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 8
    np.testing.assert_array_equal(read(tmp_path, 0).state["ranks"][0]["buffer"], array)


def test_a_rank_decodes_only_its_own_state(tmp_path, monkeypatch):
    write(tmp_path / "many", with_ranks(1024))
    assert (tmp_path / "many" / "manifest.json").stat().st_size < 500
    assert read(tmp_path / "many").state["ranks"] == [{"rank": n} for n in range(1024)]
    calls, decode = [], codec.decode
    monkeypatch.setattr(codec, "decode", lambda *given: calls.append(given) or decode(*given))
    for rank in (0, 700, 1030):
        found = read(tmp_path / "many", rank)
        assert (found.state["ranks"], found.rank_count) == ([{"rank": rank % 1024}], 1024)
    assert len(calls) < 30


@pytest.mark.parametrize("name", ["history.bin", "ranks.bin"])
def test_damage_to_the_added_files_is_named(tmp_path, name):
    folder = tmp_path / "a"
    write(folder, Snapshot({}, {**Run(129).snapshot().state, **with_ranks(17).state}))
    good = (folder / name).read_bytes()
    for place in [*range(0, len(good), len(good) // 40), len(good) - 1]:
        for damage in (flip, os.truncate):
            (folder / name).write_bytes(good)
            damage(folder / name, place)
            with pytest.raises(CheckpointError, match=name):
                read(folder, 0)
    with pytest.raises(CheckpointError, match=name):
        read(folder, 16)


def test_an_unknown_feature_is_a_newer_format_and_is_never_pruned(tmp_path, forge):
    with CheckpointFolder(tmp_path, 1) as run_folder:
        newer = run_folder.add(with_ranks(17), 0)
        forge(newer, lambda fields: fields["features"].append("of the future"))
        run_folder.add(with_ranks(17), 1)
    with pytest.raises(NewerFormatError, match=r"'of the future'.*Upgrade"):
        read(newer)
