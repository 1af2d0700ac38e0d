"""`xaccel run -n N table_cases.py FOLDER [CASE...]`: whole and split tables, on any rank count."""

import contextlib
import copy
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from table_problems import (
    ADAGRAD,
    IDS,
    TARGETS,
    WEIGHTS,
    Clicks,
    assert_same,
    plain,
    step,
    updates_of,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xaccel
import xaccel_sim
from xaccel.checkpoints.files import plain_weights
from xaccel.cli import main

CASES = {}
backend = xaccel.get_backend() if __name__ == "__main__" else None


def case(function):
    CASES[function.__name__] = function
    return function


def split(model):
    return backend.shard_tables(model)


def both_ways(make=Clicks):
    return [make(), split(make())]


def create(model, *, name, lazy=True, **settings):
    return backend.optimizers.create(name, model, lazy=lazy, **settings)


def runner_for(model, settings=ADAGRAD, step=step, **options):
    return backend.runner(model, create(model, **settings), step, progress=False, **options)


def loader(size, ids=IDS, **options):
    return backend.loader((ids, TARGETS, WEIGHTS), global_batch_size=size, **options)


class Columns(nn.Module):
    """It has nothing but tables."""

    def __init__(self, rows=11, count=4):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.Embedding(rows, 4, sparse=True) for _ in range(count))
        for table in self.tables:
            nn.init.uniform_(table.weight, -0.5, 0.5)

    def forward(self, ids):
        vectors = [table(ids[:, n % 4]) for n, table in enumerate(self.tables)]
        return torch.stack(vectors).sum(0).square().mean(1)


class Largest(TorchDispatchMode):
    """The most elements that any operator has made, or has read without choosing among them."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        given = {id(each) for each in tree_leaves(args)}
        seen = [each for each in tree_leaves(result) if id(each) not in given and not func.is_view]
        if not (func.is_view or name.startswith(("index_", "embedding"))):
            seen += tree_leaves(args)
        dense = [x for x in seen if isinstance(x, torch.Tensor) and not (x.is_sparse or x.is_meta)]
        self.elements = max([self.elements, *(backend.own_rows(x).numel() for x in dense)])
        return result


@case
def lazy_optimizers_change_only_the_rows_that_were_looked_up(folder):
    """The last batch has one row, and some ranks' rows have no weight."""
    for settings in (
        ADAGRAD | {"lr_decay": 0.1},
        {"name": "sgd", "lr": 0.1},
        {"name": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1},
        {"name": "adamw", "lr": 0.01, "eps": 1e-3, "amsgrad": True},
        {"name": "rmsprop", "lr": 0.01, "eps": 1e-2, "momentum": 0.5, "centered": True},
    ):
        expected = plain(Clicks(), updates_of(4), **settings)
        for model in both_ways():
            runner_for(model, settings).train_epoch(loader(4))
            assert_same(backend, model, expected)


@case
def without_lazy_the_result_is_the_dense_one_with_torchs_own_optimizer_too(folder):
    settings = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "lazy": False}
    expected = plain(Clicks(), updates_of(4), **settings)
    for model in both_ways():
        runner_for(model, settings).train_epoch(loader(4))
        assert_same(backend, model, expected)
    model = split(Clicks())
    backend.runner(model, torch.optim.SGD(model.parameters(), lr=0.1), step).train_epoch(loader(4))
    assert_same(backend, model, plain(Clicks(), updates_of(4), name="sgd", lr=0.1))


@case
def sparse_adam_moves_a_row_whose_sample_has_no_weight(folder):
    if backend.device.type == "npu":
        return
    found = []
    for is_ours in (True, False):
        model = Columns()
        optimizer = torch.optim.SparseAdam(list(model.parameters()), lr=0.1, eps=1e-3)
        if is_ours:
            backend.runner(model, optimizer, step).train_epoch(loader(2))
        for rows in () if is_ours else updates_of(2):
            total, count = step(model, [torch.tensor(x[rows]) for x in (IDS, TARGETS, WEIGHTS)])
            (total / max(count, 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(model)
    assert_same(backend, *found)


@case
def micro_batches_accumulation_and_clipping_keep_the_weights(folder):
    expected = plain(Clicks(), updates_of(10), clip_norm=0.3, **ADAGRAD)
    for model in both_ways():
        runner = runner_for(model, clip_norm=0.3, accumulate=2)
        runner.train_epoch(loader(5, micro_batch_size=1))
        assert_same(backend, model, expected)


@case
def in_fp16_an_overflow_in_one_ranks_rows_skips_the_update_on_all(folder):
    def overflowing(model, batch):
        """Only the gradient of row 10 of one table, which the first two updates look up."""
        ids = batch[0]
        vectors = model.tables[0](ids[:, 0]).half()
        vectors = vectors * torch.where(ids[:, :1] == 10, 6e4, 1).half()
        return step(lambda ids: model(ids) + vectors.float().sum(1) * 0.01, batch)

    ids = np.where(np.isin(np.arange(13), [0, 7])[:, None], 10, IDS % 10)
    for model in both_ways(Columns):
        scaler = backend.loss_scaler(64.0, dynamic=False)
        runner = runner_for(model, step=overflowing, precision="fp16", scaler=scaler, clip_norm=1.0)
        result = runner.train_epoch(loader(4, ids))
        assert (result.updates, result.skipped) == (2, 2)

        def like(model, batch):
            return overflowing(model, [batch[0] % 10, *batch[1:]])

        expected = plain(Columns(), updates_of(4)[2:], step=like, clip_norm=1.0, **ADAGRAD)
        assert_same(backend, model, expected, 1e-5)


@case
def evaluation_and_prediction_end_although_ranks_have_unequal_batches(folder):
    runner = runner_for(split(Clicks(seed=backend.rank)))  # Rank 0's values count.
    with torch.no_grad():
        outputs = Clicks()(torch.from_numpy(IDS)).numpy()
    loss = ((outputs - TARGETS) ** 2 * WEIGHTS).sum() / WEIGHTS.sum()
    for options in ({}, {"micro_batch_size": 3}):
        assert runner.evaluate(loader(4, **options)).loss == pytest.approx(loss, rel=1e-5)
        predicted = runner.predict(backend.loader(IDS, global_batch_size=4, **options))
        np.testing.assert_allclose(predicted, outputs, atol=1e-6)


@case
def ranks_may_make_different_lookups_and_gather_between_them(folder):
    def one_by_one(model, batch):
        return step(lambda ids: torch.cat([model(row[None]) for row in ids]), batch)

    def gathering(model, batch):
        first = backend.gather(model(batch[0]), grad=True)
        return step(lambda ids: model(ids.flip(1)) + first.mean(), batch)

    def whole(model, batch):
        return step(lambda ids: model(ids.flip(1)) + model(ids).mean(), batch)

    for ours, theirs in ((one_by_one, step), (gathering, whole)):
        runner = runner_for(model := split(Columns()), step=ours)
        runner.train_epoch(loader(4))
        runner.evaluate(loader(4))
        assert_same(backend, model, plain(Columns(), updates_of(4), step=theirs, **ADAGRAD))


@case
def a_table_that_is_also_used_whole_gets_the_dense_gradient(folder):
    def tied(model, batch):
        return step(lambda ids: model(ids) + model.tables[0].weight.square().mean(), batch)

    runner_for(model := Columns(), step=tied).train_epoch(loader(4))
    assert_same(backend, model, plain(Columns(), updates_of(4), step=tied, **ADAGRAD))


@case
def ones_own_loop_gets_the_same_weights(folder):
    for make in (Clicks, Columns):
        expected = plain(make(), updates_of(8), clip_norm=0.3, **ADAGRAD)
        for model in both_ways(make):
            wrapped, scaler = backend.prepare(model), backend.loss_scaler(4.0)
            optimizer = create(model, **ADAGRAD)
            for batch in loader(8):
                scaler.scale(step(wrapped, batch)).backward()
                scaler.step(optimizer, clip_norm=0.3)
            assert_same(backend, model, expected)
            if backend.is_main:  # The others answer from the barrier.
                model(backend.to_device(IDS))
            backend.barrier()
    if backend.is_main:
        model(backend.to_device(IDS))
    backend.save(folder, {"model": model})


@case
def a_bare_step_follows_passes_with_and_without_sync(folder):
    def unweighted(model, batch):
        return step(model, [*batch[:2], torch.ones_like(batch[2])])

    expected = plain(Columns(), [np.arange(12)] * 2, step=unweighted, **ADAGRAD)
    for model in both_ways(Columns):
        wrapped, optimizer = backend.prepare(model), create(model, **ADAGRAD)
        for scope in (backend.no_sync(wrapped), contextlib.nullcontext()):
            optimizer.zero_grad(set_to_none=False)
            for number, batch in enumerate(loader(6, drop_last=True)):
                with contextlib.nullcontext() if number else scope:
                    total, count = unweighted(wrapped, batch)
                    (total / count / 2).backward()
            optimizer.step()
        assert_same(backend, model, expected)


@case
def shard_divides_the_rest(folder):
    with pytest.raises(xaccel.ConfigError, match=r"'twice' is a sparse table.*shard_tables"):
        backend.shard(Clicks())
    expected = plain(Clicks(), updates_of(4), clip_norm=0.3, **ADAGRAD)
    model = backend.shard(split(Clicks()), recompute=True)
    runner = runner_for(model, clip_norm=0.3)
    runner.train_epoch(loader(4, micro_batch_size=3))
    assert_same(backend, model, expected)
    predicted = runner.predict(backend.loader(IDS, global_batch_size=4))
    np.testing.assert_allclose(predicted, expected(torch.from_numpy(IDS)).detach(), atol=1e-5)
    backend.save(folder, {"model": model})
    assert_same(backend, backend.shard(split(Clicks(1)), weights=folder), expected)
    wrapped, scaler = backend.prepare(backend.shard(split(Clicks()))), backend.loss_scaler(4.0)
    optimizer = create(wrapped, **ADAGRAD)
    for batch in loader(8):
        scaler.scale(step(wrapped, batch)).backward()
        scaler.step(optimizer)
    assert_same(backend, wrapped, plain(Clicks(), updates_of(8), **ADAGRAD))


@case
def a_frozen_table_stays_and_is_saved_in_parts(folder):
    def make():
        model = Columns(rows=30_000)
        model.tables[0].requires_grad_(False)
        return model

    runner = runner_for(model := split(make()))
    with Largest() as largest:
        runner.fit(loader(4), epochs=1, checkpoints=xaccel.Checkpoints(folder, frozen=False))
    assert largest.elements == 4 * 30_000 // backend.world_size, largest.elements
    assert_same(backend, model, plain(make(), updates_of(4), **ADAGRAD))


@case
def a_frozen_bag_stays_while_its_per_sample_weights_learn(folder):
    class Weighted(Columns):
        def __init__(self):
            super().__init__(count=1)
            self.bag = nn.EmbeddingBag(11, 4, mode="sum", sparse=True).requires_grad_(False)
            self.importance = nn.Parameter(torch.rand(4))

        def forward(self, ids):
            first, weights = self.tables[0](ids[:, 0]), self.importance.expand(len(ids), 4)
            return (first + self.bag(ids, per_sample_weights=weights)).mean(1)

    runner_for(model := split(Weighted())).train_epoch(loader(4))
    assert_same(backend, model, plain(Weighted(), updates_of(4), **ADAGRAD))


@case
def a_forward_pass_that_fails_leaves_no_lookup_behind(folder):
    model, ids = split(Columns()), backend.to_device(IDS)
    with pytest.raises(IndexError):
        model(ids[:, :2] + 11)  # It has too few columns.
    with torch.no_grad():
        found, expected = backend.to_numpy(model(ids)), Columns()(torch.from_numpy(IDS))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@case
def an_id_out_of_range_names_its_table_on_every_rank(folder):
    runner = runner_for(model := split(Columns()))
    for row, wrong in ((0, 11), (3, -1)):
        ids = IDS.copy()
        ids[row, 2] = wrong
        for call in (runner_for(model).train_epoch, runner.evaluate):
            with pytest.raises(xaccel.DataError, match=rf"id {wrong} .* 'tables\.2', which has 11"):
                call(loader(4, ids))
    runner.train_epoch(loader(4))
    assert_same(backend, model, plain(Columns(), updates_of(4), **ADAGRAD))


@case
def all_tables_share_one_exchange_and_one_read_back(folder):
    def counted(model):
        runner, batches = runner_for(model, clip_norm=1.0), list(loader(6, drop_last=True))
        runner.train_epoch(batches)
        found = []
        for times in (1, 2):
            before = xaccel_sim.host_syncs() if backend.simulated else 0
            with (
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as rows,
                mock.patch.object(backend.ranks, "swap", wraps=backend.ranks.swap) as on_hosts,
            ):
                runner.train_epoch(batches * times)
            calls = rows.call_count + on_hosts.call_count
            found.append([calls, xaccel_sim.host_syncs() - before if backend.simulated else 0])
        return tuple(np.diff(found, axis=0)[0] / len(batches))

    # An exchange is a message of ids and one of rows. Alone, ids are read once more, to be checked.
    others, reads = backend.world_size > 1, backend.simulated
    assert counted(Columns(count=26)) == (2 * others, reads)
    assert counted(split(Columns(count=26))) == (4 * others, reads * (2 - others))


@case
def an_update_and_its_checks_touch_nothing_of_a_tables_size(folder):
    for model in both_ways(lambda: Columns(rows=30_000, count=2)):
        options = {"scaler": backend.loss_scaler(8.0), "clip_norm": 0.1, "accumulate": 2}
        runner = runner_for(model, {"name": "adamw", "lr": 0.1}, **options)
        data = loader(4, micro_batch_size=1)
        runner.train_epoch(data)
        with Largest() as largest:
            runner.train_epoch(data)
        assert 0 < largest.elements < 1000


@case
def a_row_that_turns_nan_is_found(folder):
    def root(model, batch):
        return (model(batch[0]) * 0).sqrt().mean() if poisoned else model(batch[0]).mean()

    for model in both_ways(Columns):
        poisoned, runner = False, runner_for(model, step=root)
        runner.train_epoch(loader(13))
        poisoned = True
        with pytest.raises(xaccel.DivergedError, match="not finite"):
            runner.train_epoch(loader(13))


@case
def starting_values_follow_the_seed_and_no_rank_holds_a_table(folder):
    rows = 900_000
    with backend.empty_weights():
        model = nn.ModuleList([Columns(rows, 1), nn.Linear(2, 2)])
    with Largest() as largest:
        split(model)
        objects = {"model": model, "optimizer": create(model, **ADAGRAD)}
        backend.save(folder, objects)
        backend.load(folder, objects)
    assert largest.elements == 4 * rows // backend.world_size, largest.elements
    values = backend.to_numpy(model[0].tables[0].weight)
    assert values.shape == (rows, 4)
    assert (values.min(), values.max()) == pytest.approx((-0.5, 0.5), abs=1e-4)
    if backend.is_main:
        main(["export", str(folder), str(folder.with_name("exported"))])
        exported = plain_weights.read(folder.with_name("exported"))["0.tables.0.weight"]
        np.testing.assert_array_equal(exported.array, values)
        sample = np.append(values[::997], backend.to_numpy(model[1].weight))
        if not (first := folder.parent.parent / "start.npy").exists():
            np.save(first, sample)
        np.testing.assert_array_equal(sample, np.load(first))  # As in the other jobs.


@case
def a_run_continues_on_any_rank_count_split_or_not(folder):
    """Each job adds two updates to a run that jobs of other sizes share."""
    shared = folder.parent.parent / "shared run"
    settings = {"name": "adam", "lr": 0.01, "eps": 1e-3}
    for model in both_ways():
        saved = [int(path.name.rpartition("-")[2]) for path in shared.glob("checkpoint-*")]
        done = backend.all_reduce(max(saved, default=0), "min")
        checkpoints = xaccel.Checkpoints(shared)
        runner_for(model, settings).fit(loader(4), updates=done + 1, checkpoints=checkpoints)
        assert_same(backend, model, plain(Clicks(), (updates_of(4) * 9)[: done + 1], **settings))


@case
def what_cannot_be_right_is_refused(folder):
    def refused(words, function, *arguments):
        with pytest.raises(xaccel.ConfigError, match=words):
            function(*arguments)

    tied = nn.Sequential(nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    refused("shares its weight with '1'", split, tied)
    refused("no table to split", split, nn.Embedding(4, 4))
    refused("max_norm", split, nn.Embedding(4, 4, sparse=True, max_norm=1))
    refused("'top', which is no nn.Embedding", backend.shard_tables, Clicks(), ["top"])
    model, vector = Columns(), torch.ones(4, device=backend.device)
    early = torch.optim.SGD(model.parameters(), lr=0.1)
    refused("split already", split, split(model))
    if backend.world_size > 1:
        refused("made before", early.step)
        scores = runner_for(model, step=lambda m, _: (m.tables[0].weight @ vector).sum())
        penalty = runner_for(model, step=lambda m, _: m.tables[0].weight.square().sum())
        for call in (scores.evaluate, penalty.train_epoch):
            refused("uses a split table's weight itself", call, loader(6, drop_last=True))
        for fill in (nn.init.normal_, nn.init.eye_):
            refused("before backend.shard_tables", fill, model.tables[0].weight)
        refused("cannot be copied", copy.deepcopy, model)
        refused("lazy=True", torch.optim.SparseAdam(list(model.parameters())).step)


if __name__ == "__main__":
    root, outcomes = Path(sys.argv[1]), {}
    for name in sys.argv[2:] or CASES:
        try:
            CASES[name](root / name)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise
        finally:
            (root / f"{backend.rank}.json").write_text(json.dumps(outcomes))
