"""Defers Ctrl-C and SIGTERM until the current update has finished. A second one acts at once."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from xaccel.distributed.hangs import watch

# One SIGTERM often arrives twice: `timeout` sends it to the process and to its group, and a
# launcher passes on the one that a scheduler has sent to every process.
ECHO_SECONDS = 0.1


class DeferredInterrupt:
    """Inside `deferring`, the first Ctrl-C is raised by the next `check`."""

    def __init__(self) -> None:
        self._pending = False

    def check(self) -> None:
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        if (
            not _on_main_thread()
            or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        ):
            yield  # Ctrl-C does not reach this thread, or is the script's own to handle.
            return
        pid = os.getpid()

        def handle(number: int, frame: object) -> None:
            if self._pending or os.getpid() != pid:
                raise KeyboardInterrupt
            self._pending = True
            _say("Stopping at the next safe point. Ctrl-C again stops at once.")

        try:
            with _handling(signal.SIGINT, handle):
                yield
            self.check()
        finally:
            self._pending = False


@contextlib.contextmanager
def on_sigterm(action: Callable[[], None], *, alone: bool) -> Iterator[None]:
    """Call `action` at the first SIGTERM, and end the process at a second.

    If the process is blocked, its monitor says where, and ends it.
    """
    if not _on_main_thread():
        logging.getLogger("xaccel").warning("Off the main thread, fit cannot save on SIGTERM.")
        yield
        return
    echo, times = ECHO_SECONDS if alone else watch.ECHO_SECONDS_IN_A_JOB, []

    def handle(number: int, frame: object) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > echo:
            os._exit(128 + number)
        if alone and len(times) == 1:  # In a job, this is also how a peer's failure arrives.
            _say("Got SIGTERM: saving after this update. SIGTERM again stops at once.")
        action()

    with watch.putting_off_sigterm(), _handling(signal.SIGTERM, handle):
        yield


@contextlib.contextmanager
def _handling(number: int, handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = signal.getsignal(number)
    try:
        signal.signal(number, handler)
        yield
    finally:
        if signal.getsignal(number) is handler:  # Or a callback has set one of its own.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # Not print, which a handler may have interrupted.
        os.write(2, f"{line}\n".encode())


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
