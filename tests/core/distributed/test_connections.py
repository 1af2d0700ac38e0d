import dataclasses
import errno
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from unittest import mock

import numpy as np
import pytest

import xaccel
from xaccel.distributed import connections
from xaccel.launch.layout import free_port
from xaccel.plugin import Cluster, Transport, free_endpoint, host_ranks


@pytest.fixture
def job():
    """The ranks of a job of three, each of which a thread can play."""
    main = Cluster(0, 3, 0, 3, "127.0.0.1", free_port())
    return [dataclasses.replace(main, rank=rank) for rank in range(3)]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def connect(cluster):
    return connections.tcp_transport(cluster).connect()


def once_listening(call):
    for _ in range(1000):
        try:
            return call()
        except ConnectionRefusedError:
            time.sleep(0.01)
    return call()


def test_every_rank_gets_every_payload_in_rank_order(job, pool):
    payloads = [b"", b"x" * 5_000_000, b"\x80pickle?"]

    def play(cluster):
        return [connect(cluster).share(payloads[cluster.rank]) for _ in range(3)]

    assert list(pool.map(play, reversed(job))) == [[payloads] * 3] * 3


def test_callers_that_are_no_ranks_are_turned_away_and_the_job_starts(job, pool, monkeypatch):
    monkeypatch.setenv("XACCEL_JOB_KEY", "the job's key")
    monkeypatch.setattr(connections, "_HANDSHAKE_SECONDS", 1)
    address = ("127.0.0.1", job[0].port + 1)
    main = pool.submit(host_ranks(job[0]).share, 0)
    with pytest.raises(AuthenticationError):
        once_listening(lambda: Client(address, authkey=b"another job's key"))
    with Client(address, authkey=b"the job's key") as of_another_size:
        of_another_size.send_bytes(b"1 of 2")
        with pytest.raises(EOFError):
            of_another_size.recv_bytes()
    with socket.create_connection(address) as browser, socket.create_connection(address):
        browser.sendall(b"GET / HTTP/1.0\r\n\r\n")
        others = pool.map(lambda cluster: host_ranks(cluster).share(cluster.rank), job[1:])
        assert [main.result(), *others] == [[0, 1, 2]] * 3


def test_a_job_on_loopback_listens_on_that_address_alone(job):
    with connections._listen(job[0], ("127.0.0.1", 0)) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
    assert free_endpoint(job[1])[0] == "127.0.0.1"


def test_rank_0_listens_on_every_interface_if_its_address_is_only_forwarded_to_it(job, monkeypatch):
    listener, not_here = object(), OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
    monkeypatch.setattr(socket, "create_server", mock.Mock(side_effect=[not_here, listener]))
    assert connections._listen(job[0], ("127.0.0.1", 1234)) is listener
    asked = [call.args[0] for call in socket.create_server.call_args_list]
    assert asked == [("127.0.0.1", 1234), ("", 1234)]


def test_all_ranks_hear_of_one_that_has_ended(job, pool):
    links = list(pool.map(connect, job))
    links[2].close()
    for waiting in [pool.submit(link.share, b"") for link in links[:2]]:
        with pytest.raises(xaccel.XaccelError, match="Connection closed by peer"):
            waiting.result()


@pytest.mark.parametrize("waiting", [0, 1])
def test_a_rank_that_stays_silent_is_given_up(job, pool, waiting):
    links = [connections.TcpTransport(cluster, seconds=2) for cluster in job]
    list(pool.map(connections.TcpTransport.connect, links))
    with pytest.raises(xaccel.XaccelError, match="has ended or is stuck"):
        links[waiting].share(b"")


def test_a_port_that_is_taken_is_named(job):
    port = job[0].port + 1
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(xaccel.BackendUnavailableError, match=f"port {port}"),
    ):
        connect(job[0])


def test_a_rank_that_cannot_reach_rank_0_says_so_once_while_it_waits(job, monkeypatch, caplog):
    monkeypatch.setattr(connections, "_WARN_SECONDS", -1)
    attempts = iter([ConnectionRefusedError(), ConnectionRefusedError(), KeyboardInterrupt()])

    def call(*_):
        raise next(attempts)

    monkeypatch.setattr(socket, "create_connection", call)
    with pytest.raises(KeyboardInterrupt):
        connect(job[1])
    assert caplog.text.count(f"waiting for rank 0 at 127.0.0.1, port {job[1].port + 1}") == 1


def test_a_pod_waits_until_the_name_of_rank_0_resolves(job, pool, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")
    resolve, failures = socket.getaddrinfo, [socket.gaierror()] * 3

    def late(host, *rest):
        if host == "first-pod" and failures:
            raise failures.pop()
        return resolve("127.0.0.1", *rest)

    monkeypatch.setattr(socket, "getaddrinfo", late)
    others = pool.map(connect, job[:2])
    assert free_endpoint(dataclasses.replace(job[2], address="first-pod"))[0] == "127.0.0.1"
    assert len(list(others)) == 2


def message(sender, receiver):
    """Some are empty, and some far larger than what a socket takes while nobody reads."""
    length = [0, 3, 2_000_000][(sender + 2 * receiver) % 3] + (sender + receiver == 1) * 2_000_000
    return np.arange(length) + 10 * sender + receiver


def test_every_rank_gets_what_each_sent_it_although_all_send_at_once(job, pool):
    def play(cluster):
        ranks = host_ranks(cluster)
        for _ in range(2):
            found = ranks.swap([message(cluster.rank, other) for other in range(3)])
            assert ranks.any(cluster.rank == 1, False) == (True, False)
        return found

    for rank, found in enumerate(pool.map(play, job)):
        for sender, array in enumerate(found):
            np.testing.assert_array_equal(array, message(sender, rank), strict=True)


def test_a_transport_without_an_all_to_all_of_its_own_gives_the_same(job, pool):
    def play(cluster):
        sent = [np.full(other, 10 * cluster.rank + other, np.uint8) for other in range(3)]
        return [each.tolist() for each in Transport.swap(connect(cluster), sent, cluster.rank)]

    expected = [[[], [], []], [[1], [11], [21]], [[2, 2], [12, 12], [22, 22]]]
    assert list(pool.map(play, job)) == expected


@pytest.mark.parametrize("ends", [True, False])
def test_a_rank_that_has_ended_or_is_silent_fails_the_others_all_to_all(job, pool, ends):
    links, sent = [connections.TcpTransport(c, seconds=2) for c in job], [np.ones(1, np.uint8)] * 3
    list(pool.map(lambda rank: links[rank].swap(sent, rank), range(3)))
    if ends:
        links[2].close()
    for waiting in [pool.submit(links[rank].swap, sent, rank) for rank in range(2)]:
        with pytest.raises(xaccel.XaccelError, match="has ended or is stuck"):
            waiting.result()
