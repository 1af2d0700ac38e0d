"""The default transport between the ranks' hosts: TCP connections.

Every rank has a connection to rank 0, which `combine` uses. `union` runs in every update, so it
goes up and down a tree instead, in which rank `r` is the parent of ranks `8r + 1` to `8r + 8`. From
rank 9 on the parent is not rank 0, and so needs a second connection. A job that calls `swap` also
connects every rank to every other.

Only bytes travel, never a pickle. Both ends prove that they know `XACCEL_JOB_KEY`, which
`xaccel run` generates for a job on one machine. If it is not set, anyone can pass that test.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import json
import logging
import math
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import NoReturn

from xaccel.contract.types import Array
from xaccel.distributed import all_to_all
from xaccel.distributed.cluster import Cluster
from xaccel.distributed.hangs.watch import collective_timeout, job_key
from xaccel.distributed.loopback import is_loopback
from xaccel.distributed.ranks import Ranks, Transport
from xaccel.errors import BackendUnavailableError, XaccelError

_CHILDREN = 8  # Of each rank in the tree.
_CONNECT_SECONDS = 60  # To a parent, which is known to listen.
_HANDSHAKE_SECONDS = 10
_WARN_SECONDS = 60
_SMALL_BYTES = 1024
_BUFFERED_BYTES = 2**14  # What a socket takes although nobody reads.
_OPEN_EVERY_PORT = (
    "The machines must reach each other on every port. Check the firewall, and the other ranks' "
    "output."
)


class PeerLostError(XaccelError, RuntimeError):
    """Another rank has ended, or is stuck. torch's collectives raise `RuntimeError` for that."""


@functools.cache
def host_ranks(cluster: Cluster) -> Ranks:
    """For backends: the job's `Ranks`, for use before the backend has its own."""
    return Ranks(cluster.rank, cluster.world_size, tcp_transport(cluster))


@functools.cache
def tcp_transport(cluster: Cluster) -> TcpTransport:
    """This process's one transport for the job. It connects when it is first used."""
    return TcpTransport(cluster)


def free_endpoint(cluster: Cluster) -> tuple[str, int]:
    """For backends: an address of this machine that the others can reach, and a free port on it.

    Where only the others know this machine's address, it waits for them to call `host_ranks`.
    """
    try:
        host = _own_address(cluster)
        with socket.socket(_family(host)) as listener:
            listener.bind((host, 0))
            return host, listener.getsockname()[1]
    except OSError as error:
        raise BackendUnavailableError(
            f"There is no route to rank 0's address {cluster.address!r}: {error}. Check "
            "MASTER_ADDR."
        ) from error


def _own_address(cluster: Cluster) -> str:
    if cluster.rank and "KUBERNETES_SERVICE_HOST" in os.environ:
        try:
            socket.getaddrinfo(cluster.address, 1)
        except socket.gaierror:
            # A pod's name resolves only some time after the pod has started.
            tcp_transport(cluster).connect()
    family, kind, _, _, main = socket.getaddrinfo(cluster.address, 1, 0, socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(main)  # Connecting a UDP socket sends nothing.
        host: str = route.getsockname()[0]
    if is_loopback(host) and not cluster.on_one_machine:
        # This is rank 0's machine, and its hosts file gives its own name a loopback address.
        return tcp_transport(cluster).connect().main_address or host
    return host


class TcpTransport(Transport):
    """For backends: one rank's connections to the others.

    Args:
        seconds: how long to wait for another rank. Default: `collective_timeout()`.

    Attributes:
        main_address: the address on which other machines reached rank 0, if any did.
    """

    def __init__(self, cluster: Cluster, seconds: float | None = None) -> None:
        self._cluster, self._rank = cluster, cluster.rank
        self._seconds, self._key = seconds or collective_timeout(), job_key()
        self._connected = False
        self._star: list[Connection] = []  # Rank 0's to ranks 1, 2, ..., or another's to rank 0.
        self._parent: list[Connection] = []  # Empty on rank 0.
        self._children: list[Connection] = []
        self._peers: list[Connection] = []  # To every other rank, from the first `swap` on.
        self.main_address = ""

    def union(self, bits: bytes) -> bytes:
        return self.start_union(bits)()

    def start_union(self, bits: bytes) -> Callable[[], bytes]:
        """A leaf sends its bits, and reads the answer later. Any other rank must relay at once."""
        self.connect()
        # Of two ranks, each can act as the other's leaf, if neither has to wait to send.
        pair = self._cluster.world_size == 2 and len(bits) <= _BUFFERED_BYTES
        parent, children = (self._star, []) if pair else (self._parent, self._children)
        try:
            total = _bitwise_or([bits, *self._receive(children)]) if children else bits
            _send(parent, total)
            if children:
                total = _bitwise_or([total, *self._receive(parent)])
                _send(children, total)
                return lambda: total
        except BaseException as error:
            self._fail(error)
        return functools.partial(self._finish_union, bits, parent)

    def _finish_union(self, bits: bytes, parent: list[Connection]) -> bytes:
        try:
            return _bitwise_or([bits, *self._receive(parent)])
        except BaseException as error:
            self._fail(error)

    def combine(self, payload: bytes, function: Callable[[Iterator[bytes]], bytes]) -> bytes:
        self.connect()
        try:
            return self._combine(payload, function)
        except BaseException as error:
            self._fail(error)

    def swap(self, messages: Sequence[Array], rank: int) -> list[Array]:
        if not self.connect()._peers:
            with self._meeting("on the ports that they chose", _OPEN_EVERY_PORT):
                self._connect_peers()
        try:
            descriptors = [link.fileno() for link in self._peers]
            others = [*messages[:rank], *messages[rank + 1 :]]
            found = all_to_all.swap(descriptors, others, self._seconds)
        except BaseException as error:
            self._fail(error)
        return [*found[:rank], messages[rank], *found[rank:]]

    def connect(self) -> TcpTransport:
        """Meet the other ranks, unless that is done. It waits for all of them."""
        if self._connected:
            return self
        cluster = self._cluster
        assert cluster.address is not None
        assert cluster.port is not None
        main = cluster.address, cluster.port + 1  # torchrun holds the rendezvous port itself.
        with self._meeting(
            f"at {main[0]}, port {main[1]}",
            "Check that all of them started, with the same XACCEL_JOB_KEY if any, and that this "
            "port, the one after the rendezvous port, is free and not behind a firewall.",
        ):
            self._connect_star(main, None if self._rank else _listen(cluster, main))
        return self._connect_others()

    def connect_through(self, other: Transport, own_address: str) -> TcpTransport:
        """Meet the other ranks on a free port of rank 0's, with a new key. `other` tells them both.

        `own_address` is one of this machine's that the other machines can reach.
        """
        with self._meeting("on a port that rank 0 chose", _OPEN_EVERY_PORT):
            listener, told = None, b""
            if not self._rank:
                listener = socket.create_server(
                    (own_address, 0), family=_family(own_address), backlog=socket.SOMAXCONN
                )
                told = json.dumps([*listener.getsockname()[:2], secrets.token_hex()]).encode()
            host, port, key = json.loads(other.combine(told, b"".join))
            self._key = key.encode()
            self._connect_star((host, port), listener)
        return self._connect_others()

    def _connect_others(self) -> TcpTransport:
        cluster = self._cluster
        self._parent = self._star if self._rank else []
        self._children = [] if self._rank else self._star[:_CHILDREN]
        if cluster.world_size > _CHILDREN + 1:
            with self._meeting(
                "on the ports that they chose",
                f"The job has more than {_CHILDREN + 1} ranks. {_OPEN_EVERY_PORT}",
            ):
                self._connect_tree()
        # A loader's forked worker would otherwise keep them open after its rank has ended.
        os.register_at_fork(after_in_child=self.close)
        self._connected = True
        return self

    def close(self) -> None:
        for link in (*self._star, *self._parent, *self._children, *self._peers):
            link.close()

    def _combine(self, payload: bytes, function: Callable[[Iterator[bytes]], bytes]) -> bytes:
        if self._rank:
            _send(self._star, payload)
            return self._receive(self._star)[0]
        # Small payloads are read as they come, and large ones one by one, to hold only one.
        small = len(payload) <= _SMALL_BYTES
        others = self._receive(self._star) if small else (self._receive([x])[0] for x in self._star)
        result = function(itertools.chain([payload], others))
        _send(self._star, result)
        return result

    def _connect_star(self, main: tuple[str, int], listener: socket.socket | None) -> None:
        """Connect every rank to rank 0, and tell them all `main_address`."""
        cluster = self._cluster
        if listener is None:
            self._star = [self._introduce(_wait_for_main_rank(cluster, main))]
            self.main_address = self._receive(self._star)[0].decode()
            return
        with listener:
            self._star = self._accept(listener, range(1, cluster.world_size))
        hosts = map(_local_address, self._star)
        self.main_address = next((host for host in hosts if not is_loopback(host)), "")
        _send(self._star, self.main_address.encode())

    def _connect_tree(self) -> None:
        """Connect the ranks whose parent is not rank 0. Rank 0 tells each where its parent is."""
        cluster = self._cluster
        if self._rank:
            first = _CHILDREN * self._rank + 1
            children = range(first, min(first + _CHILDREN, cluster.world_size))
            with contextlib.ExitStack() as stack:
                listener = stack.enter_context(self._listen_on_free_port()) if children else None
                _send(self._star, json.dumps(listener and listener.getsockname()[:2]).encode())
                if parent := json.loads(self._receive(self._star)[0]):
                    link = socket.create_connection(tuple(parent), _CONNECT_SECONDS)
                    self._parent = [self._introduce(link)]
                if listener:
                    self._children = self._accept(listener, children, watched=self._star)
        else:
            endpoints = [b"null", *self._receive(self._star)]
            for rank, star_link in enumerate(self._star, 1):
                _send([star_link], endpoints[(rank - 1) // _CHILDREN])
        # If a rank has failed, rank 0 learns of it here. It then closes its connections, which
        # ends the wait of that rank's parent.
        self._combine(b"", b"".join)

    def _connect_peers(self) -> None:
        """Each rank calls those after it, and then answers those before it."""
        rank = self._rank
        with self._listen_on_free_port() if rank else contextlib.nullcontext() as listener:
            endpoints = self.share(json.dumps(listener and listener.getsockname()[:2]).encode())
            for endpoint in reversed(endpoints[rank + 1 :]):
                link = socket.create_connection(tuple(json.loads(endpoint)), _CONNECT_SECONDS)
                self._peers.insert(0, self._introduce(link))
            if listener:
                self._peers[:0] = self._accept(listener, range(rank), watched=self._star)
        self._combine(b"", b"".join)  # As after the tree.
        for peer in self._peers:
            os.set_blocking(peer.fileno(), False)

    def _listen_on_free_port(self) -> socket.socket:
        """Only on the address by which this rank reached rank 0."""
        host = _local_address(self._star[0])
        if is_loopback(host):  # This is rank 0's machine, and the callers may be on another.
            host = self.main_address or host
        return socket.create_server((host, 0), family=_family(host), backlog=socket.SOMAXCONN)

    @contextlib.contextmanager
    def _meeting(self, where: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, AuthenticationError) as error:
            self.close()
            raise BackendUnavailableError(
                f"Rank {self._rank} could not meet the other processes {where}: {error!r}. {remedy}"
            ) from error

    def _fail(self, error: BaseException) -> NoReturn:
        """A call that failed halfway cannot be resumed. Closing makes the others fail too."""
        self.close()
        if not isinstance(error, (OSError, EOFError)):
            raise error
        # launch/failure.py matches the first words, to tell this error from its cause.
        raise PeerLostError(
            f"Connection closed by peer: rank {self._rank} waited for a process that has ended "
            "or is stuck. See its output, and make the same collective calls on every rank."
        ) from error

    def _receive(self, links: list[Connection]) -> list[bytes]:
        """One message from each link, read as they come, so that a closed one is seen at once."""
        if len(links) == 1:  # Reading has a time limit of its own.
            return [links[0].recv_bytes()]
        found: dict[object, bytes] = {}
        while silent := [link for link in links if link not in found]:
            ready = set(wait(silent, self._seconds))
            if not ready:
                raise TimeoutError(f"Nothing came for {self._seconds:g} seconds.")
            found.update({link: link.recv_bytes() for link in silent if link in ready})
        return [found[link] for link in links]

    def _introduce(self, connected: socket.socket) -> Connection:
        """The caller's half of the handshake: both prove the key, and the caller names its rank."""
        _limit_reads(connected, self._seconds)
        link = _as_connection(connected)
        if not link.poll(self._seconds):
            raise TimeoutError("What listens there does not answer.")
        answer_challenge(link, self._key)
        deliver_challenge(link, self._key)
        link.send_bytes(b"%d of %d" % (self._cluster.rank, self._cluster.world_size))
        return link

    def _accept(
        self, listener: socket.socket, ranks: range, watched: Sequence[Connection] = ()
    ) -> list[Connection]:
        """A connection from each of `ranks`, in order. It gives up if a `watched` one closes."""
        expected = [b"%d of %d" % (rank, self._cluster.world_size) for rank in ranks]
        links: dict[bytes, Connection] = {}
        listener.settimeout(self._seconds)
        while len(links) < len(expected):
            if watched and wait([listener, *watched], self._seconds) != [listener]:
                raise ConnectionError("A rank has ended, or has not come.")
            # A caller that is silent, lacks the key or is of another job is turned away.
            with listener.accept()[0] as caller:
                link = _as_connection(caller.dup())
                _limit_reads(caller, _HANDSHAKE_SECONDS)
                with contextlib.suppress(OSError, EOFError, AuthenticationError):
                    deliver_challenge(link, self._key)
                    answer_challenge(link, self._key)
                    if (name := link.recv_bytes(64)) in expected:
                        _limit_reads(caller, self._seconds)
                        links.setdefault(name, link)
                if link not in links.values():
                    link.close()
        return [links[name] for name in expected]


def _bitwise_or(payloads: list[bytes]) -> bytes:
    total = 0
    for payload in payloads:
        total |= int.from_bytes(payload, "big")
    return total.to_bytes(len(payloads[0]), "big")


def _send(links: list[Connection], payload: bytes) -> None:
    for link in links:
        link.send_bytes(payload)


def _wait_for_main_rank(cluster: Cluster, address: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + collective_timeout()
    warn_at = time.monotonic() + _WARN_SECONDS
    while True:
        try:
            return socket.create_connection(address, _HANDSHAKE_SECONDS)
        except OSError as error:  # Rank 0, or even its machine's name, may not be there yet.
            if time.monotonic() > deadline:
                raise
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                logging.getLogger("xaccel").warning(
                    "Rank %d is still waiting for rank 0 at %s, port %d: %s. If rank 0 is running, "
                    "open that port in the firewall, or list it among the first pod's ports.",
                    *(cluster.rank, *address, error),
                )
            time.sleep(0.05)


def _local_address(link: Connection) -> str:
    with socket.socket(fileno=os.dup(link.fileno())) as twin:
        return str(twin.getsockname()[0]).removeprefix("::ffff:")


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _listen(cluster: Cluster, address: tuple[str, int]) -> socket.socket:
    """Listen on the job's address, or on every interface if the others would not arrive there."""
    family, _, _, _, found = socket.getaddrinfo(*address, 0, socket.SOCK_STREAM)[0]
    try:
        # Debian's hosts file gives a machine's own name a loopback address.
        if cluster.on_one_machine or not is_loopback(str(found[0])):
            return socket.create_server(found, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:  # That is an address which is forwarded here.
            raise
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", address[1]), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def _as_connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(link.detach())


def _limit_reads(link: socket.socket, seconds: float) -> None:
    """A `Connection` has no time-out of its own."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", math.ceil(seconds), 0))
