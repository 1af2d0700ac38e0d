import collections
import json

import pytest
import torch

import xaccel
from xaccel.callbacks import Profiler

DATA = [(torch.ones(2, 3), torch.ones(2, 1))] * 8


def runner_for(backend, *callbacks, **options):
    model = torch.nn.Linear(3, 1)
    optimizer = backend.optimizers.create("sgd", model, lr=0.1)
    return backend.runner(model, optimizer, loss="mse", callbacks=callbacks, **options)


def events(folder):
    (file,) = folder.iterdir()
    return json.loads(file.read_text())["traceEvents"]


def marks(folder):
    found = collections.Counter(event["name"] for event in events(folder))
    return [found[name] for name in ("data", "forward", "backward", "optimizer")]


def test_the_trace_marks_each_part_of_the_chosen_updates(backend, tmp_path):
    runner_for(backend, Profiler(tmp_path, start=1, updates=2), accumulate=2).train_epoch(DATA)
    (folder,) = tmp_path.iterdir()
    assert (folder.name, marks(folder)) == ("rank0-update1", [4, 4, 4, 2])
    found = events(folder)
    for mark, operator in [("forward", "aten::addmm"), ("backward", "AddmmBackward0")]:
        spans = [(e["ts"], e["ts"] + e["dur"]) for e in found if e["name"] == mark]
        times = [e["ts"] for e in found if e["name"] == operator]
        assert [sum(a <= time <= b for a, b in spans) for time in times] == [1] * 4


def test_an_error_or_a_pause_writes_what_was_recorded(backend, tmp_path):
    runner = runner_for(backend, Profiler(tmp_path, start=0, updates=5))
    runner.train_epoch(DATA, max_updates=2)
    with pytest.raises(RuntimeError, match="shapes"):
        runner.train_epoch([DATA[0]] * 3 + [(torch.ones(2, 4), torch.ones(2, 1))] + DATA[:4])
    assert marks(tmp_path / "rank0-update0")[1:] == [2, 2, 2]
    assert marks(tmp_path / "rank0-update2")[1:] == [2, 1, 1]
    assert not torch.autograd._profiler_enabled()


def test_a_run_that_misses_the_updates_says_so(backend, tmp_path, caplog):
    runner = runner_for(backend, Profiler(tmp_path / "trace"))
    runner.fit(DATA, epochs=1)
    assert "starts at update 10, and fit ended at 8" in caplog.text
    runner.save(tmp_path / "saved")
    resumed = runner_for(backend, Profiler(tmp_path / "trace", start=2))
    resumed.load(tmp_path / "saved")
    resumed.fit(DATA, epochs=2)
    assert caplog.text.count("the run is already at 8") == 1
    assert not list((tmp_path / "trace").iterdir())


def test_a_profiler_that_cannot_start_warns_once_and_training_goes_on(backend, tmp_path, caplog):
    runner = runner_for(backend, Profiler(tmp_path, start=0))
    with torch.profiler.profile(acc_events=True) as own:
        assert runner.train_epoch(DATA).updates == 8
    assert caplog.text.count("running already") == 1
    assert sum(event.name == "aten::addmm" for event in own.events()) == 8


def test_misuse_is_refused_before_training(backend, tmp_path, monkeypatch):
    for options in ({"start": -1}, {"updates": 0}, {"directory": None}):
        with pytest.raises(xaccel.ConfigError, match=f"{next(iter(options))} must be"):
            Profiler(**{"directory": tmp_path, **options})
    (tmp_path / "file").touch()
    with pytest.raises(xaccel.ConfigError, match="cannot write"):
        runner_for(backend, Profiler(tmp_path / "file"))
    monkeypatch.setattr(backend, "capabilities", backend.capabilities.without("profiler"))
    with pytest.raises(xaccel.ConfigError, match="torch-cpu has no profiler"):
        runner_for(backend, Profiler(tmp_path))
