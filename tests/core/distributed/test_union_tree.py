"""The tree along which TCP combines the ranks' flags. Threads play the ranks."""

import collections
import dataclasses
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection

import pytest

import xaccel
from xaccel.distributed import connections
from xaccel.launch.layout import free_port
from xaccel.plugin import Cluster


@pytest.fixture
def job():
    """Return a function that gives the transports of a job of some size, not yet connected."""
    made = []

    def make(size):
        main = Cluster(0, size, 0, size, "127.0.0.1", free_port())
        clusters = [dataclasses.replace(main, rank=rank) for rank in range(size)]
        made.extend(map(connections.TcpTransport, clusters))
        return made[-size:]

    yield make
    for transport in made:
        transport.close()


@pytest.fixture
def listeners(monkeypatch):
    """The address of each socket that is opened for listening."""
    addresses, create = [], socket.create_server

    def noting(*args, **kwargs):
        listener = create(*args, **kwargs)
        addresses.append(listener.getsockname())
        return listener

    monkeypatch.setattr(socket, "create_server", noting)
    return addresses


def on_each(function, *arguments):
    """Each rank's result, or its error."""
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        futures = [pool.submit(function, *each) for each in zip(*arguments)]
        return [future.exception() or future.result() for future in futures]


def connected(transports):
    assert on_each(lambda each: each.connect(), transports) == transports
    return transports


@pytest.mark.parametrize(("size", "most"), [(2, 1), (9, 8), (10, 8), (17, 9), (100, 9)])
def test_every_ranks_bit_arrives_and_no_rank_handles_more_than_9_messages_each_way(
    job, monkeypatch, size, most
):
    transports, calls = connected(job(size)), []
    for name in ("send_bytes", "recv_bytes"):

        def counted(*args, name=name, method=getattr(Connection, name)):  # noqa: B008
            calls.append((threading.get_ident(), name))
            return method(*args)

        monkeypatch.setattr(Connection, name, counted)
    bits = [(1 << rank).to_bytes(13, "big") for rank in range(size)]
    found = on_each(lambda each, mine: each.union(mine), transports, bits)
    assert found == [(2**size - 1).to_bytes(13, "big")] * size
    assert max(collections.Counter(calls).values()) == most
    assert len(calls) == 4 * (size - 1)  # Each link is written and read once in each direction.


@pytest.mark.parametrize(("size", "count"), [(9, 1), (10, 2), (18, 3)])
def test_only_parents_listen_and_on_one_machine_only_on_loopback(job, listeners, size, count):
    connected(job(size))
    assert [host for host, _ in listeners] == ["127.0.0.1"] * count
    for address in listeners:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_another_transport_can_tell_the_ranks_a_free_port_and_a_new_key(job, listeners):
    others = connected(job(10))
    trees = [connections.TcpTransport(each._cluster) for each in others]
    on_each(lambda tree, other: tree.connect_through(other, "127.0.0.1"), trees, others)
    bits = [(1 << rank).to_bytes(2, "big") for rank in range(10)]
    assert on_each(lambda tree, mine: tree.union(mine), trees, bits) == [b"\x03\xff"] * 10
    assert len({tree._key for tree in trees} | {others[0]._key}) == 2
    assert [host for host, _ in listeners] == ["127.0.0.1"] * 4
    for tree in trees:
        tree.close()


def test_a_parent_turns_away_a_caller_without_the_key(job, listeners, monkeypatch):
    monkeypatch.setenv("XACCEL_JOB_KEY", "the job's key")
    call, refused = socket.create_connection, []

    def after_another_job(address, timeout):
        if address in listeners[1:]:
            with pytest.raises(AuthenticationError):
                Client(address, authkey=b"another job's key")
            refused.append(address)
        return call(address, timeout)

    monkeypatch.setattr(socket, "create_connection", after_another_job)
    assert on_each(lambda each: each.union(b"\1"), job(10)) == [b"\1"] * 10
    assert refused == listeners[1:] != []


@pytest.mark.parametrize("dead", [0, 1, 5, 9, 74])
def test_every_rank_hears_of_one_that_has_ended(job, dead):
    transports = connected(job(75))
    transports.pop(dead).close()
    for error in on_each(lambda each: each.union(b"\0"), transports):
        assert isinstance(error, xaccel.XaccelError)
        assert str(error).startswith("Connection closed by peer")


def test_every_rank_fails_if_one_cannot_reach_its_parent(job, listeners, monkeypatch):
    call = socket.create_connection

    def behind_a_firewall(address, timeout):
        if address in listeners[1:]:
            raise ConnectionRefusedError
        return call(address, timeout)

    monkeypatch.setattr(socket, "create_connection", behind_a_firewall)
    for error in on_each(lambda each: each.connect(), job(10)):
        assert isinstance(error, xaccel.BackendUnavailableError)
        assert "must reach each other on every port" in str(error)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_no_connection_open(job):
    transports = connected(job(10))
    links = [link for each in transports for link in (*each._star, *each._parent, *each._children)]
    if not (pid := os.fork()):
        os._exit(0 if all(link.closed for link in links) else 1)
    assert os.waitpid(pid, 0)[1] == 0
    assert on_each(lambda each: each.union(b"\2"), transports) == [b"\2"] * 10


@pytest.mark.parametrize("length", [1, 2**20])
def test_two_ranks_exchange_bits_of_any_length(job, length):
    bits = [bytes([1 << rank]) * length for rank in range(2)]
    found = on_each(lambda each, mine: each.union(mine), connected(job(2)), bits)
    assert found == [b"\3" * length] * 2


def test_a_leaf_goes_on_before_the_others_have_sent(job):
    root, *leaves = connected(job(3))
    finishes = [leaf.start_union(bytes([rank])) for rank, leaf in enumerate(leaves, 1)]
    assert [root.union(b"\4"), *(finish() for finish in finishes)] == [b"\7"] * 3
