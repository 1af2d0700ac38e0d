"""When `fit` saves and how it resumes: `Checkpoints` is the settings, `Checkpointer` the work."""

from __future__ import annotations

import contextlib
import datetime
import functools
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from xaccel.arguments import flag, path, whole
from xaccel.callbacks.monitor import Monitor
from xaccel.checkpoints import files, objects, transfer
from xaccel.checkpoints.files import CheckpointFolder, is_checkpoint
from xaccel.contract.results import EpochResult, scalars
from xaccel.errors import CheckpointError, ConfigError
from xaccel.training.run_checkpoint import RunCheckpoint
from xaccel.training.signals import on_sigterm


class Checkpoints:
    """Makes `fit` resume from `directory`, and save there in the background.

    It saves at each epoch's end, as `every` asks, and when `fit` ends. On SIGTERM all ranks
    finish the update, save, and exit with status 143. A second SIGTERM ends the process at once.
    When it resumes, the main rank names the checkpoint and the update on stderr.

    Args:
        directory: a folder for this run alone, which every machine can see.
        every: a number of updates, or a `datetime.timedelta` since the last save.
        keep: how many of the newest checkpoints stay. None keeps all.
        best: `"loss"` or a metric's name, to keep `directory/best`: the checkpoint of `fit`'s best
            evaluation so far. It is never pruned.
        mode: `min` or `max`, for `best`. It is known for `loss`, `mae` and `accuracy`.
        frozen: False leaves out the weights that have never been trainable, such as the base under
            a LoRA adapter. Resuming on another base then raises `CheckpointError`.

    Example:
        ```py
        runner.fit(train, epochs=10, checkpoints=xaccel.Checkpoints("runs/digits", every=500))
        ```
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | datetime.timedelta | None = None,
        keep: int | None = 3,
        best: str | None = None,
        mode: str | None = None,
        frozen: bool = True,
    ) -> None:
        if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
            raise ConfigError(f"directory must be a folder's path, not {directory!r}.")
        self.directory = directory
        if isinstance(every, datetime.timedelta):
            if every <= datetime.timedelta(0):
                raise ConfigError(f"every must be a time above zero, not {every}.")
        elif every is not None:
            every = whole("every", every)
        if best is not None:
            Monitor(best, mode)
        elif mode is not None:
            raise ConfigError('mode goes with best. Name what to compare, as in best="loss".')
        self.every = every
        self.best, self.mode = best, mode
        self.keep = None if keep is None else whole("keep", keep)
        self.frozen = flag("frozen", frozen)


class Checkpointer:
    """One `fit`'s use of a `Checkpoints` folder. Every rank makes each call.

    Attributes:
        every: the updates between saves, if that is how they are timed.
    """

    def __init__(
        self, settings: Checkpoints, contents: RunCheckpoint, stop: Callable[[], None]
    ) -> None:
        self._settings, self._contents, self._stop = settings, contents, stop
        self._state, self._ranks = contents.state, contents.host.ranks
        self._folder = CheckpointFolder(path("directory", settings.directory), settings.keep)
        self._writer = transfer.Writer(self._ranks)
        self.every = settings.every if isinstance(settings.every, int) else None
        self._monitor = None if settings.best is None else Monitor(settings.best, settings.mode)
        self._best_folder = self._folder.directory / "best"
        self._best_score: float | None = None
        self._saved_at: tuple[int, ...] | None = None
        self._save_time = math.inf
        self._terminated = False

    def check_fit(self, has_valid: bool, metric_names: list[str] | None) -> None:
        if self._monitor and not has_valid:
            raise ConfigError("best compares evaluations. Give fit a valid loader.")
        if self._monitor:
            self._monitor.check(metric_names)

    def resume(self) -> None:
        """Load the newest checkpoint, unless the runner has trained further. It writes nothing."""
        folder, state = self._folder.directory, self._state
        found = self._ranks.is_main and bool(self._folder.newest_first() or is_checkpoint(folder))
        if not self._ranks.any(found)[0]:
            return
        snapshot = self._contents.read(folder)
        saved = self._contents.saved_updates(snapshot)
        if state.updates and state.updates >= saved and not state.half_applied:
            if state.updates > saved:
                self._ranks.notice(
                    f"The runner is ahead of the checkpoints in {folder}: it goes on."
                )
            return
        self._contents.restore(snapshot)
        self._saved_at = self._position()
        # Nothing is wrong, so this is no warning. But whatever silences notices silences it too.
        if self._ranks.is_main and logging.getLogger("xaccel").isEnabledFor(logging.WARNING):
            print(f"Resumed from {snapshot.read_from} at update {state.updates}.", file=sys.stderr)

    @contextlib.contextmanager
    def during_fit(self) -> Iterator[None]:
        """Lock the folder and resume from it. On leaving, save whatever is new."""
        with contextlib.ExitStack() as stack:
            with self._ranks.failing_together(CheckpointError):
                if self._ranks.is_main:
                    stack.enter_context(self._folder)
            stack.callback(self._writer.close)
            stack.enter_context(on_sigterm(self._terminate, alone=self._ranks.size == 1))
            self._best_score = self._read_best_score(self._monitor.name) if self._monitor else None
            self.resume()
            if not self._settings.frozen:
                self._contents.checksum_frozen()
            self._restart_clock()
            resumed_at = self._saved_at
            yield
            if self._position() == resumed_at:
                folder = self._folder.directory
                self._ranks.notice(f"The run in {folder} had got this far, so fit trained nothing.")
            if self._position() != self._saved_at:
                self.save()
            self._writer.finish()
            if self._ranks.any(self._terminated)[0]:
                updates = self._state.updates
                self._ranks.notice(f"Stopped by SIGTERM, and saved at update {updates}.")
                raise SystemExit(128 + signal.SIGTERM)

    def on_update(self) -> None:
        if self.every and self._state.updates % self.every == 0:
            self.save()
        elif self._writer.error:
            self._stop()  # The ranks then raise the error together, as fit ends.

    def time_is_up(self) -> bool:
        """By this rank's clock. The ranks must agree before they save."""
        return time.monotonic() >= self._save_time

    def save(self) -> None:
        snapshot, self._saved_at = self._capture(), self._position()
        add = functools.partial(self._folder.add, updates=self._state.updates)
        self._writer.start(snapshot, self._folder.directory / "checkpoint", add)
        self._restart_clock()

    def keep_if_best(self, result: EpochResult, *, last: bool) -> None:
        """After one of `fit`'s own evaluations. The `last` comes when `during_fit` has ended."""
        if self._monitor is None:
            return
        try:
            score = self._monitor.read(result)
        except ConfigError:
            if not last:  # A misspelt name must not cost the training so far.
                self.save()
            raise
        if not self._monitor.improves(score, self._best_score):
            return
        self._best_score, snapshot, folder = score, self._capture(), self._best_folder
        objects.state_of(snapshot)["evaluation"] = scalars(result)
        if last:
            transfer.write(self._ranks, folder, snapshot)
        else:
            self._writer.start(snapshot, folder, functools.partial(files.write, folder))

    def _read_best_score(self, name: str) -> float | None:
        """The best checkpoint holds its own score."""
        ranks, folder = self._ranks, self._best_folder
        if transfer.is_absent(ranks, folder):
            return None
        try:
            state = transfer.read(ranks, folder, lazily=True).validated()
        except CheckpointError as error:
            ours = ranks.from_main(files.is_checkpoint(folder))
            if isinstance(error, files.NewerFormatError) or not ours:
                raise CheckpointError(
                    f"{folder} cannot hold the best checkpoint. {error}"
                ) from error
            ranks.notice(f"The next evaluation replaces the best checkpoint. {error}")
            return None
        if name not in state.get("evaluation", {}):
            raise CheckpointError(
                f"{folder} was not chosen by {name!r}, and has no such value to compare with. "
                "Rename it to keep it, or delete it."
            )
        return state["evaluation"][name]

    def _capture(self) -> files.Snapshot:
        self._writer.finish()  # First, so that the host never holds two copies.
        return self._contents.capture(frozen=self._settings.frozen)

    def _restart_clock(self) -> None:
        if isinstance(every := self._settings.every, datetime.timedelta):
            self._save_time = time.monotonic() + every.total_seconds()

    def _terminate(self) -> None:
        self._terminated = True
        self._stop()

    def _position(self) -> tuple[int, ...]:
        return self._state.epoch, self._state.updates, len(self._state.history)
