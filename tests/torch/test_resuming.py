"""A checkpoint holds all that the run depends on. The right result is always the unbroken run's."""

import copy
import dataclasses
import itertools
import math
import types

import datasets
import numpy as np
import pytest
import torch
from torch import nn

import xaccel
from xaccel.checkpoints import files
from xaccel_torch.distributed import groups

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(12, 2)


def assert_identical(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


class AfterFirstEpoch(xaccel.Callback):
    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, runner, result):
        if result.epoch == 0:
            self.action(runner.model, runner.optimizers[0])


def add_group(model, optimizer):
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.003, "eps": 0.1})


CHANGES = {
    "unfreezes": lambda model, optimizer: model[0].requires_grad_(True),
    "freezes": lambda model, optimizer: model[2].weight.requires_grad_(False),
    "fixes a norm": lambda model, optimizer: model[1].eval(),
    "adds a group": add_group,
}


@pytest.fixture
def staged(backend):
    def make(change, frozen=True):
        backend.seed(0)
        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        model[0].requires_grad_(not frozen)
        schedule = xaccel.schedules.cosine(12, per="update")
        trained = model[1:] if change == "adds a group" else model
        optimizer = backend.optimizers.create("adam", trained, lr=0.01, schedule=schedule)
        callbacks = [AfterFirstEpoch(CHANGES[change])] if change else []
        return backend.runner(model, optimizer, loss="mse", callbacks=callbacks)

    return make


@pytest.fixture
def loader(backend):
    return backend.loader((X, X), batch_size=4, shuffle=True, seed=0)


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_changed_is_put_back(staged, loader, tmp_path, change, caplog):
    unbroken = staged(change)
    unbroken.fit(loader, epochs=3)
    for updates in (2, 4, 7, 9):
        resumed = staged(change)
        resumed.fit(loader, updates=updates, checkpoints=xaccel.Checkpoints(tmp_path))
    assert_identical(resumed.model, unbroken.model)
    assert "put back as the run had left it" in caplog.text


def test_fit_names_the_checkpoint_that_it_resumes_from(staged, loader, tmp_path, capsys, caplog):
    def fit(updates):
        staged(None).fit(loader, updates=updates, checkpoints=xaccel.Checkpoints(tmp_path))
        return capsys.readouterr().err

    first = tmp_path / "checkpoint-000001-update-1"
    assert fit(1) == ""
    assert fit(2) == f"Resumed from {first} at update 1.\n"
    assert not caplog.records
    (tmp_path / "checkpoint-000002-update-2" / "model.safetensors").unlink()
    assert fit(2) == f"Resumed from {first} at update 1.\n"
    with caplog.at_level("ERROR", "xaccel"):
        assert fit(3) == ""


def test_a_script_that_now_unfreezes_a_layer_keeps_its_choice(staged, loader, tmp_path, caplog):
    staged(None).fit(loader, epochs=1, checkpoints=xaccel.Checkpoints(tmp_path))
    second_stage = staged(None, frozen=False)
    second_stage.load(tmp_path)
    assert second_stage.model[0].weight.requires_grad
    assert "goes on with '0.weight is trainable: True'" in caplog.text


def test_weights_alone_bring_no_flags_but_ones_own_loop_gets_them(backend, staged, tmp_path):
    def objects():
        runner = staged(None)
        return {"model": runner.model, "optimizer": runner.optimizers[0]}

    saved, weights, whole = objects(), objects(), objects()
    saved["model"][0].requires_grad_(True)
    backend.save(tmp_path / "c", saved)
    backend.load(tmp_path / "c", {"model": weights["model"]})
    backend.load(tmp_path / "c", whole)
    assert [each["model"][0].weight.requires_grad for each in (weights, whole)] == [False, True]


def test_a_script_that_freezes_a_layer_before_it_loads_keeps_it_frozen(backend, tmp_path):
    for make in (lambda m: backend.optimizers.create("sgd", m, lr=1), own_sgd):
        saved, now = nn.Linear(1, 1), nn.Linear(1, 1)
        backend.save(tmp_path / "c", {"model": saved, "optimizer": make(saved)})
        now.bias.requires_grad = False
        backend.load(tmp_path / "c", {"model": now, "optimizer": make(now)})
        assert not now.bias.requires_grad


def own_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1)


class Rewinding:
    """Ten samples. Running out starts its next pass."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 10:
            self.next += 1
            yield {"x": np.float32(self.next - 1)}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class RewindingBatches(Rewinding):
    """It has rewound by the time that it gives its last batch."""

    def __iter__(self):
        samples = super().__iter__()
        while batch := [sample["x"] for sample in itertools.islice(samples, 4)]:
            yield {"x": np.array(batch)}


def hugging_face(size=10):
    return datasets.Dataset.from_dict({"x": np.arange(float(size))}).to_iterable_dataset()


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self):
        web = hugging_face().shuffle(seed=0, buffer_size=6)
        self.mix = types.SimpleNamespace(sources={"web": [web]})
        self.state_dict, self.load_state_dict = web.state_dict, web.load_state_dict

    def __iter__(self):
        return iter(self.mix.sources["web"][0])


STREAMS = {
    "rewinds itself": Rewinding,
    "rewinds and batches itself": RewindingBatches,
    "Hugging Face": hugging_face,
    "shuffled": lambda: hugging_face().shuffle(seed=0, buffer_size=6),
    "shuffled, then mapped": lambda: hugging_face().shuffle(seed=0, buffer_size=6).map(dict),
    "wrapped": Wrapper,
}


def read_stream(backend, stream, folder, updates, **options):
    """The samples that a fresh runner trains on, on its way to `updates`."""
    seen, model = [], nn.Linear(1, 1)

    def step(model, batch):
        seen.extend(batch["x"].tolist())
        return model(batch["x"][:, None]).mean()

    runner = backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), step)
    size = None if isinstance(stream, RewindingBatches) else 4
    loader = backend.loader(stream, batch_size=size, **options)
    history = runner.fit(loader, epochs=3, updates=updates, checkpoints=xaccel.Checkpoints(folder))
    return seen, [result.samples for result in history]


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_stopped_after_every_update_gives_each_sample_once(backend, tmp_path, name):
    expected, _ = read_stream(backend, STREAMS[name](), tmp_path / "unbroken", 10)
    assert sorted(expected) == sorted(3 * list(range(10)))
    seen = []
    for updates in range(1, 11):
        more, history = read_stream(backend, STREAMS[name](), tmp_path / "broken", updates)
        seen += more
    assert (seen, history) == (expected, [10, 10, 10])


@pytest.mark.parametrize(
    ("shuffled", "resume", "said"),
    [
        (True, "auto", 'shuffle buffer (backend.loader(..., resume="state")'),
        (True, "state", None),
        (False, "auto", None),
        (False, "replay", "first 12 items are read again"),
    ],
)
def test_the_user_chooses_how_a_stream_resumes(backend, tmp_path, caplog, shuffled, resume, said):
    def stream():
        return hugging_face(40).shuffle(seed=0, buffer_size=10) if shuffled else hugging_face(40)

    first, _ = read_stream(backend, stream(), tmp_path, 3)
    rest, history = read_stream(backend, stream(), tmp_path, 11, resume=resume)
    assert (said in caplog.text) if said else ("read again" not in caplog.text)
    whole = sorted((first + rest)[: history[0]]) == list(range(40))
    assert whole == (resume != "state")


def test_resuming_by_a_state_that_is_not_there_is_refused(backend):
    with pytest.raises(xaccel.ConfigError, match="needs a stream with state_dict"):
        backend.loader(iter([]), resume="state")


class Memory(nn.Linear):
    """It keeps every input in a buffer."""

    def __init__(self, copes=True):
        super().__init__(2, 2)
        self.copes = copes
        self.register_buffer("seen", torch.zeros(0, 2))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return super().forward(x + self.seen.mean(0))

    def _load_from_state_dict(self, state, prefix, *rest):
        if self.copes:
            self.seen = torch.empty_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_buffer_may_grow_if_its_module_copes(backend, loader, tmp_path):
    def make(copes=True):
        backend.seed(0)
        model = nn.Sequential(Memory(copes))
        return backend.runner(model, backend.optimizers.create("sgd", model, lr=0.1), loss="mse")

    unbroken, resumed, refusing = make(), make(), make(copes=False)
    unbroken.fit(loader, epochs=2)
    make().fit(loader, updates=2, checkpoints=xaccel.Checkpoints(tmp_path))
    with pytest.raises(xaccel.CheckpointError, match=r"different model: '0.seen' is \(\(0, 2\)"):
        refusing.load(tmp_path)
    assert_identical(refusing.model, make().model)
    resumed.fit(loader, epochs=2, checkpoints=xaccel.Checkpoints(tmp_path))
    assert_identical(resumed.model, unbroken.model)


@pytest.mark.parametrize("error", [KeyError, TypeError, IndexError])
def test_an_error_in_a_users_state_dict_comes_out_as_it_is(backend, tmp_path, error):
    class Faulty(Rewinding):
        def state_dict(self):
            raise error("my own")

    backend.save(tmp_path / "c", {"thing": Rewinding()})
    with pytest.raises(error, match="my own"):
        backend.load(tmp_path / "c", {"thing": Faulty()})


def places(tree, path=()):
    """The path of each value and container, but of only the first few in a list."""
    parts = tree if isinstance(tree, dict) else {}
    parts = dict(enumerate(tree[:3])) if isinstance(tree, (list, tuple)) else parts
    for key, part in parts.items():
        yield (*path, key), part
        yield from places(part, (*path, key))


def replaced(tree, path, value):
    if not path:
        return value
    if isinstance(tree, dict):
        return {**tree, path[0]: replaced(tree[path[0]], path[1:], value)}
    return type(tree)(
        replaced(x, path[1:], value) if n == path[0] else x for n, x in enumerate(tree)
    )


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_value_of_the_wrong_type_is_refused_and_nothing_changes(backend, loader, tmp_path, kind):
    def make():
        backend.seed(0)
        model = nn.Linear(2, 2, bias=False)
        optimizer = backend.optimizers.create("adam", model, lr=0.1)
        return backend.runner(
            model,
            optimizer,
            loss="mse",
            metrics={"mae": "mae", "sum": lambda outputs, targets: xaccel.Sum(outputs.sum(0))},
            scaler=backend.loss_scaler(8),
            schedulers=[(torch.optim.lr_scheduler.StepLR(optimizer, 2), "update")],
            callbacks=[xaccel.callbacks.EarlyStopping()],
        )

    train = loader if kind == "indexed" else torch.utils.data.DataLoader(list(zip(X, X)), 4, True)
    trained = make()
    trained.fit(train, loader, updates=4)
    trained.save(tmp_path / "sound")
    sound, runner, tried = files.read(tmp_path / "sound"), make(), 0
    before, drawn = copy.deepcopy(runner.model), backend.generators().get_state()
    for path, value in places(sound.state):
        if value is None and path[-1] == "state":
            continue  # Anything may stand there.
        wrong = [[7]] if isinstance(value, str) or value is None else "wrong"
        state = replaced(sound.state, path, wrong)
        files.write(tmp_path / "altered", dataclasses.replace(sound, state=state))
        try:
            runner.load(tmp_path / "altered")
        except xaccel.CheckpointError:
            tried += 1
        else:
            pytest.fail(f"{path} was loaded as {wrong!r}")
        assert (runner.updates, runner.scaler.value, runner.optimizers[0].state) == (0, 8, {}), path
        assert backend.generators().get_state() == drawn
        assert_identical(runner.model, before)
    assert tried > 110


def test_a_leading_tilde_is_the_home_folder(backend, staged, loader, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    logs = [xaccel.callbacks.JsonLines("~/log.jsonl"), xaccel.callbacks.TensorBoard("~/board")]
    model = nn.Linear(2, 2)
    optimizer = backend.optimizers.create("sgd", model, lr=0.1)
    runner = backend.runner(model, optimizer, loss="mse", callbacks=logs)
    runner.fit(loader, epochs=1, checkpoints=xaccel.Checkpoints("~/runs/a"))
    runner.save("~/by-hand")
    runner.load("~/by-hand")
    backend.save("~/own", {"model": model})
    assert backend.load("~/own", {"model": model}, missing_ok=True)
    made = {"here", "log.jsonl", "board", "runs", "by-hand", "own"}
    assert {path.name for path in tmp_path.iterdir()} == made
    assert not list((tmp_path / "here").iterdir())


def descend(backend, step, model=None, **options):
    model = model or nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return backend.runner(model, backend.optimizers.create("sgd", model, lr=1), step, **options)


def test_a_nan_gradient_under_a_finite_loss_is_never_returned(backend):
    runner = descend(backend, lambda model, x: model(x).sqrt().mean())
    with pytest.raises(xaccel.DivergedError, match="The weight 'weight' is not finite"):
        runner.fit([torch.zeros(1, 1)], epochs=1)


def test_a_nan_parameter_beside_the_model_is_neither_returned_nor_saved(backend, tmp_path):
    model, beside = nn.Linear(1, 1), nn.Parameter(torch.zeros(()))
    optimizer = backend.optimizers.create("sgd", [model, beside], lr=1)
    runner = backend.runner(model, optimizer, lambda model, x: model(x).mean() + beside.sqrt())
    with pytest.raises(xaccel.DivergedError, match="outside the model"):
        runner.train_epoch([torch.zeros(1, 1)])
    with pytest.raises(xaccel.DivergedError, match="nothing was saved"):
        runner.save(tmp_path / "c")


def test_a_buffer_that_turns_nan_displaces_no_checkpoint(backend, tmp_path):
    def step(model, x):
        model.codebook.div_(x.sum())
        return model(x).mean()

    model = nn.Linear(1, 1)
    model.register_buffer("codebook", torch.zeros(2))
    checkpoints = xaccel.Checkpoints(tmp_path, every=1, keep=1)
    batches = [torch.ones(1, 1), torch.zeros(1, 1)]
    with pytest.raises(xaccel.DivergedError, match="'codebook' has turned NaN"):
        descend(backend, step, model).fit(batches, epochs=1, checkpoints=checkpoints)
    assert [path.name[-8:] for path in tmp_path.glob("checkpoint-*")] == ["update-1"]


def test_what_was_nan_from_the_start_and_is_unused_does_not_stop_training(backend):
    model = nn.Linear(1, 1)
    model.spare = nn.Parameter(torch.tensor(math.nan))
    model.register_buffer("unset", torch.tensor(math.nan))
    descend(backend, lambda model, x: model(x).mean(), model).fit([torch.ones(1, 1)], epochs=2)
    assert model.weight.item() == -2


def test_moments_that_overflowed_are_not_saved(backend, tmp_path):
    model = nn.Linear(1, 1)
    optimizer = backend.optimizers.create("adam", model, lr=1)
    runner = backend.runner(model, optimizer, lambda model, x: model(x).mean())
    runner.train_epoch([torch.full((1, 1), 1e30)])
    with pytest.raises(xaccel.DivergedError, match="exp_avg_sq"):
        runner.save(tmp_path / "c")


def test_an_infinite_loss_displaces_no_checkpoint_and_the_mended_run_goes_on(backend, tmp_path):
    def fit(offsets):
        runner = descend(backend, lambda model, batch: model(batch[0]).mean() + batch[1].mean())
        loader = backend.loader((np.ones((60, 1)), offsets), batch_size=1)
        checkpoints = xaccel.Checkpoints(tmp_path, every=10, keep=1)
        return runner.fit(loader, epochs=1, checkpoints=checkpoints), runner.model.weight.item()

    with pytest.raises(xaccel.DivergedError, match="inf"):
        fit(np.where(np.arange(60) == 14, np.inf, 0))
    assert [path.name[-9:] for path in tmp_path.glob("checkpoint-*")] == ["update-10"]
    (result,), weight = fit(np.zeros(60))
    assert (weight, result.loss, result.samples) == (-60, -29.5, 60)


def test_a_checkpoint_that_holds_an_infinite_loss_goes_on(backend, tmp_path, caplog):
    batches, step = [torch.ones(1, 1)] * 4, lambda model, x: model(x).mean()
    first, second = descend(backend, step), descend(backend, step)
    first.train_epoch(batches, max_updates=2)
    first.save(tmp_path / "c")
    saved = files.read(tmp_path / "c")
    for part in ("totals", "period"):
        saved.state["objects"]["progress"][part]["means"]["loss"] = (math.inf, 2.0)
    files.write(tmp_path / "c", saved)
    second.load(tmp_path / "c")
    assert second.train_epoch(batches).loss == -2.5
    assert "saved loss of this epoch is not finite" in caplog.text


@pytest.mark.parametrize("frozen", [True, False])
def test_a_mask_among_the_parameters_is_trained_beside_and_saved(backend, tmp_path, frozen):
    def fit(epochs):
        model = nn.Linear(1, 2)
        model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=not frozen)
        runner = descend(backend, lambda m, x: (m(x) + m.mask).logsumexp(1).mean(), model)
        runner.fit([torch.ones(1, 1)], epochs=epochs, checkpoints=xaccel.Checkpoints(tmp_path))
        return model

    fit(1)
    model = fit(2)
    assert (model.weight.tolist(), model.mask[1].item()) == ([[-2], [0]], -math.inf)


def test_a_restarted_run_without_a_checkpoint_says_so(backend, monkeypatch, caplog):
    monkeypatch.setenv("XACCEL_RESTARTS", "1")
    model = torch.nn.Linear(1, 1)
    runner = backend.runner(model, torch.optim.SGD(model.parameters(), 0.1), loss="mse")
    runner.train_epoch([(torch.ones(1, 1), torch.ones(1, 1))])
    assert "no checkpoint to resume from" in caplog.text


@pytest.mark.parametrize("failed", [False, True])
def test_a_rank_that_has_failed_does_not_wait_to_leave_its_group(monkeypatch, failed):
    left = []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: left.append(True))
    monkeypatch.setattr(groups, "sys", types.SimpleNamespace(**{"last_value": 1} if failed else {}))
    groups._leave()
    assert left == [True] * (not failed)
