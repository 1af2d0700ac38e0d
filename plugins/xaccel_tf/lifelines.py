"""Tells a rank that another has ended, which a TensorFlow session cannot.

A session waits for a server that has gone, and a queue for a client that has. So rank 0 keeps an
idle connection with every other rank, which the system closes however the process ends.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

_CONNECT_SECONDS = 120


class Lifelines:
    """This rank's connections: to every other rank on rank 0, and to rank 0 elsewhere.

    Attributes:
        ends: for each connection, a future that is done once the other side has let go.
    """

    def __init__(
        self, rank: int, world_size: int, host: str, exchange: Callable[[bytes], list[bytes]]
    ) -> None:
        if rank:
            self._links = [
                socket.create_connection((host, int(exchange(b"")[0])), _CONNECT_SECONDS)
            ]
        else:
            with _listen(host, world_size) as listener:
                listener.settimeout(_CONNECT_SECONDS)
                exchange(b"%d" % listener.getsockname()[1])
                self._links = [listener.accept()[0] for _ in range(world_size - 1)]
        self.ends: list[Future[None]] = [Future() for _ in self._links]
        for link, end in zip(self._links, self.ends):
            threading.Thread(target=_watch, args=(link, end), daemon=True).start()

    def let_go(self, linger: float = 0) -> None:
        """Tell the other sides, and wait up to `linger` seconds for them to let go too."""
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)
        wait(self.ends, linger)


def _listen(host: str, backlog: int) -> socket.socket:
    if host in ("127.0.0.1", "::1"):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=backlog)
    # A name may stand for one address here and for another on the other machines.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=backlog, dualstack_ipv6=both)


def _watch(link: socket.socket, end: Future[None]) -> None:
    link.settimeout(None)
    with contextlib.suppress(OSError):
        link.recv(1)
    end.set_result(None)
