"""`compile="update"` through the CPU's real compiler. tests/devices has the many other cases."""

import math

import pytest
import torch
from torch import nn

import xaccel
from xaccel.callbacks import Log, ProgressBar
from xaccel_torch.training.whole_update.update import CompiledUpdate


class Stopper(xaccel.Callback):
    def on_update(self, runner):
        if runner.updates == 5:
            runner.stop()


def make(backend, compile, **options):
    backend.seed(0)
    layers = (
        nn.Linear(4, 8, bias=False),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(8, 3),
    )
    model, schedule = nn.Sequential(*layers), xaccel.schedules.cosine(60, per="update")
    optimizer = backend.optimizers.create("sgd", model, lr=0.1, momentum=0.9, schedule=schedule)
    data = backend.loader(
        (torch.randn(160, 4), torch.randint(3, (160,))), batch_size=8, shuffle=True
    )
    options.update(loss="cross_entropy", metrics=["accuracy"], clip_norm=0.5, compile=compile)
    return backend.runner(model, optimizer, **options), data


def test_it_gives_eagers_run_with_one_compilation_and_resumes_without_it(backend, tmp_path, capsys):
    eager, data = make(backend, False)
    expected = eager.fit(data, epochs=3)

    runner, data = make(backend, "update", callbacks=[ProgressBar()])
    checkpoints = xaccel.Checkpoints(tmp_path, every=7, keep=None)
    runner.fit(data, updates=1)
    assert "compiling" in capsys.readouterr().err
    runner.fit(data, updates=45, checkpoints=checkpoints)
    assert "compiling" not in capsys.readouterr().err
    saved = {int(folder.name.rpartition("-")[2]) for folder in tmp_path.glob("checkpoint-*")}
    assert saved == {*range(7, 45, 7), 20, 40, 45}

    resumed, data = make(backend, False)
    history = resumed.fit(data, epochs=3, checkpoints=checkpoints)
    torch.testing.assert_close(
        resumed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=1e-5
    )
    for found, wanted in zip(history, expected, strict=True):
        assert found.loss == pytest.approx(wanted.loss, abs=1e-5)
        assert (found.metrics, found.samples, found.updates) == (wanted.metrics, 160, 20)


def test_callbacks_and_logs_fall_on_their_updates(backend):
    runner, data = make(backend, "update", callbacks=[Stopper()])
    runner.fit(data, epochs=1)
    assert runner.updates == 5

    records = {False: [], "update": []}
    for compile, found in records.items():
        runner, data = make(backend, compile, callbacks=[Log(found.append, every=6)])
        runner.fit(data, epochs=1)
    for key in ("updates", "lr", "recent_loss", "grad_norm"):
        expected, found = ([record[key] for record in each[:3]] for each in records.values())
        assert found == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def uncompiled(monkeypatch):
    """The loop's part, without waiting for the C++ compiler."""
    monkeypatch.setattr(
        "xaccel_torch.compiler_internals.compile_with_inductor", lambda graph, _: graph
    )


def descend(backend, step):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return backend.runner(model, torch.optim.SGD(model.parameters(), 1), step, compile="update")


@pytest.mark.usefixtures("uncompiled")
def test_a_step_sees_the_true_count_and_its_error_comes_after_the_updates_before(backend):
    def step(model, batch):
        if runner.updates == 11 and not raised:
            raised.append(1)
            raise KeyError("once")
        return model(batch).sum() * runner.updates

    raised, runner, data = [], descend(backend, step), [torch.ones(1, 1)] * 20
    with pytest.raises(KeyError, match="once"):
        runner.train_epoch(data)
    assert (runner.updates, runner.model.weight.item()) == (11, -sum(range(11)))
    assert runner.train_epoch(data).samples == 20
    assert runner.model.weight.item() == -sum(range(20))


@pytest.mark.usefixtures("uncompiled")
def test_reading_ahead_spoils_no_batch_and_brings_no_error_forward(backend):
    class Failing(list):
        def __getitem__(self, index):
            if index == 12:
                raise OSError("unreadable")
            return super().__getitem__(index)

    samples, buffer = [torch.tensor([float(n)]) for n in range(16)], torch.empty(1, 1)
    runner = descend(backend, lambda model, batch: model(batch).sum())
    runner.train_epoch(backend.loader(samples, collate=lambda rows: torch.stack(rows, out=buffer)))
    assert runner.model.weight.item() == -sum(range(16))
    with pytest.raises(OSError, match="unreadable"):
        runner.train_epoch(backend.loader(Failing(samples)))
    assert runner.updates == 16 + 12


@pytest.fixture
def calls(monkeypatch, uncompiled):
    """The number of updates in each call of the engine."""
    counts, run = [], CompiledUpdate.run

    def counting(self, update):
        result = run(self, update)
        counts.append(result.updates)
        return result

    monkeypatch.setattr(CompiledUpdate, "run", counting)
    monkeypatch.setattr("xaccel.training.look_ahead._SECONDS_A_CALL", math.inf)
    return counts


def test_one_call_runs_several_updates_up_to_a_batch_of_another_shape(backend, calls):
    seen = []

    def step(model, batch):
        model.last = batch.sum()
        return model(batch).sum()

    runner = descend(backend, step)
    data = [torch.full((1 + (n == 12), 1), float(n)) for n in range(20)]
    for updates in (17, 20):
        runner.fit(data, updates=updates)
        seen.append((runner.updates, runner.model.last.item()))
    assert calls[:8] == [1, 2, 4, 5, 1, 1, 3, 1]
    assert seen == [(17, 16), (20, 19)]
    assert runner.model.weight.item() == -sum(range(20)) - 12


@pytest.mark.parametrize("reads_the_rate", [False, True])
def test_each_update_of_a_call_has_its_own_rate(backend, calls, reads_the_rate):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    schedule = xaccel.schedules.multistep([5, *range(9, 17)], 0.5, per="update")
    optimizer = backend.optimizers.create("sgd", model, lr=1.0, schedule=schedule)

    def step(model, batch):
        return model(batch).sum() * (optimizer.param_groups[0]["lr"] if reads_the_rate else 1)

    backend.runner(model, optimizer, step, compile="update").train_epoch([torch.ones(1, 1)] * 20)
    rates = [1] * 5 + [0.5] * 4 + [0.5**n for n in range(2, 10)] + [0.5**9] * 3
    assert model.weight.item() == -sum(rate**2 if reads_the_rate else rate for rate in rates)
    assert (sum(calls), max(calls) > 2, optimizer.param_groups[0]["lr"]) == (20, True, 0.5**9)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_step_that_reads_its_optimizer_trains_every_layer(backend, place):
    def train(compile):
        backend.seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        def step(model, x):
            for n, layer in enumerate([*model, nn.functional.softplus]):
                x = layer(x * optimizer.param_groups[0]["lr"] if n == place else x)
            return x.mean()

        backend.runner(model, optimizer, step, compile=compile).train_epoch([torch.ones(1, 2)] * 6)
        return model.state_dict()

    torch.testing.assert_close(train("update"), train(False))


def test_a_refusal_in_the_middle_of_a_call_leaves_the_updates_before_it_counted(backend, calls):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    schedule = xaccel.schedules.multistep([5], 0.5, per="update")
    optimizer = backend.optimizers.create("sgd", model, lr=1.0, schedule=schedule)

    def step(model, batch):
        if optimizer.param_groups[0]["lr"] < 1:
            print("This cannot be captured.")
        return model(batch).sum()

    runner = backend.runner(model, optimizer, step, compile="update")
    with pytest.raises(xaccel.ConfigError, match="cannot capture"):
        runner.train_epoch([torch.ones(1, 1)] * 20)
    assert (calls, runner.updates, model.weight.item()) == ([1, 2, 2], 5, -5)


def test_after_an_error_in_the_graph_the_count_shows_its_batch(backend, calls, tmp_path):
    runner = descend(backend, lambda model, batch: model.weight[batch].sum())
    with pytest.raises(IndexError):
        runner.train_epoch([torch.tensor([int(n == 10)]) for n in range(20)])
    assert (calls, runner.updates, runner.model.weight.item()) == ([1, 2, 4], 10, -10)
    with pytest.raises(xaccel.XaccelError, match="checkpoint"):
        runner.save(tmp_path / "saved")


def test_a_step_that_takes_its_batch_apart_shares_a_call_too(backend, calls):
    runner = descend(backend, lambda model, batch: model(batch.pop("x")).sum())
    runner.train_epoch(backend.loader({"x": torch.ones(7, 1)}, batch_size=1))
    assert (calls, runner.model.weight.item()) == ([1, 2, 4], -7)


def test_a_schedules_error_comes_at_its_own_update(backend, calls):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    schedule = xaccel.schedules.Schedule(lambda count: -1 if count == 10 else 1, per="update")
    optimizer = backend.optimizers.create("sgd", model, lr=1.0, schedule=schedule)
    runner = backend.runner(model, optimizer, lambda m, x: m(x).sum(), compile="update")
    with pytest.raises(xaccel.ConfigError, match="multiplier"):
        runner.train_epoch([torch.ones(1, 1)] * 20)
    assert (runner.updates, model.weight.item(), max(calls)) == (10, -10, 4)


def test_a_batch_with_a_python_value_has_a_call_of_its_own(backend, calls):
    runner = descend(backend, lambda model, batch: model(batch["x"]).sum() * batch["factor"])
    runner.train_epoch([{"x": torch.ones(1, 1), "factor": 1 + n // 6} for n in range(12)])
    assert (calls, runner.model.weight.item()) == ([1] * 12, -18)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("by", ["loss", "step"])
def test_a_loss_function_and_a_temperature_are_captured(backend, by):
    def loss(logits, labels):
        return nn.functional.cross_entropy(logits / 2, labels)

    options = {"loss": loss, "step": lambda model, batch: loss(model(batch[0]), batch[1])}
    model, x, y = nn.Linear(2, 2), torch.eye(2), torch.tensor([0, 1])
    expected, optimizer = loss(model(x), y).item(), torch.optim.SGD(model.parameters(), 1)
    runner = backend.runner(model, optimizer, compile="update", **{by: options[by]})
    assert runner.train_epoch([(x, y)]).loss == pytest.approx(expected)


def test_a_wrong_word_is_refused(backend):
    with pytest.raises(xaccel.ConfigError, match='True, False or "update"'):
        make(backend, "updates")
