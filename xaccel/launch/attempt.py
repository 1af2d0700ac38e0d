"""One start of this machine's ranks: which of them run, and how each has ended."""

from __future__ import annotations

import signal
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

from xaccel.launch import watchdog
from xaccel.launch.failure import STOPPED, Failure

EXIT_SECONDS = 3.0
"""For a rank to clean up and exit."""


@dataclass(frozen=True)
class StopRequest:
    """A signal has asked the ranks to exit, and they have until the deadline."""

    signal: int
    deadline: float


@dataclass
class WatchedProcess:
    """The process that a watchdog runs: a rank, or torchrun if `rank` is None."""

    rank: int | None
    pid: int | None = None
    ended: bool = False


class Attempt:
    """The ranks' state, as their watchdogs report it.

    Attributes:
        watchdogs: each rank's connection.
        waiting: the connections of ranks that have reported an error, and wait to exit.
        variables: what the ranks were told about the job. Empty until the first has started.
        closing: whether the launcher is ending what is left, and so records no more errors.
        machines_changed: whether torchrun has asked for the stop, as a machine joined or left.
    """

    def __init__(self, processes: int, grace: float) -> None:
        self._processes, self._grace = processes, grace
        self.watchdogs: dict[socket.socket, WatchedProcess] = {}
        self.waiting: dict[socket.socket, int] = {}
        self.variables: Mapping[str, str | None] = {}
        self.statuses: dict[int, int] = {}
        self.failures: list[Failure] = []
        self.stop: StopRequest | None = None
        self.closing = self.machines_changed = self._killed_on_request = False

    @property
    def finished(self) -> list[int]:
        """The ranks that have succeeded."""
        return [rank for rank, status in self.statuses.items() if status == 0]

    def running(self) -> list[socket.socket]:
        return [link for link, process in self.watchdogs.items() if not process.ended]

    def all_ended(self) -> bool:
        return len(self.statuses) == self._processes

    def all_ended_or_failed(self) -> bool:
        return len({*self.statuses, *self.waiting.values()}) == self._processes

    def past_deadline(self) -> bool:
        return self.stop is not None and time.monotonic() > self.stop.deadline

    def signal_ranks(self, number: int) -> None:
        for link in self.running():
            watchdog.send(link, signal=number)

    def ask_to_stop(self, number: int) -> None:
        self._begin_stopping(number)
        self.signal_ranks(number)

    def on_machines_changed(self) -> None:
        """Let the ranks save, as for SIGTERM."""
        self.machines_changed = True
        if self.stop is None and not self.failures:
            self.ask_to_stop(signal.SIGTERM)

    def kill_on_request(self) -> None:
        self._killed_on_request = True
        self.signal_ranks(signal.SIGKILL)

    def on_error(self, link: socket.socket, failure: Failure) -> bool:
        """Record a rank's error, and return False if it only follows from the job's ending."""
        self.waiting[link] = failure.rank
        caused_by_stop = self.stop is not None and (
            failure.lost_a_peer or failure.status == 128 + signal.SIGINT
        )
        if caused_by_stop or self.closing:
            return False
        self.failures.append(failure)
        return True

    def on_end(self, rank: int, status: int) -> None:
        self.statuses[rank] = status
        if self.closing:
            return
        if status == STOPPED and self.stop is None:
            # This rank got SIGTERM from someone else. Give the others time to save too.
            self._begin_stopping(signal.SIGTERM)
        expected = [0, STOPPED]
        if self.stop is not None:
            expected.append(-self.stop.signal)
            # torchrun kills the watchdogs of ranks that are slow to stop.
            if self._killed_on_request or self.machines_changed:
                expected.append(-signal.SIGKILL)
        if status not in expected and rank not in self.waiting.values():
            self.failures.append(Failure(rank, status))

    def _begin_stopping(self, number: int) -> None:
        seconds = self._grace if number == signal.SIGTERM else EXIT_SECONDS
        self.stop = StopRequest(number, time.monotonic() + seconds)
