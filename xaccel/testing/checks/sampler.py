"""The one global order, and each rank's share of it."""

from __future__ import annotations

import itertools

import numpy as np

import xaccel
from xaccel.testing.expectations import equal, expect, raises
from xaccel.testing.kit import Kit
from xaccel.testing.registry import check

# Checkpoints depend on these: (size, seed, epoch) and the first indices of that order.
GOLDEN = {
    (10, 0, 0): [0, 4, 5, 9, 7, 1, 6, 8, 3, 2],
    (4096, 1, 2): [2610, 1238, 2531, 1288, 1190, 1841],
    (4097, 1, 2): [1308, 3598, 3327, 161, 228, 2913],
    (10**6, 0, 1): [997573, 340441, 92305, 305945, 397587, 937502],
    (10**12, 42, 7): [843058653533, 271191569643, 551170965882],
}


@check()
def the_order_is_the_same_on_every_backend(kit: Kit) -> None:
    for (size, seed, epoch), first in GOLDEN.items():
        sampler = kit.backend.sampler(size, shuffle=True, seed=seed)
        sampler.set_epoch(epoch)
        equal(list(itertools.islice(sampler, len(first))), first)


@check()
def ranks_split_each_global_batch_without_padding(kit: Kit) -> None:
    order = list(kit.backend.sampler(23, shuffle=True))
    equal(sorted(order), list(range(23)))
    ranks = [
        kit.backend.sampler(23, global_batch_size=7, shuffle=True, rank=rank, world_size=3)
        for rank in range(3)
    ]
    equal([len(sampler) for sampler in ranks], [10, 7, 6])
    joined = [np.concatenate(parts) for parts in zip(*(sampler.batches() for sampler in ranks))]
    equal(joined, [order[start : start + 7] for start in range(0, 23, 7)])


@check()
def epochs_move_on_by_themselves_and_set_epoch_is_obeyed(kit: Kit) -> None:
    sampler = kit.backend.sampler(22, shuffle=True)
    orders = [tuple(sampler) for _ in range(6)]
    equal(len(set(orders)), 6)
    expect(all(sorted(order) == list(range(22)) for order in orders), "full orders")
    other = kit.backend.sampler(22, shuffle=True)
    other.set_epoch(5)
    equal(tuple(other), orders[5])


@check()
def the_backend_seed_is_the_default(kit: Kit) -> None:
    kit.backend.seed(7)
    default, seven, eight = (kit.backend.sampler(30, shuffle=True, seed=s) for s in (None, 7, 8))
    expect(list(default) == list(seven) != list(eight), "the order of seed 7")


@check()
def many_epochs_stream_in_whole_batches_from_any_position(kit: Kit) -> None:
    single = kit.backend.sampler(10, shuffle=True)
    expected = [index for _ in range(3) for index in list(single)[:8]]
    sampler = kit.backend.sampler(10, batch_size=4, shuffle=True, drop_last=True, epochs=3)
    sampler.seek(12)
    equal(list(sampler), expected[12:])


@check()
def contiguous_gives_each_rank_one_block(kit: Kit) -> None:
    blocks = [kit.backend.sampler(8, contiguous=True, rank=r, world_size=3) for r in range(3)]
    equal([list(block) for block in blocks], [[0, 1, 2], [3, 4, 5], [6, 7]])


@check()
def the_frameworks_dataset_has_the_same_indices(kit: Kit) -> None:
    dataset = kit.backend.sampler(9, shuffle=True).as_dataset()
    equal([int(index) for index in dataset], list(kit.backend.sampler(9, shuffle=True)))


@check()
def a_meaningless_sampler_is_refused(kit: Kit) -> None:
    with raises(xaccel.ConfigError, "not both"):
        kit.backend.sampler(8, batch_size=2, global_batch_size=2)
    with raises(xaccel.ConfigError, "drop_last"):
        kit.backend.sampler(3, batch_size=4, drop_last=True)
    with raises(xaccel.ConfigError, "size"):
        kit.backend.sampler(0)
    with raises(xaccel.DataError, "empty"):
        kit.backend.sampler([])
