"""The process beside each rank that notices when the job has stalled. It ends with its rank."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time

from xaccel import heartbeat
from xaccel.distributed.hangs import report, stacks
from xaccel.distributed.hangs.peers import SILENT_SECONDS, Peers
from xaccel.distributed.hangs.report import Status, Verdict
from xaccel.distributed.hangs.watch import ECHO_SECONDS_IN_A_JOB, SIGTERM_RESTORED, Place, Settings

TIMED_OUT = 124
"""The exit status of a job that hung, as the `timeout` command has it."""

_VERDICT_SECONDS = SILENT_SECONDS + 5  # For rank 0's monitor to compare the ranks.
_REPORTER_SECONDS = 5.0  # For another rank's report, which a launcher cuts short if this one ends.
_HANDLER_SECONDS = 3.0  # For the rank to act on a second SIGTERM by itself.
_SIGTERM_NOTICE_SECONDS = 5.0


class _RankEnded(Exception):
    pass


class Monitor:
    """Watches one rank's heartbeat and its SIGTERMs, and reports or kills it when it is stuck."""

    def __init__(self, place: Place, settings: Settings) -> None:
        self._place, self._settings, self._peers = place, settings, Peers(place)
        self._limit = settings.timeout or settings.report_after
        self._tick = min(1.0, self._limit / 10)
        self._counts, self._idle = heartbeat.counts.tolist(), 0.0
        self._stacks: stacks.Stacks | None = None  # While the job is stalled.
        self._sigterms: list[float] = []
        self._reported = self._sigterm_reported = False

    def run(self) -> None:
        try:
            while True:
                self._wait_a_tick()
                if self._sigterms:
                    self._follow_up_sigterm()
                if self._stalled() and not self._reported:
                    self._report_stall()
        except _RankEnded:
            self._peers.tell(self._status()._replace(ended=True))

    def _job_idle(self) -> float:
        return min(self._idle, self._peers.idle)

    def _stalled(self) -> bool:
        return self._job_idle() >= self._limit

    def _status(self) -> Status:
        updates, steps = self._counts[heartbeat.UPDATES], self._counts[heartbeat.STEPS]
        found = (self._stacks.activity, self._stacks.where()) if self._stacks else (0, "")
        return Status(self._place.rank, self._idle, updates, steps, *found)

    def _wait_a_tick(self) -> None:
        self._peers.tell(self._status())
        start, pipe = time.monotonic(), self._settings.pipe
        while (left := start + self._tick - time.monotonic()) > 0:
            poll = select.poll()  # select.select fails on a descriptor above 1023.
            poll.register(pipe, select.POLLIN)
            if self._peers.socket is not None:
                poll.register(self._peers.socket, select.POLLIN)
            for ready, _ in poll.poll(1000 * left):
                if ready == pipe:
                    self._hear_signals(os.read(pipe, 4096))
                else:
                    self._peers.receive()
        before, self._counts = self._counts, heartbeat.counts.tolist()
        watched = (
            self._settings.timeout or self._place.world_size > 1 or self._counts[heartbeat.TRAINING]
        )
        if self._counts != before or not (watched or self._sigterms):
            self._idle = 0.0
        else:  # Time for which the whole job was suspended does not count.
            self._idle += min(time.monotonic() - start, 2 * self._tick)

    def _hear_signals(self, numbers: bytes) -> None:
        if not numbers:
            raise _RankEnded
        for number in numbers:
            if number == signal.SIGTERM:
                self._sigterms.append(time.monotonic())
            elif number == SIGTERM_RESTORED:
                self._sigterms.clear()

    def _report_stall(self) -> None:
        self._stacks = found = stacks.take(self._settings.pid, self._settings.stacks)
        verdict = self._wait_for_verdict()
        if verdict is not None:
            text = f"No rank has made progress for {self._limit:g} seconds. {verdict.text}"
            reports = verdict.reporter == self._place.rank
            if reports:
                text = f"{text}\n{found.format()}".rstrip()
            if self._settings.timeout:
                self._fail(text, verdict)
            if reports:
                _say(f"{text}\nThe job goes on. To end one that hangs, set XACCEL_TIMEOUT.")
            self._reported = True
        self._stacks = None

    def _wait_for_verdict(self) -> Verdict | None:
        """None if the job has moved after all."""
        deadline = time.monotonic() + _VERDICT_SECONDS
        while time.monotonic() < deadline:
            self._wait_a_tick()
            if not self._stalled():
                return None
            if self._peers.verdict is not None:
                return self._peers.verdict
        return report.alone(self._status())

    def _fail(self, text: str, verdict: Verdict) -> None:
        place, launcher = self._place, self._settings.launcher
        if verdict.reporter == place.rank:
            text += "\nIf the job only needed longer, raise --timeout or XACCEL_TIMEOUT."
        else:
            text += f"\nRank {verdict.reporter}'s stack is in the output of its own machine."
            its_local_rank = verdict.reporter - place.rank + place.local_rank
            here = 0 <= its_local_rank < (place.local_world_size or 0)
            deadline = time.monotonic() + _REPORTER_SECONDS
            while (here or not launcher) and time.monotonic() < deadline:
                self._wait_a_tick()
        if not (launcher and _tell_launcher(launcher, place.rank, text)):
            _say(text)
        self._kill_rank()

    def _follow_up_sigterm(self) -> None:
        """The rank wants to finish its update and save. If it cannot, say why, and end it."""
        first, now, rank = self._sigterms[0], time.monotonic(), self._place.rank
        again = [when for when in self._sigterms if when > first + ECHO_SECONDS_IN_A_JOB]
        stuck_for, grace = min(now - first, self._job_idle()), self._settings.grace
        if again and now > again[0] + _HANDLER_SECONDS:
            _say(f"Rank {rank} is blocked, so it is killed at the second SIGTERM, without saving.")
            self._kill_rank()
        if stuck_for >= _SIGTERM_NOTICE_SECONDS and not self._sigterm_reported:
            self._sigterm_reported = True
            found = stacks.take(self._settings.pid, self._settings.stacks)
            if found.activity is not stacks.Activity.WAITING:
                status = self._status()._replace(where=found.where())
                _say(
                    f"Rank {rank} got SIGTERM, and has not been able to save yet. It is "
                    f"{status.describe()}.\n{found.format()}"
                )
        if stuck_for >= max(grace, _SIGTERM_NOTICE_SECONDS):
            _say(
                f"Rank {rank} is killed without saving, after SIGTERM and {grace:g} seconds with "
                "no progress. If it needed longer, raise --grace or XACCEL_GRACE."
            )
            self._kill_rank()

    def _kill_rank(self) -> None:
        if not _has_closed(self._settings.pipe):  # Or its id may be another process's by now.
            for pid in [self._settings.pid, *stacks.descendants(self._settings.pid)]:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        sys.exit()


def _has_closed(pipe: int) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return any(events & select.POLLHUP for _, events in poll.poll(0))


def _tell_launcher(address: str, rank: int, text: str) -> bool:
    """Report as a failing rank does, and wait until the launcher lets the rank end."""
    with socket.socket(socket.AF_UNIX) as link:
        if link.connect_ex(address):
            return False
        with contextlib.suppress(OSError):
            message = {"rank": rank, "status": TIMED_OUT, "error": text, "hung": True}
            link.sendall(json.dumps(message).encode() + b"\n")
            link.recv(1)
    return True


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"xaccel: {text}\n".encode(errors="backslashreplace"))


def main(arguments: str) -> None:
    """Watch the rank that `watch.start` describes."""
    place, fields = json.loads(arguments)
    settings = Settings(*fields)
    heartbeat.share(settings.counts)
    Monitor(Place(*place), settings).run()
