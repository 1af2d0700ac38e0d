"""`compile="update"` runs several updates in one call, and nothing can tell."""

import numpy as np
import pytest
import tensorflow as tf

import xaccel
from xaccel.callbacks import Log
from xaccel.training.look_ahead import LookAhead
from xaccel_tf.training.looped_updates import _Loop


@pytest.fixture
def calls(monkeypatch):
    """The updates of each call."""
    counts, run = [], _Loop.run

    def counted(*arguments):
        found = run(*arguments)
        counts.append(len(found))
        return found

    monkeypatch.setattr(_Loop, "run", counted)
    return counts


def make(backend, compile, **options):
    backend.seed(0)
    layers, random = tf.keras.layers, np.random.RandomState(0)
    hidden = [
        layers.Dense(8, use_bias=False),
        layers.BatchNormalization(),
        layers.Activation("tanh"),
    ]
    model = tf.keras.Sequential([tf.keras.Input((4,)), *hidden, layers.Dense(3)])
    for weight in model.trainable_weights:
        weight.assign(random.randn(*weight.shape))
    schedule = xaccel.schedules.cosine(60, per="update")
    optimizer = backend.optimizers.create("sgd", model, lr=0.1, momentum=0.9, schedule=schedule)
    arrays = random.randn(163, 4), random.randint(3, size=163)  # The last batch is short.
    options.update(loss="cross_entropy", metrics=["accuracy"], clip_norm=0.5, compile=compile)
    runner = backend.runner(model, optimizer, **options)
    return runner, backend.loader(arrays, batch_size=8, shuffle=True)


def test_saves_logs_and_schedules_fall_on_their_updates(backend, tmp_path, calls):
    expected, found = [], []
    eager, data = make(backend, False, callbacks=[Log(expected.append, every=10)])
    eager.fit(data, epochs=3)
    assert not calls

    checkpoints = xaccel.Checkpoints(tmp_path, every=13, keep=None)
    for compile, updates in (("update", 50), (False, 63)):
        runner, data = make(backend, compile, callbacks=[Log(found.append, every=10)])
        runner.fit(data, updates=updates, checkpoints=checkpoints)
    assert sum(calls) == 50 - 5  # A log's own update runs alone.
    assert max(calls) > 1
    saved = {int(folder.name.rpartition("-")[2]) for folder in tmp_path.glob("checkpoint-*")}
    assert saved == {13, 21, 26, 39, 42, 50, 52, 63}
    for ours, theirs in zip(runner.model.weights, eager.model.weights):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=1e-5)
    for key in ("updates", "lr", "loss", "recent_loss", "grad_norm", "samples"):
        ours, theirs = ([record.get(key, 0) for record in each] for each in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_callback_sees_every_update_and_stops_after_its_own(backend, calls):
    class Stopper(xaccel.Callback):
        def on_update(self, runner):
            seen.append(runner.updates)
            if runner.updates == 5:
                runner.stop()

    seen = []
    runner, data = make(backend, "update", callbacks=[Stopper()])
    runner.fit(data, epochs=1)
    assert (seen, calls) == ([1, 2, 3, 4, 5], [])


def test_dropout_and_nested_results_do_not_depend_on_the_calls_lengths(backend):
    def step(model, batch, training):
        outputs = model(batch["x"], training=training)
        return {"loss": tf.reduce_mean(outputs**2), "sum": xaccel.Sum(tf.reduce_sum(outputs, 0))}

    results = []
    for pauses in ([9], [1, 3, 9]):
        backend.seed(0)
        layers = [
            tf.keras.layers.Dropout(0.5, seed=1),
            tf.keras.layers.Dense(2, kernel_initializer="ones"),
        ]
        model = tf.keras.Sequential([tf.keras.Input((3,)), *layers])
        optimizer = backend.optimizers.create("adamw", model, lr=0.01)
        runner = backend.runner(model, optimizer, step, compile="update")
        data = backend.loader({"x": np.ones((36, 3))}, batch_size=4)
        (result,) = [runner.fit(data, updates=updates) for updates in pauses][-1]
        results.append((model.weights[0].numpy().tolist(), result.metrics["sum"].tolist()))
    assert results[0][0] == results[1][0]
    assert results[0][1] == pytest.approx(results[1][1])


@pytest.mark.parametrize(("mebibytes", "offered"), [(1, {3}), (3, set())])
def test_no_more_batches_are_read_ahead_than_the_graph_can_take(
    backend, monkeypatch, mebibytes, offered
):
    asked, offer = set(), LookAhead._offer
    monkeypatch.setattr(
        LookAhead, "_offer", lambda self, until, n: asked.add(n) or offer(self, until, n)
    )
    model = tf.Module()
    model.w = tf.Variable(0.0)
    optimizer = backend.optimizers.create("sgd", model, lr=1.0)
    runner = backend.runner(model, optimizer, lambda m, x: m.w * x[0, 0], compile="update")
    runner.train_epoch(backend.loader(np.ones((5, mebibytes * 2**18), np.float32), batch_size=1))
    assert (asked, model.w.numpy()) == (offered, -5)  # A graph takes 4 MiB of batches.


def test_a_later_epoch_starts_with_calls_as_long_as_the_last_ones(backend, monkeypatch, calls):
    monkeypatch.setattr("xaccel.training.look_ahead._SECONDS_A_CALL", np.inf)
    runner, data = make(backend, "update")
    runner.fit(data, epochs=2)
    assert calls == [2, 4, 8, 6, 1, 20, 1]  # An epoch has 20 whole batches, and a short one.
