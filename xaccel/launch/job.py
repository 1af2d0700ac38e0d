"""This machine's part of a job: start its ranks, watch them, and end or restart them together."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xaccel import heartbeat
from xaccel.callbacks.signals import ECHO_SECONDS
from xaccel.checkpoints.files.locks import ATTEMPT
from xaccel.diagnostics import porting
from xaccel.distributed.cluster import is_loopback
from xaccel.distributed.restarts import RESTARTS
from xaccel.errors import XaccelError
from xaccel.launch import bootstrap, torchrun, watchdog
from xaccel.launch.attempt import EXIT_SECONDS, Attempt, Watched
from xaccel.launch.control_socket import ControlSocket, Message
from xaccel.launch.failure import Failure, describe_status, explain, find_cause
from xaccel.launch.layout import Layout
from xaccel.launch.output import Relay
from xaccel.launch.torchrun import Restarts

_REPORT_SECONDS = 1.0  # For the other ranks to report their failures.
_KILL_SECONDS = 10.0  # For a killed process to disappear.
_REGROUP_SECONDS = 3.0  # For torchrun to learn of a change that another machine has acted on.
_NO_RESTARTS = Restarts()


@dataclass(frozen=True)
class Ending:
    """How a job ended. `signal` is the one that asked the launcher itself to stop, if any did."""

    status: int
    signal: int | None
    report: str = ""
    cause: Failure | None = None


def launch(
    program: Sequence[str],
    layout: Layout,
    environ: Mapping[str, str],
    *,
    torchrun: bool,
    grace: float,
    restarts: Restarts = _NO_RESTARTS,
) -> int:
    """Run `program` as each of this machine's ranks, and return the job's exit status.

    After SIGTERM the ranks have `grace` seconds to save and exit.
    """
    ending = run(
        program, layout, environ, torchrun=torchrun, grace=grace, restarts=restarts, then_exit=True
    )
    if ending.report:
        print(ending.report, file=sys.stderr)
    return ending.status


def run(
    program: Sequence[str],
    layout: Layout,
    environ: Mapping[str, str],
    *,
    torchrun: bool,
    grace: float,
    restarts: Restarts = _NO_RESTARTS,
    relay: Relay | None = None,
    then_exit: bool = False,
) -> Ending:
    """`launch`, without printing how the job ended. The ranks print through any `relay`.

    With `then_exit`, a signal that stopped the job stays ignored, so that its next copy cannot
    take the place of the report and the exit status.
    """
    # The path of a Unix socket is limited to about 100 bytes.
    parent = None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="xaccel-", dir=parent) as folder,
        contextlib.closing(ControlSocket(folder)) as control,
        porting.collecting(layout.environment(environ)) as variables,
    ):
        job = _Job(program, layout, variables, control, grace, restarts, relay)
        with _handling_signals(job.on_signal) as afterwards:
            ending = job.run(torchrun)
            if then_exit and ending.signal:
                afterwards[ending.signal] = signal.SIG_IGN
            return ending


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[dict[int, Any]]:
    """Handle the launcher's signals in the block. Yields the handlers to restore after it."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Python lets no other thread handle them.
    before: dict[int, Any] = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield before
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class _Job:
    def __init__(
        self,
        program: Sequence[str],
        layout: Layout,
        environ: Mapping[str, str],
        control: ControlSocket,
        grace: float,
        restarts: Restarts,
        relay: Relay | None,
    ) -> None:
        self._program, self._layout, self._environ = program, layout, environ
        self._control, self._grace, self._restarts, self._relay = control, grace, restarts, relay
        self._attempt, self._earlier_attempts = Attempt(layout.processes, grace), 0
        self._through_torchrun = False
        self._children: list[subprocess.Popen[bytes]] = []
        self._watched: dict[socket.socket, Watched] = {}
        self._early: list[tuple[socket.socket, Message]] = []  # Watchdogs of the next attempt.
        self._torchrun_status: int | None = None
        self._signals: list[int] = []
        self._stopped_by: int | None = None
        self._sigterm_at = float("inf")

    def on_signal(self, number: int, _frame: object) -> None:
        self._signals.append(number)
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self._stopped_by = self._stopped_by or number

    def run(self, through_torchrun: bool) -> Ending:
        self._through_torchrun = through_torchrun
        if through_torchrun:
            self._start(watchdog.command(self._control.address, torchrun=True), {})
        while True:
            for rank in () if through_torchrun else self._layout.ranks:
                self._start(watchdog.command(self._control.address), self._layout.variables(rank))
            ending = self._watch()
            self._end_ranks()
            notice = self._restart_notice(ending)
            if ending is None or notice is None:
                break
            print("\n".join(filter(None, [ending.report, notice])), file=sys.stderr, flush=True)
            self._release_watchdogs(1 if through_torchrun else 0)
            self._next_attempt()
        status = self._torchrun_status or self._children_status()
        starter = "A rank's watchdog" if self._torchrun_status is None else "torch.distributed.run"
        self._close()
        if ending is not None:
            return dataclasses.replace(ending, signal=self._stopped_by)
        advice = "`xaccel doctor` checks the installation."
        if self._restarts.wanted and self._layout.machines > 1:
            advice = (
                f"{self._layout.address} holds the rendezvous, and the job cannot go on if its "
                "launcher has ended, or if too few machines come. Start the job again to resume."
            )
        raise XaccelError(
            f"{starter} {describe_status(status)} before the ranks had finished. See its "
            f"output above; {advice}"
        )

    def _watch(self) -> Ending | None:
        """Wait until the attempt is over. None if what starts the ranks has failed."""
        attempt = self._attempt
        self._wait(lambda: attempt.all_ended() or self._must_close())
        if failures := attempt.failures:
            self._wait(attempt.all_ended_or_failed, _REPORT_SECONDS)
            # A lost peer is only a symptom, and the rank that caused it may still be unwinding.
            self._wait(
                lambda: attempt.all_ended_or_failed() or not find_cause(failures).lost_a_peer,
                EXIT_SECONDS,
            )
            report = explain(failures, attempt.finished, self._layout.machines)
            cause = find_cause(failures)
            return Ending(cause.exit_status, None, report, cause)
        if attempt.stop is None:
            return Ending(0, None) if attempt.all_ended() else None
        report = ""
        if attempt.running() and attempt.past_deadline() and attempt.stop.signal == signal.SIGTERM:
            report = (
                f"xaccel run: killed the ranks still running {self._grace:g} seconds after "
                "SIGTERM. If they need longer to save, raise --grace."
            )
        succeeded = len(attempt.finished) == self._layout.processes
        return Ending(0 if succeeded else 128 + attempt.stop.signal, None, report)

    def _must_close(self) -> bool:
        attempt = self._attempt
        if attempt.failures or attempt.past_deadline():
            return True
        if attempt.stop is not None:
            # torchrun may have been signalled too. Only the ranks matter now.
            return not attempt.running()
        return self._torchrun_status is not None or self._children_status() != 0

    def _children_status(self) -> int:
        return next((status for child in self._children if (status := child.poll())), 0)

    def _restart_notice(self, ending: Ending | None) -> str | None:
        """What to say if the ranks are to start again, and otherwise None."""
        attempt, restarts = self._attempt, self._restarts
        if ending is None or not restarts.wanted or not (ending.status or attempt.regrouping):
            return None
        # The ranks also save and stop when another machine is told to, or sees a new one first.
        from_elsewhere = not attempt.failures and attempt.variables.get("GROUP_WORLD_SIZE") != "1"
        if from_elsewhere and self._through_torchrun:
            self._wait(lambda: attempt.regrouping or bool(self._stopped_by), _REGROUP_SECONDS)
        if self._stopped_by or self._torchrun_status is not None:
            return None
        if not all(failure.allows_restart for failure in attempt.failures):
            return None
        if attempt.regrouping:
            return "xaccel run: a machine has joined, left or restarted, so the job regroups."
        if not attempt.failures and not (from_elsewhere and restarts.fewest_machines):
            return None
        counted = attempt.variables.get("TORCHELASTIC_RESTART_COUNT")
        used = int(counted or 0) if self._through_torchrun else self._earlier_attempts
        if used >= restarts.most:
            print(
                f"xaccel run: no restart is left of the {restarts.most} allowed.", file=sys.stderr
            )
            return None
        cause = "" if attempt.failures else "a rank got SIGTERM, perhaps as its machine left; "
        return f"xaccel run: {cause}restart {used + 1} of {restarts.most}."

    def _end_ranks(self) -> None:
        attempt = self._attempt
        attempt.closing = True
        if attempt.failures:
            for link in attempt.running():
                if attempt.watchdogs[link].rank not in attempt.waiting.values():
                    watchdog.send(link, signal=signal.SIGTERM)
            for link in attempt.waiting:
                self._control.disconnect(link)
            self._wait(lambda: not attempt.running(), EXIT_SECONDS)
        attempt.signal_ranks(signal.SIGKILL)
        self._wait(lambda: not attempt.running(), _KILL_SECONDS)

    def _release_watchdogs(self, status: int) -> None:
        for link in self._attempt.watchdogs:
            watchdog.send(link, exit=status)

    def _next_attempt(self) -> None:
        self._attempt = Attempt(self._layout.processes, self._grace)
        self._earlier_attempts += 1
        if self._stopped_by:  # It came just now.
            self._signals.append(self._stopped_by)
        early, self._early = self._early, []
        for link, message in early:
            self._on_watchdog(link, message)

    def _close(self) -> None:
        self._release_watchdogs(0)
        for link, _ in self._early:
            self._control.disconnect(link)
        if len(self._attempt.finished) == self._layout.processes:
            # torchrun holds the store that other machines may still need, and waits for them.
            self._wait(lambda: not self._watched or self._attempt.stop is not None)
        # torchrun needs a moment to tell the other machines that it is done.
        self._wait(lambda: not self._watched, _REPORT_SECONDS)
        for link in self._watched:
            watchdog.send(link, signal=signal.SIGKILL)
        self._wait(
            lambda: not self._watched and all(child.poll() is not None for child in self._children),
            _KILL_SECONDS,
        )

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Handle signals and messages until `done()`, or for `seconds` at most."""
        end = time.monotonic() + seconds
        while not done() and time.monotonic() < end:
            for link, message in self._control.receive(0.05):
                # Signals first: one that reached every process explains the exits that follow.
                self._handle_signals()
                self._handle_message(link, message)
            self._handle_signals()
            heartbeat.beat()  # A script that waits for `spawn` may be watched too.
            if self._relay:
                self._relay.forward()

    def _handle_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number == signal.SIGTERM:
                self._sigterm_at = min(self._sigterm_at, time.monotonic())
            repeated = (
                number == signal.SIGTERM and time.monotonic() > self._sigterm_at + ECHO_SECONDS
            )
            if number in (signal.SIGUSR1, signal.SIGUSR2):
                self._attempt.signal_ranks(number)
            elif self._attempt.stop is None:
                self._attempt.ask_to_stop(signal.SIGTERM if number == signal.SIGHUP else number)
            elif number == signal.SIGINT or repeated:
                self._attempt.kill_on_request()

    def _handle_message(self, link: socket.socket, message: Message | None) -> None:
        if message is None:
            self._early = [each for each in self._early if each[0] is not link]
            process = self._watched.get(link)
            if process and not process.ended:  # Something killed the watchdog itself.
                if process.pid:
                    watchdog.send_signal(process.pid, signal.SIGKILL)
                self._on_end(link, -signal.SIGKILL)
            self._watched.pop(link, None)
        elif "watchdog" in message:
            self._on_watchdog(link, message)
        elif "pid" in message:
            self._watched[link].pid = message["pid"]
        elif "terminated" in message:
            regroups = self._restarts.wanted and self._layout.machines > 1
            if regroups and link in self._attempt.watchdogs:
                self._attempt.regroup()
        elif "error" in message:
            kinds = message.get("permanent", False), message.get("hung", False)
            failure = Failure(message["rank"], message["status"], message["error"], *kinds)
            if not self._attempt.on_error(link, failure):
                self._control.disconnect(link)
        else:
            self._on_end(link, message["status"])

    def _on_watchdog(self, link: socket.socket, message: Message) -> None:
        """Tell a new watchdog what to run. This way, torchrun never parses the script's flags."""
        attempt, process = self._attempt, Watched(message["watchdog"])
        if attempt.regrouping and not self._stopped_by:
            self._early.append((link, message))
            return
        if attempt.closing or attempt.stop is not None:
            self._control.disconnect(link)
            return
        self._watched[link] = process
        variables: Mapping[str, str | None]
        if process.rank is None:
            command = torchrun.command(self._layout, self._restarts, self._control.address)
            variables = torchrun.variables(self._restarts, self._grace)
        else:
            if self._restarts.fewest_machines and not attempt.watchdogs:
                size = "{WORLD_SIZE}, on {GROUP_WORLD_SIZE} of".format_map(message["variables"])
                print(
                    f"xaccel run: the world size is {size} up to {self._layout.machines} machines.",
                    file=sys.stderr,
                    flush=True,
                )
            attempt.watchdogs[link], attempt.variables = process, message["variables"]
            command = bootstrap.command(self._control.address, self._program)
            variables = {
                torchrun.AUTOLOAD: self._environ.get(torchrun.AUTOLOAD),
                RESTARTS: str(self._earlier_attempts) if self._restarts.wanted else None,
                ATTEMPT: self._name_attempt(),
            }
        watchdog.send(link, command=command, environment=variables)

    def _name_attempt(self) -> str | None:
        """A name for the job, by its rendezvous, and for this start, by rank 0's new port."""
        told, layout = self._attempt.variables, self._layout
        if not self._restarts.wanted or is_loopback(layout.address):
            return None
        return f"{layout.address}:{layout.port} {told.get('MASTER_ADDR')}:{told.get('MASTER_PORT')}"

    def _on_end(self, link: socket.socket, status: int) -> None:
        process = self._watched[link]
        process.ended = True
        if process.rank is None:
            self._torchrun_status = status
            watchdog.send(link, exit=0)
        elif link in self._attempt.watchdogs:
            self._attempt.on_end(process.rank, status)

    def _start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        environ = {**self._environ, **variables}
        out, err = (self._relay.stdout, self._relay.stderr) if self._relay else (None, None)
        self._children.append(
            subprocess.Popen(command, env=environ, stdout=out, stderr=err, start_new_session=True)
        )
