"""How the processes of a run agree on the host: through queues on a TensorFlow server.

Rank 0 runs the server. Everything is reached through sessions on a graph of its own, so it needs
no eager context and works before the device is opened or TensorFlow's collectives are set up.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import socket
from typing import Any

import tensorflow as tf

from xaccel import BackendUnavailableError, XaccelError
from xaccel.plugin import Cluster

TIMEOUT_MS = 30 * 60 * 1000
FAREWELL_MS = 3000


def endpoint(host: str, port: int) -> str:
    """`host:port` as gRPC spells it."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def own_address(peer: str) -> str:
    """This machine's address on the route to `peer`. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise BackendUnavailableError(
            f"There is no route to rank 0's address {peer!r}: {error}. Check MASTER_ADDR."
        ) from error


def free_port() -> int:
    """A port that nothing on this machine listens on now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@functools.cache
def join(cluster: Cluster) -> HostGroup:
    """The one group of this process. torchrun holds the rendezvous port, so it takes the next."""
    assert cluster.address is not None
    assert cluster.port is not None
    return HostGroup(cluster.rank, cluster.world_size, cluster.address, cluster.port + 1)


class HostGroup:
    """Exchanges bytes among all ranks."""

    def __init__(self, rank: int, world_size: int, host: str, port: int) -> None:
        self._rank = rank
        address = endpoint(host, port)
        config = tf.compat.v1.ConfigProto(operation_timeout_in_ms=TIMEOUT_MS)
        self._server = _serve(address) if rank == 0 else None
        with tf.Graph().as_default() as graph:
            self._payload = tf.compat.v1.placeholder(tf.string, [])
            self._exchange = _exchange_op(rank, world_size, self._payload)
            farewells = _queue("farewells", world_size, [tf.int32], [[]])
            self._farewell = (
                farewells.enqueue(rank) if rank else farewells.dequeue_many(world_size - 1)
            )
        self._session = tf.compat.v1.Session(f"grpc://{address}", graph, config)
        atexit.register(self._leave)

    def exchange(self, payload: bytes) -> list[bytes]:
        """Return every rank's payload, in rank order."""
        try:
            return list(self._session.run(self._exchange, {self._payload: payload}))
        except tf.errors.OpError as error:
            raise XaccelError(
                f"Rank {self._rank} lost contact with the other processes ({type(error).__name__})."
                " One of them has ended or is stuck: see its output for the cause."
            ) from error

    def _leave(self) -> None:
        """Keep rank 0's server up until the others have their last answer, but not for long."""
        options = tf.compat.v1.RunOptions(timeout_in_ms=FAREWELL_MS)
        with contextlib.suppress(tf.errors.OpError):
            self._session.run(self._farewell, options=options)


def _serve(address: str) -> Any:
    try:
        return tf.distribute.Server({"host": [address]}, protocol="grpc")
    except tf.errors.OpError as error:
        raise BackendUnavailableError(
            f"Rank 0 cannot listen at {address}, one above the rendezvous port: {error.message}."
            " Choose a rendezvous port whose successor is free."
        ) from error


def _queue(name: str, capacity: int, dtypes: list[Any], shapes: list[list[int]]) -> Any:
    return tf.queue.FIFOQueue(capacity, dtypes, shapes, shared_name=name)


def _exchange_op(rank: int, world_size: int, payload: Any) -> Any:
    """Post `payload`; rank 0 collects all and answers each rank, so rounds cannot mix."""

    def answers(to: int) -> Any:
        return _queue(f"answers_{to}", 1, [tf.string], [[world_size]])

    inbox = _queue("inbox", world_size, [tf.int32, tf.string], [[], []])
    with tf.control_dependencies([inbox.enqueue((rank, payload))]):
        if rank:
            return answers(rank).dequeue()
        ranks, payloads = inbox.dequeue_many(world_size)
    ordered = tf.gather(payloads, tf.math.invert_permutation(ranks))
    with tf.control_dependencies([answers(to).enqueue([ordered]) for to in range(1, world_size)]):
        return tf.identity(ordered)
