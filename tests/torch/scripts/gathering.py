"""Contrastive losses on several ranks of any torch device, against plain torch on the host.

It fails if a result is wrong. Other scripts call it, and it runs alone on any number of ranks.
"""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import xaccel

backend = xaccel.get_backend()
random = torch.Generator().manual_seed(0)
DATA = (*torch.randn(2, 11, 3, generator=random), torch.arange(11))
SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.spare = (nn.Linear(3, 4) for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, a, b):
        return self.left(a) / self.temperature, self.right(b)


backend.seed(0)
START = Towers()


def row_losses(model, batch, gather):
    """Each row's loss for finding its partner among every rank's rows, in both directions."""
    *inputs, ids = batch
    a, b = model(*inputs)
    every_a, every_b = gather(a), gather(b)
    partners = (ids[:, None] == gather(ids)).float().argmax(1)
    pairs = (a @ every_b.T, b @ every_a.T)
    return sum(cross_entropy(logits, partners, reduction="none") for logits in pairs)


def own_rows(model, batch, gather):
    return xaccel.Mean(row_losses(model, batch, gather).sum(), len(batch[0]))


def all_rows(model, batch, gather):
    """Every rank computes the whole batch's loss. One gather is used for nothing."""
    a, b = map(gather, model(*batch[:2]))
    gather(model.spare(batch[0]))
    return cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))


def masked(model, batch, gather, count=lambda tensor: tensor):
    """Only the first rank's rows count. Elsewhere the mean is 0 / 0, yet rows are negatives."""
    kept = (batch[2] % 5 < 2).float()
    mean = (row_losses(model, batch, gather) * kept).sum() / kept.sum()
    return xaccel.Mean(mean * kept.sum(), count(kept.sum()))


def shallow(model, batch, gather):
    """The model's own division is close to the loss, and must not be masked with the loss's."""
    a, kept = model(*batch[:2])[0], (batch[2] % 5 < 2).float()
    return xaccel.Mean((a * gather(a).sum(0) * kept[:, None]).sum() / 10, kept.sum())


def recomputed(model, batch, gather):
    losses = checkpoint(row_losses, model, batch, gather, use_reentrant=False)
    return xaccel.Mean(losses.sum(), len(losses))


def with_gather(loss):
    return lambda model, batch: loss(model, batch, functools.partial(backend.gather, grad=True))


def reference(phases, size, accumulate):
    """One process's weights after an epoch. A phase is a loss and the name of what it trains."""
    model = copy.deepcopy(START)
    optimizers = [torch.optim.SGD(model.get_submodule(n).parameters(), **SGD) for _, n in phases]
    batches = list(zip(*(column.split(size) for column in DATA)))
    for start in range(0, len(batches), accumulate):
        for (loss, _), optimizer in zip(phases, optimizers):
            means = []
            for batch in batches[start : start + accumulate]:
                found, rows = loss(model, batch, lambda tensor: tensor), len(batch[0])
                means.append(found if isinstance(found, tuple) else (found * rows, rows))
            model.zero_grad()
            (sum(total for total, _ in means) / sum(count for _, count in means)).backward()
            optimizer.step()
    return model


def expect_same(model, expected, tolerance=1e-6):
    found = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, expected.state_dict(), atol=tolerance, rtol=0)


def make(step, on=backend, **options):
    model = copy.deepcopy(START)
    optimizer = on.optimizers.create("sgd", model, **SGD)
    return on.runner(model, optimizer, step, progress=False, **options)


def loader(size):
    return backend.loader(DATA, global_batch_size=size)


def steps_match_one_process():
    for loss in (own_rows, all_rows, masked, functools.partial(masked, count=int), shallow):
        for accumulate in (1, 3):
            runner = make(with_gather(loss), accumulate=accumulate)
            runner.train_epoch(loader(5))
            expect_same(runner.model, reference([(loss, "")], 5, accumulate))
    runner = make(with_gather(recomputed))
    runner.train_epoch(loader(5))
    expect_same(runner.model, reference([(own_rows, "")], 5, 1))


def phases_match_one_process():
    model, parts = copy.deepcopy(START), [(own_rows, "left"), (all_rows, "right")]
    phases = [
        xaccel.Phase(
            name,
            backend.optimizers.create("sgd", model.get_submodule(name), **SGD),
            with_gather(loss),
        )
        for loss, name in parts
    ]
    runner = backend.runner(model, phases=phases, accumulate=2, progress=False)
    runner.train_epoch(loader(2))
    expected = reference(parts, 2, 2)
    expect_same(model, expected)
    batches = zip(*(column.split(2) for column in DATA))
    losses = torch.cat([row_losses(expected, batch, lambda tensor: tensor) for batch in batches])
    assert runner.evaluate(loader(2)).loss == pytest.approx(losses.mean().item(), abs=1e-6)
    found = runner.predict(loader(2), with_gather(row_losses))
    assert found == pytest.approx(losses.detach().numpy(), abs=1e-5)


def an_overflow_in_fp16_is_skipped_by_all():
    half = xaccel.get_backend(precision="fp16")
    runner = make(with_gather(own_rows), half, scaler=half.loss_scaler(256.0), accumulate=2)
    assert runner.train_epoch(loader(5)).skipped == 0
    expect_same(runner.model, reference([(own_rows, "")], 5, 2), 2e-3)
    runner = make(with_gather(own_rows), half, scaler=half.loss_scaler(2.0**30), accumulate=3)
    assert runner.train_epoch(loader(5)).skipped == 1
    expect_same(runner.model, START, 0)


def ones_own_loop_accumulates():
    model = copy.deepcopy(START)
    prepared, optimizer = backend.prepare(model), backend.optimizers.create("sgd", model, **SGD)
    scaler = backend.loss_scaler()
    for n, batch in enumerate(loader(5)):  # The last has one row.
        with backend.no_sync(prepared) if n < 2 else contextlib.nullcontext():
            total = with_gather(row_losses)(prepared, batch).sum()
            scaler.scale(total * backend.world_size / 11).backward()
        gradients = backend.gather(model.left.weight.grad[None])
        assert bool((gradients == gradients[0]).all()) == (n == 2)
    scaler.step(optimizer)
    expect_same(model, reference([(own_rows, "")], 5, 3))
    with pytest.raises(xaccel.ConfigError, match="prepare returned"):
        backend.no_sync(model)


def a_compiled_model_is_prepared_once():
    prepared = backend.prepare(torch.compile(copy.deepcopy(START), backend="eager"))
    assert isinstance(prepared, nn.parallel.DistributedDataParallel)
    outside = torch.compile(prepared, backend="eager")
    assert (backend.prepare(prepared), backend.prepare(outside)) == (prepared, outside)
    with backend.no_sync(outside):
        assert not prepared.require_backward_grad_sync


def a_rank_without_rows_adds_no_collective_on_the_device():
    counts = []

    class Count(xaccel.Callback):
        def on_update(self, runner):
            counts.append(backend.groups.device._get_sequence_number_for_group())

    runner = make(lambda model, batch: model(*batch[:2])[0].mean(), callbacks=[Count()])
    runner.train_epoch(loader(1))  # The first rank alone has a row.
    assert counts == list(range(counts[0], counts[0] + 11))


def a_step_may_first_gather_when_a_rank_has_no_rows():
    def step(model, batch):
        a, _ = model(*batch[:2])
        return (backend.gather(a, grad=True) if batch[2][0] == 10 else a).square().sum(1).mean()

    def plain(model, batch, gather):
        return model(*batch[:2])[0].square().sum(1).mean()

    runner = make(step)
    runner.train_epoch(loader(5))
    expect_same(runner.model, reference([(plain, "")], 5, 1))


def any_dtype_is_joined_and_mistakes_are_explained():
    rank, everyone = backend.rank, torch.arange(backend.world_size)
    for dtype in (torch.bool, torch.int16, torch.float16):
        joined = backend.gather(torch.tensor(rank, dtype=dtype, device=backend.device), grad=True)
        assert (joined.dtype, joined.device) == (dtype, backend.device)
        assert joined.tolist() == everyone.to(dtype).tolist()
    mine = torch.ones(rank, 2, dtype=torch.float16) if rank else torch.empty(0)
    joined = backend.gather(mine, grad=True)
    assert (joined.shape, joined.dtype, joined.is_cpu) == ((everyone.sum(), 2), torch.float16, True)
    assert backend.gather(torch.empty(0, 2), grad=True).shape == (0, 2)
    with pytest.raises(xaccel.DataError, match=r"shape \(1,\) in float32 and rows of shape \(2,\)"):
        backend.gather(torch.ones(1, rank + 1), grad=True)

    def step(model, batch):
        a, _ = model(*batch[:2])
        return sum(backend.gather(a, grad=True).sum() for _ in range(1 + backend.is_main))

    with pytest.raises(xaccel.ConfigError, match=r"rank 0 is at gather\(grad=True\) and rank"):
        make(step).train_epoch(loader(5))


def a_compiled_step_matches_one_process():
    def step(model, batch):
        a, b = model(*batch[:2])
        return (a @ backend.gather(b, grad=True).T).square().sum(1).mean()

    def plain(model, batch, gather):
        a, b = model(*batch[:2])
        return (a @ b.T).square().sum(1).mean()

    with mock.patch.object(backend, "compiler", "aot_eager"):
        runner = make(step, compile=True)
    runner.train_epoch(loader(2))
    expect_same(runner.model, reference([(plain, "")], 2, 1))


def main():
    steps_match_one_process()
    phases_match_one_process()
    an_overflow_in_fp16_is_skipped_by_all()
    ones_own_loop_accumulates()
    a_compiled_model_is_prepared_once()
    a_rank_without_rows_adds_no_collective_on_the_device()
    a_step_may_first_gather_when_a_rank_has_no_rows()
    any_dtype_is_joined_and_mistakes_are_explained()


if __name__ == "__main__":
    main()
    a_compiled_step_matches_one_process()
    backend.print("All hold.")
