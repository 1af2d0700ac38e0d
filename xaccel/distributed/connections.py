"""The default way for ranks to talk on the host: each has one TCP connection, to rank 0.

Only bytes travel, never a pickle. Both ends prove that they know `XACCEL_JOB_KEY`, which
`xaccel run` generates for a job on one machine. If it is not set, anyone can pass that test.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import logging
import os
import socket
import struct
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait

from xaccel.distributed.cluster import Cluster, is_loopback
from xaccel.distributed.hangs.watch import collective_timeout, job_key
from xaccel.distributed.ranks import Ranks
from xaccel.distributed.routes import Answer
from xaccel.errors import BackendUnavailableError, XaccelError

_HANDSHAKE_SECONDS = 10
_WARN_SECONDS = 60
_SMALL_BYTES = 1024


@functools.cache
def host_ranks(cluster: Cluster) -> Ranks:
    """For backends: the job's `Ranks`, for use before the backend has its own."""
    return Ranks(
        cluster.rank,
        cluster.world_size,
        lambda sent: connect(cluster).exchange(sent),
        lambda sent, answer: connect(cluster).through_main(sent, answer),
    )


def free_endpoint(cluster: Cluster) -> tuple[str, int]:
    """For backends: an address of this machine that the others can reach, and a free port on it.

    Where only the others know this machine's address, it waits for them to call `host_ranks`.
    """
    try:
        host = _own_address(cluster)
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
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
            connect(cluster)  # A pod's name resolves only some time after the pod has started.
    family, kind, _, _, main = socket.getaddrinfo(cluster.address, 1, 0, socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(main)  # Connecting a UDP socket sends nothing.
        host: str = route.getsockname()[0]
    if is_loopback(host) and not _on_one_machine(cluster):
        # This is rank 0's machine, and its hosts file gives its own name a loopback address.
        return connect(cluster).main_address or host
    return host


def _on_one_machine(cluster: Cluster) -> bool:
    return is_loopback(str(cluster.address)) or cluster.world_size in (1, cluster.local_world_size)


@functools.cache
def connect(cluster: Cluster) -> Connections:
    """This process's connections. torchrun holds the rendezvous port, so they use the next."""
    assert cluster.address is not None
    assert cluster.port is not None
    meet = _call_main_rank if cluster.rank else _accept_other_ranks
    try:
        links = meet(cluster, (cluster.address, cluster.port + 1), job_key())
        main_address = _share_main_address(cluster, links)
    except (OSError, EOFError, AuthenticationError) as error:
        raise BackendUnavailableError(
            f"Rank {cluster.rank} could not meet the other processes at {cluster.address}, port "
            f"{cluster.port + 1}: {error!r}. Check that all of them started, with the same "
            "XACCEL_JOB_KEY if any, and that this port, the one after the rendezvous port, is "
            "free and not behind a firewall."
        ) from error
    connections = Connections(cluster.rank, cluster.world_size, links, main_address)
    # A loader's forked worker would otherwise keep them open after its rank has ended.
    os.register_at_fork(after_in_child=connections.close)
    return connections


class Connections:
    """Rank 0's links to the others, in rank order, or another rank's one link to rank 0.

    `main_address` is the one on which other machines reached rank 0, if any did.
    """

    def __init__(
        self, rank: int, world_size: int, links: list[Connection], main_address: str = ""
    ) -> None:
        self._rank, self._links, self.main_address = rank, links, main_address
        self._lengths = struct.Struct(f"<{world_size}Q")

    def exchange(self, payload: bytes) -> list[bytes]:
        """Every rank's payload, in rank order."""
        answer, start, payloads = self.through_main(payload, self._join), self._lengths.size, []
        for length in self._lengths.unpack_from(answer):
            payloads.append(answer[start : start + length])
            start += length
        return payloads

    def through_main(self, payload: bytes, answer: Answer) -> bytes:
        """What `answer` makes, on rank 0, of every rank's payload."""
        try:
            if self._rank:
                self._links[0].send_bytes(payload)
                return _receive(self._links)[0]
            # Small ones are read as they come, and large ones in turn, to hold only one.
            small = len(payload) <= _SMALL_BYTES
            others = _receive(self._links) if small else (_receive([x])[0] for x in self._links)
            result = answer(itertools.chain([payload], others))
            for link in self._links:
                link.send_bytes(result)
            return result
        except BaseException as error:
            self.close()  # Half an exchange cannot be resumed, and the others must know.
            if not isinstance(error, (OSError, EOFError)):
                raise
            # launch/failure.py matches the first words, to tell this error from its cause.
            raise XaccelError(
                f"Connection closed by peer: rank {self._rank} waited for a process that has ended "
                "or is stuck. See its output, and make the same collective calls on every rank."
            ) from error

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _join(self, payloads: Iterator[bytes]) -> bytes:
        found = list(payloads)
        return b"".join([self._lengths.pack(*map(len, found)), *found])


def _receive(links: list[Connection]) -> list[bytes]:
    """One message from each link, read as they come, so that a closed one is seen at once."""
    found: dict[object, bytes] = {}
    seconds = collective_timeout()
    while silent := [link for link in links if link not in found]:
        ready = set(wait(silent, seconds))
        if not ready:
            raise TimeoutError(f"Nothing came for {seconds:g} seconds.")
        found.update({link: link.recv_bytes() for link in silent if link in ready})
    return [found[link] for link in links]


def _call_main_rank(cluster: Cluster, address: tuple[str, int], key: bytes) -> list[Connection]:
    deadline = time.monotonic() + collective_timeout()
    warn_at = time.monotonic() + _WARN_SECONDS
    while True:
        try:
            link = _as_connection(socket.create_connection(address, _HANDSHAKE_SECONDS))
            break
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
    if not link.poll(collective_timeout()):
        raise TimeoutError("What listens there does not answer.")
    answer_challenge(link, key)
    deliver_challenge(link, key)
    link.send_bytes(b"%d of %d" % (cluster.rank, cluster.world_size))
    return [link]


def _accept_other_ranks(cluster: Cluster, address: tuple[str, int], key: bytes) -> list[Connection]:
    expected = [b"%d of %d" % (rank, cluster.world_size) for rank in range(1, cluster.world_size)]
    links: dict[bytes, Connection] = {}
    with _listen(cluster, address) as listener:
        listener.settimeout(collective_timeout())
        while len(links) < len(expected):
            # A caller that is silent, lacks the key or is of another job is turned away.
            with listener.accept()[0] as caller:
                link = _as_connection(caller.dup())
                _limit_reads(caller, _HANDSHAKE_SECONDS)
                with contextlib.suppress(OSError, EOFError, AuthenticationError):
                    deliver_challenge(link, key)
                    answer_challenge(link, key)
                    if (name := link.recv_bytes(64)) in expected:
                        _limit_reads(caller, collective_timeout())
                        links.setdefault(name, link)
                if link not in links.values():
                    link.close()
    return [links[name] for name in expected]


def _share_main_address(cluster: Cluster, links: list[Connection]) -> str:
    if cluster.rank:
        return _receive(links)[0].decode()
    found = ""
    for link in links:
        with socket.socket(fileno=os.dup(link.fileno())) as twin:
            if not is_loopback(host := twin.getsockname()[0].removeprefix("::ffff:")):
                found = host
                break
    for link in links:
        link.send_bytes(found.encode())
    return found


def _listen(cluster: Cluster, address: tuple[str, int]) -> socket.socket:
    """Listen on the job's address, or on every interface if the others would not arrive there."""
    family, _, _, _, found = socket.getaddrinfo(*address, 0, socket.SOCK_STREAM)[0]
    try:
        # Debian's hosts file gives a machine's own name a loopback address.
        if _on_one_machine(cluster) or not is_loopback(str(found[0])):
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
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(seconds), 0))
