"""How the processes of a run agree on the host: through queues on a TensorFlow server.

Rank 0 runs the server. Everything is reached through sessions on a graph of its own, so it needs
no eager context and works before the device is opened or TensorFlow's collectives are set up.
"""

from __future__ import annotations

import atexit
import functools
import queue
import socket
import threading
from concurrent import futures
from typing import Any

import tensorflow as tf

from xaccel import BackendUnavailableError, XaccelError
from xaccel.plugin import Cluster
from xaccel_tf.lifelines import Lifelines

TIMEOUT_MS = 30 * 60 * 1000
# How long an answer may still be on its way when a rank that already has its own ends.
_LAST_ANSWER_SECONDS = 3

_Answer = futures.Future[list[bytes]]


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
        self._session = tf.compat.v1.Session(f"grpc://{address}", graph, config)
        self._requests: queue.SimpleQueue[tuple[bytes, _Answer]] = queue.SimpleQueue()
        threading.Thread(target=self._run_requests, daemon=True).start()
        try:
            self._lifelines = Lifelines(rank, world_size, host, self._run)
        except (OSError, tf.errors.OpError) as error:
            raise BackendUnavailableError(
                f"Rank {rank} could not meet the other processes at {host}: {error}. Check that "
                "all of them started, and that no firewall is between them."
            ) from error
        # Rank 0's server stays up until the others have their last answer, but not for long.
        atexit.register(self._lifelines.let_go, 0 if rank else _LAST_ANSWER_SECONDS)

    def exchange(self, payload: bytes) -> list[bytes]:
        """Return every rank's payload, in rank order."""
        answer: _Answer = futures.Future()
        self._requests.put((payload, answer))
        events: list[futures.Future[Any]] = [answer, *self._lifelines.ends]
        futures.wait(events, return_when=futures.FIRST_COMPLETED)
        try:
            return answer.result(_LAST_ANSWER_SECONDS)
        except (futures.TimeoutError, tf.errors.OpError) as error:
            self._lifelines.let_go()
            # The launcher knows the first words as the sign of a failure that follows another.
            raise XaccelError(
                f"Connection closed by peer: rank {self._rank} waited for a process that has ended "
                "or is stuck. See its output, and make the same collective calls on every rank."
            ) from error

    def _run(self, payload: bytes) -> list[bytes]:
        return list(self._session.run(self._exchange, {self._payload: payload}))

    def _run_requests(self) -> None:
        """On a thread, since nothing can interrupt a session that waits."""
        while True:
            payload, answer = self._requests.get()
            try:
                answer.set_result(self._run(payload))
            except Exception as error:
                answer.set_exception(error)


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
