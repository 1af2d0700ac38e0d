import itertools
import random

import numpy as np
import pytest

import xaccel
from xaccel.loading import rank_split as sharding
from xaccel.loading.rank_split import RankSplit


class Sampler(xaccel.ShardedSampler):
    def as_dataset(self):
        return list(self)


def make(size, batch=1, rank=0, world=1, *, drop_last=False, contiguous=False, **options):
    shards = RankSplit.checked(None, batch, rank, world, drop_last, contiguous)
    return Sampler(size, shards, **{"shuffle": True, "seed": 3, "epochs": 1, **options})


@pytest.fixture(params=[5, 16384], ids=["many chunks", "one chunk"])
def cases(request, monkeypatch):
    monkeypatch.setattr(sharding, "_CHUNK", request.param)
    draw = random.Random(0)
    sizes = [draw.randint(1, 60) for _ in range(150)]
    return [
        (size, draw.randint(1, size + 2), draw.randint(1, 5), draw.randint(1, 3), draw)
        for size in sizes
    ]


def test_ranks_partition_each_global_batch(cases):
    for size, batch, world, epochs, draw in cases:
        drop_last = batch <= size and draw.random() < 0.5
        whole, expected = make(size), []
        for _ in range(epochs):
            order = list(whole)
            batches = [order[start : start + batch] for start in range(0, size, batch)]
            expected += [each for each in batches if len(each) == batch or not drop_last]
        ranks = [
            make(size, batch, r, world, drop_last=drop_last, epochs=epochs) for r in range(world)
        ]
        shares = [[part.tolist() for part in sampler.batches()] for sampler in ranks]
        assert {len(share) for share in shares} == {len(expected)}
        for parts, global_batch in zip(zip(*shares), expected):
            assert list(itertools.chain(*parts)) == global_batch
            assert max(map(len, parts)) - min(map(len, parts)) <= 1
        for sampler, share in zip(ranks, shares):
            assert sampler.epoch == epochs
            sampler.set_epoch(0)
            assert len(sampler) == sum(map(len, share))
            assert list(sampler) == list(itertools.chain(*share))


@pytest.mark.parametrize("contiguous", [False, True])
def test_seek_equals_skipping_batches(cases, contiguous):
    for size, batch, world, epochs, draw in cases:
        options = {"drop_last": batch <= size and draw.random() < 0.5, "contiguous": contiguous}
        ranks = [make(size, batch, r, world, epochs=epochs, **options) for r in range(world)]
        shares = [[part.tolist() for part in sampler.batches()] for sampler in ranks]
        skipped = draw.randint(0, len(shares[0]))
        for sampler, share in zip(ranks, shares):
            sampler.set_epoch(0)
            sampler.seek(sum(len(part) for each in shares for part in each[:skipped]))
            rest = list(itertools.chain(*share[skipped:]))
            assert len(sampler) == len(rest)
            assert list(sampler) == rest


def test_seek_may_land_inside_a_batch(cases):
    for size, batch, world, _, draw in cases:
        position, ranks = draw.randint(0, size), [make(size, batch, r, world) for r in range(world)]
        for sampler in ranks:
            sampler.seek(position)
        steps = zip(*[list(sampler.batches()) for sampler in ranks])
        found = [index for parts in steps for part in parts for index in part]
        assert found == list(make(size))[position:]


def test_contiguous_blocks_join_into_the_order(cases):
    for size, batch, world, _, _ in cases:
        blocks = [list(make(size, batch, r, world, contiguous=True)) for r in range(world)]
        assert blocks == [block.tolist() for block in np.array_split(list(make(size)), world)]


def test_a_seek_holds_for_one_pass_only():
    sampler = make(6, shuffle=False)
    sampler.seek(4)
    assert (list(sampler), list(sampler)) == ([4, 5], [0, 1, 2, 3, 4, 5])


def test_an_unfinished_pass_keeps_its_epoch():
    sampler = make(50)
    assert next(iter(sampler)) == next(iter(sampler)) == next(iter(make(50)))


def test_the_end_of_a_huge_order_is_reached_at_once():
    sampler = make(10**12, 8, 1, 2)
    sampler.seek(10**12 - 8)
    assert len(sampler) == len(set(sampler)) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(2.5), "size"),
        (lambda: make(10**16), "at most"),
        (lambda: make(4, 0), "global_batch_size"),
        (lambda: make(4, 1, 2, 2), "below world_size"),
        (lambda: make(4, epochs=0), "epochs"),
        (lambda: make(4, shuffle="false"), "shuffle"),
        (lambda: make(4).seek(5), "at most 4"),
        (lambda: make(4).set_epoch(-1), "epoch"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(xaccel.ConfigError, match=message):
        call()


def test_a_pass_is_finished_by_its_last_index_even_under_zip():
    sampler = make(30, 4)
    list(zip(range(30), sampler))
    list(zip(range(8), sampler.batches()))
    assert sampler.epoch == 2
