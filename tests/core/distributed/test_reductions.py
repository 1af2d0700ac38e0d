"""Threads play the ranks, over real connections. The tests of memory play all ranks but one."""

import dataclasses
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xaccel
from xaccel.distributed import collectives, connections
from xaccel.distributed.collectives import reduce
from xaccel.launch.layout import free_port
from xaccel.plugin import Cluster, Ranks, Transport, host_ranks
from xaccel.training.totals import Totals

SIZE = 11  # From 8 on, NumPy adds single numbers in pairs.


@pytest.fixture
def on_ranks(monkeypatch):
    """Return a function that gives each rank's result, or its error."""
    monkeypatch.setattr(collectives, "_PIECE_BYTES", 2048)
    main = Cluster(0, SIZE, 0, SIZE, "127.0.0.1", free_port())
    job = [dataclasses.replace(main, rank=rank) for rank in range(SIZE)]
    with ThreadPoolExecutor(SIZE) as pool:
        ranks = list(map(host_ranks, job))

        def run(function):
            futures = [pool.submit(function, each) for each in ranks]
            return [future.exception(60) or future.result() for future in futures]

        yield run
        for cluster in job:
            connections.tcp_transport(cluster).close()


def bits(array):
    return array.dtype, array.shape, array.tobytes()


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max"])
def test_a_reduction_is_numpys_on_the_stacked_arrays_bit_for_bit(on_ranks, op):
    random = np.random.RandomState(0)
    mixes = ["f2", "f4", "f8", "?", "u1", "i8", "i4 f4", "u1 i1", "? f2", ">f4"]
    for mix, shape in itertools.product(mixes, [(), (1, 1), (0, 2), (2,), (3, 171)]):
        arrays = []
        for dtype in itertools.islice(itertools.cycle(mix.split()), SIZE):
            whole = random.randint(2 if dtype == "?" else 2**58, size=shape[::-1])
            values = random.normal(size=shape[::-1]) if "f" in dtype else whole
            arrays.append(np.asarray(values).astype(dtype).T)
        expected = np.asarray(getattr(np, op)(np.stack([x.copy() for x in arrays]), axis=0))
        found = on_ranks(lambda ranks, arrays=arrays: reduce(ranks, arrays[ranks.rank], op))
        assert set(map(bits, found)) == {bits(expected)}, (mix, shape)


def test_unlike_shapes_are_an_error_on_every_rank_and_the_job_goes_on(on_ranks):
    for error in on_ranks(lambda ranks: reduce(ranks, np.ones(2 + (ranks.rank == 1)), "sum")):
        assert isinstance(error, xaccel.DataError)
        assert "the shapes [(2,), (3,), (2,), " in str(error)
    totals = [Totals(sums={"n": np.ones(2 + (rank == 5))}) for rank in range(SIZE)]
    for error in on_ranks(lambda ranks: totals[ranks.rank].over_ranks(ranks)):
        assert isinstance(error, xaccel.DataError)
        assert "'n' has the shape (2,) in one batch and (3,) in another" in str(error)
    assert on_ranks(lambda ranks: reduce(ranks, np.array(1), "sum")) == [SIZE] * SIZE


def test_totals_are_added_in_rank_order_though_some_ranks_have_no_sum(on_ranks):
    floats = np.random.RandomState(0).normal(size=(SIZE, 700))

    def pooled(ranks):
        rank = ranks.rank
        sums = {"floats": floats[rank], "one": floats[rank, 0, ...], "whole": np.array([2**55 + 1])}
        means = {"loss": (float(floats[rank, 1]), 2.0)}
        mine = Totals(means, sums if rank % 2 else {}, rank, 3, 1, rank % 4, rank or None)
        return mine.over_ranks(ranks)

    expected = floats[1] + floats[3] + floats[5] + floats[7] + floats[9]
    for found in on_ranks(pooled):
        assert bits(found.sums.pop("floats")) == bits(expected)
        assert found.sums.pop("whole").tolist() == [5 * 2**55 + 5]
        loss = list(itertools.accumulate(floats[:, 1]))[-1]
        assert found == Totals({"loss": (loss, 22)}, {"one": expected[0]}, 55, 3, 1, 3, 10)


def test_values_reach_only_the_ranks_that_need_them(on_ranks):
    payloads = [bytes([rank]) * (700 * (rank % 5)) for rank in range(SIZE)]
    assert on_ranks(lambda r: r.to_main(payloads[r.rank])) == [payloads] + [[]] * (SIZE - 1)
    long = "x" * 5000
    assert on_ranks(lambda r: r.from_main(long if r.is_main else object())) == [long] * SIZE


def test_ranks_agree_on_flags_differences_and_failures(on_ranks):
    assert set(on_ranks(lambda r: r.any(False, r.rank == 9, True))) == {(False, True, True)}
    assert on_ranks(lambda r: r.first_unlike("same")) == [None] * SIZE
    assert on_ranks(lambda r: r.first_unlike(r.rank // 4)) == [(4, 1)] * 4 + [(0, 0)] * 7

    def fail(ranks, culprits):
        with ranks.failing_together(xaccel.CheckpointError):
            if ranks.rank in culprits:
                raise OSError(f"disk {ranks.rank}")

    for culprits in ([3, 7], [0, 1]):
        errors = on_ranks(lambda ranks, culprits=culprits: fail(ranks, culprits))
        first = f"Rank {culprits[0]} failed with OSError: disk {culprits[0]}"
        assert list(map(str, errors)) == [
            f"disk {rank}" if rank in culprits else first for rank in range(SIZE)
        ]


@pytest.mark.parametrize("what", ["all_reduce", "Sum"])
def test_memory_does_not_grow_with_the_ranks(what):
    array = np.ones(1 << 18)

    def peak(size):
        class Copies(Transport):
            def union(self, bits):
                return bits

            def combine(self, payload, function):
                return function(bytes(bytearray(payload)) for _ in range(size))

        ranks = Ranks(0, size, Copies())
        tracemalloc.start()
        try:
            if what == "Sum":
                total = Totals(sums={"n": array}).over_ranks(ranks).sums["n"]
            else:
                total = reduce(ranks, array, "sum")
            most = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (total == size).all()
        return most

    assert peak(128) < 1.1 * peak(4) < 8 * array.nbytes


def test_rank_0_holds_one_large_message_at_a_time():
    main = Cluster(0, SIZE, 0, SIZE, "127.0.0.1", free_port())
    job, payload = [dataclasses.replace(main, rank=rank) for rank in range(SIZE)], bytes(1 << 20)

    def play(link):
        return link.combine(payload, lambda found: b"%d" % sum(map(len, found)))

    with ThreadPoolExecutor(SIZE) as pool:
        links = list(pool.map(lambda cluster: connections.tcp_transport(cluster).connect(), job))
        tracemalloc.start()
        try:
            assert set(pool.map(play, links)) == {b"%d" % (SIZE << 20)}
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
