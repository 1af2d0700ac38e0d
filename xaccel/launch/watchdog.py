"""Runs one process for the launcher, and makes sure that it does not outlive the launcher.

A process that is stuck in a collective runs no Python, and a killed one reports nothing. Its
watchdog still forwards signals, reports how it ended, and kills it if the launcher disappears.
There is one watchdog per rank, so this file runs on its own, with the standard library alone.

The two sides exchange lines of JSON over a Unix socket:

    watchdog: {"watchdog": rank, "variables": {...}}
    launcher: {"command": [...], "environment": {...}}
    watchdog: {"pid": n}
    launcher: {"signal": n}, and watchdog: {"terminated": true}, each any number of times
    watchdog: {"status": n}
    launcher: {"exit": n}

The rank is null for the watchdog that runs torchrun. torchrun's own children are the ranks'
watchdogs, so the launcher controls it through their exit status: any but 0 makes it restart them.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TypedDict

# What torchrun tells a rank about the job as it now is.
_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "TORCHELASTIC_RESTART_COUNT",
)


class Message(TypedDict, total=False):
    """What the launcher receives: a watchdog's message, or the fields of a rank's `Failure`."""

    watchdog: int | None
    variables: dict[str, str | None]
    pid: int
    terminated: bool
    status: int
    rank: int
    error: str
    permanent: bool
    hung: bool


class ControlSocket:
    """The launcher's end: a Unix socket in `folder`, which only this user can enter."""

    def __init__(self, folder: str) -> None:
        self.address = os.path.join(folder, "socket")
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(self.address)
        self._server.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._unread: dict[socket.socket, bytes] = {}

    def receive(self, timeout: float) -> Iterator[tuple[socket.socket, Message | None]]:
        """Yield the messages that arrive within `timeout`, and None for a closed connection."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        if self._server in ready:
            link, _ = self._server.accept()
            self._selector.register(link, selectors.EVENT_READ)
            self._unread[link] = b""
        for link in [link for link in self._unread if link in ready]:
            try:
                data = link.recv(1 << 20)
            except ConnectionError:
                data = b""
            *lines, self._unread[link] = (self._unread[link] + data).split(b"\n")
            for line in lines:
                yield link, json.loads(line)
            if not data:
                self.disconnect(link)
                yield link, None

    def disconnect(self, link: socket.socket) -> None:
        """Close one connection, if it is still open."""
        if self._unread.pop(link, None) is not None:
            self._selector.unregister(link)
            link.close()

    def close(self) -> None:
        """Close every connection, which makes each watchdog kill its process."""
        for link in list(self._unread):
            self.disconnect(link)
        self._selector.close()
        self._server.close()


def command(address: str, *, torchrun: bool = False) -> list[str]:
    """The command that starts a watchdog: for torchrun, or for the rank in its RANK variable."""
    return [sys.executable, "-I", "-S", __file__, address, *(["--torchrun"] if torchrun else [])]


def send(link: socket.socket, **message: object) -> None:
    """Send one message. If the other side has gone, the next read says so."""
    with contextlib.suppress(OSError):
        link.sendall(json.dumps(message).encode() + b"\n")


def send_signal(pid: int, number: int) -> None:
    """Signal the leader of a process group, and its children too if the signal is meant to kill."""
    # Data workers must survive SIGTERM, so that their rank can finish its update and save.
    kill = os.killpg if number in (signal.SIGINT, signal.SIGKILL) else os.kill
    with contextlib.suppress(ProcessLookupError, PermissionError):
        kill(pid, number)


def _follow_launcher(messages: Iterable[bytes], pid: int, ended: threading.Event) -> None:
    status = 0
    with contextlib.suppress(OSError, ValueError):
        for message in map(json.loads, messages):
            if "exit" in message:
                status = message["exit"]
                break
            send_signal(pid, message["signal"])
    if not ended.is_set():
        send_signal(pid, signal.SIGKILL)
        ended.wait(10)  # One that is blocked in a driver may never end.
    os._exit(status)


def _watch(address: str, rank: int | None) -> None:
    # A scheduler signals every process of a job, and the launcher alone decides what follows.
    # These are handlers because the child would inherit SIG_IGN.
    early_signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: early_signals.append(number))
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(address)
        send(link, watchdog=rank, variables={name: os.environ.get(name) for name in _VARIABLES})
        messages = link.makefile("rb")
        task = json.loads(messages.readline())
    except (OSError, ValueError):
        return  # The job ended before this process could start.
    environment = {**os.environ, **task["environment"]}
    process = subprocess.Popen(
        task["command"],
        env={key: value for key, value in environment.items() if value is not None},
        start_new_session=True,
    )
    send(link, pid=process.pid)
    # torchrun sends its children SIGTERM when a machine joins or leaves.
    signal.signal(signal.SIGTERM, lambda *_: send(link, terminated=True))
    if signal.SIGTERM in early_signals:
        send(link, terminated=True)
    ended = threading.Event()
    follower = threading.Thread(target=_follow_launcher, args=(messages, process.pid, ended))
    follower.start()
    status = process.wait()
    if status:
        send_signal(process.pid, signal.SIGKILL)
    ended.set()
    send(link, status=status)
    follower.join()


if __name__ == "__main__":
    _watch(sys.argv[1], None if "--torchrun" in sys.argv[2:] else int(os.environ["RANK"]))
