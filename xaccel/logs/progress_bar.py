"""The progress bar."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from xaccel.arguments import positive
from xaccel.contract.results import EpochResult, scalars
from xaccel.events import Callback, Runner


class ProgressBar(Callback):
    """Shows the loss, samples per second and the epoch's time left, on the main rank.

    Args:
        interval: the seconds between redraws. Only a redraw waits for the device.
    """

    def __init__(self, interval: float = 0.5) -> None:
        self._interval = positive("interval", interval, or_zero=True)
        self._bar: Any = None
        self._due = 0.0
        self._compiling = False
        self._first: tuple[float, Any] = (0.0, None)

    def on_update(self, runner: Runner) -> None:
        if time.monotonic() < self._due or not runner.backend.is_main:
            return
        status, now = runner.status(), time.monotonic()
        if self._compiling:  # A new bar, whose speed leaves that time out.
            self._close()
        if self._bar is None:
            self._bar, self._first = _open(f"epoch {runner.epoch}"), (now, status)
        began, first = self._first
        parts = [f"loss {status.loss:.4g}"]
        if now > began and status.samples > first.samples:
            parts.append(f"{(status.samples - first.samples) / (now - began):,.0f} samples/s")
        if status.batches_left is not None and first.batches_left is not None:
            done = first.batches_left - status.batches_left
            self._bar.total, self._bar.n = first.batches_left + 1, done + 1
            if done > 0:
                left = status.batches_left * (now - began) / done
                parts.append(f"{self._bar.format_interval(left)} left")
        self._bar.set_postfix_str(", ".join(parts))
        self._due = now + self._interval

    def on_epoch_end(self, runner: Runner, result: EpochResult) -> None:
        if not runner.backend.is_main:
            return
        parts = [*_format(result, ""), *(_format(result.valid, "valid ") if result.valid else [])]
        parts.append(f"{result.samples / max(result.seconds, 1e-9):,.0f} samples/s")
        self._close()  # A plain line takes the bar's place, since a bar is cut to the terminal.
        print(f"epoch {result.epoch}: {', '.join(parts)}", file=sys.stderr)

    @contextlib.contextmanager
    def during_fit(self, runner: Runner) -> Iterator[None]:
        try:
            yield
        finally:
            self._close()

    def _show_compiling(self) -> None:
        self._close()
        self._bar, self._due, self._compiling = _open("compiling"), 0.0, True

    def _close(self) -> None:
        self._compiling = False
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def is_interactive() -> bool:
    """Whether this runs on a terminal or in a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _open(title: str) -> Any:
    from tqdm.auto import tqdm  # Slow to import, and `import xaccel` should be quick.

    layout = "{desc} |{bar:16}| {elapsed}{postfix}"
    return tqdm(desc=title, bar_format=layout, leave=False)


def _format(result: EpochResult, prefix: str) -> list[str]:
    return [f"{prefix}{name} {value:.4g}" for name, value in scalars(result).items()]
