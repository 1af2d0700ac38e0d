"""What the loop does between the parts of an update, and when one of them raises."""

import gc
import weakref

import pytest
import torch
from torch import nn

import xaccel
from xaccel.callbacks import Log

ONES = [torch.ones(1, 1)] * 4


def descend(backend, step=lambda model, x: model(x).sum(), **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return backend.runner(model, torch.optim.SGD(model.parameters(), 1), step, **options)


def test_phases_read_all_of_an_updates_batches_first_even_if_one_alone_is_due(backend):
    def batches():
        for batch in ONES:
            events.append("read")
            yield batch

    def step(model, x):
        events.append("step")
        return sum(part(x).sum() for part in model)

    events, model = [], nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    phases = [
        xaccel.Phase(str(n), torch.optim.SGD(model[n].parameters(), 1), step, every=n + 1)
        for n in range(2)
    ]
    backend.runner(model, phases=phases, accumulate=2).train_epoch(batches())
    assert events == ["read"] * 2 + ["step"] * 4 + ["read"] * 2 + ["step"] * 2


def test_a_log_writes_in_its_turn_among_the_callbacks(backend):
    class Halve(xaccel.Callback):
        def on_update(self, runner):
            runner.optimizers[0].param_groups[0]["lr"] /= 2

    before, after = [], []
    callbacks = [Log(before.append, every=1), Halve(), Log(after.append, every=1)]
    descend(backend, callbacks=callbacks).train_epoch(ONES, max_updates=2)
    assert [record["lr"] for record in before + after] == [1, 0.5, 0.5, 0.25]


def test_an_update_whose_metric_is_refused_is_still_counted_once(backend):
    def step(model, x):
        return {"loss": model(x).sum(), "n": xaccel.Sum(torch.ones(1 + (runner.updates == 2)))}

    runner = descend(backend, step)
    with pytest.raises(xaccel.DataError, match="shape"):
        runner.train_epoch(ONES)
    assert runner.train_epoch(ONES).samples == runner.updates == 4
    assert runner.model.weight.item() == -4


def test_a_dropped_runner_lets_go_of_its_paused_loader_at_once(backend):
    runner, loader = descend(backend), backend.loader(torch.ones(4, 1), batch_size=1)
    runner.train_epoch(loader, max_updates=1)
    data = weakref.ref(runner._data)
    gc.disable()
    try:
        del runner
        assert data() is None
    finally:
        gc.enable()
