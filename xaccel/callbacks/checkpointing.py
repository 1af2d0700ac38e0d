"""`Checkpoints`: when `fit` saves, and how it resumes."""

from __future__ import annotations

import contextlib
import datetime
import functools
import logging
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from xaccel.arguments import flag, path, whole
from xaccel.callbacks.best import Best
from xaccel.callbacks.callback import Callback
from xaccel.callbacks.monitor import Monitor, scalars
from xaccel.callbacks.signals import on_sigterm
from xaccel.checkpoints import files, objects, transfer
from xaccel.checkpoints.contents import RunCheckpoint
from xaccel.checkpoints.files import CheckpointFolder, is_checkpoint
from xaccel.contract.types import Batch
from xaccel.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from xaccel.training.runner import EpochRunner
    from xaccel.training.totals import EpochResult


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


class Resumer(Callback):
    """One `fit`'s use of a `Checkpoints` folder, to which it writes nothing.

    With `reload`, the runner's own state cannot be trusted, so it resumes even if it is ahead.
    """

    def __init__(self, checkpoints: Checkpoints, contents: RunCheckpoint, *, reload: bool) -> None:
        self._settings = checkpoints
        self._folder = CheckpointFolder(path("directory", checkpoints.directory), checkpoints.keep)
        self._contents, self._reload = contents, reload
        self._ranks = contents.host.ranks
        self._saved_at: tuple[int, ...] | None = None

    def check_fit(self, runner: EpochRunner, valid: Iterable[Batch] | None) -> None:
        if self._settings.best is not None:
            if valid is None:
                raise ConfigError("best compares evaluations. Give fit a valid loader.")
            Monitor(self._settings.best, self._settings.mode).check(runner._metric_names(valid))

    @contextlib.contextmanager
    def during_fit(self, runner: EpochRunner) -> Iterator[None]:
        self._resume(runner)
        yield

    def keep_if_best(self, runner: EpochRunner, result: EpochResult, *, last: bool) -> None:
        """After one of `fit`'s own evaluations. The `last` comes when `during_fit` has ended."""

    def _resume(self, runner: EpochRunner) -> None:
        folder = self._folder.directory
        found = self._ranks.is_main and bool(self._folder.newest_first() or is_checkpoint(folder))
        if not self._ranks.any(found)[0]:
            return
        snapshot = self._contents.read(folder)
        saved = self._contents.saved_updates(snapshot)
        # Loading would lose what this runner has trained since.
        if runner.updates and runner.updates >= saved and not self._reload:
            if runner.updates > saved:
                self._ranks.notice(
                    f"The runner is ahead of the checkpoints in {folder}: it goes on."
                )
            return
        self._contents.restore(snapshot)
        self._saved_at = _position(runner)
        # Nothing is wrong, so this is no warning. But whatever silences notices silences it too.
        if self._ranks.is_main and logging.getLogger("xaccel").isEnabledFor(logging.WARNING):
            print(f"Resumed from {snapshot.read_from} at update {runner.updates}.", file=sys.stderr)


class Saver(Resumer):
    """A `Resumer` that also writes checkpoints to the folder."""

    def __init__(self, checkpoints: Checkpoints, contents: RunCheckpoint, *, reload: bool) -> None:
        super().__init__(checkpoints, contents, reload=reload)
        self._every = checkpoints.every if isinstance(checkpoints.every, int) else None
        self._best: Best | None = None
        self._writer = transfer.Writer(self._ranks)
        self._terminated = False

    @contextlib.contextmanager
    def during_fit(self, runner: EpochRunner) -> Iterator[None]:
        def terminate() -> None:
            self._terminated = True
            runner.stop()

        with contextlib.ExitStack() as stack:
            with self._ranks.failing_together(CheckpointError):
                if self._ranks.is_main:
                    stack.enter_context(self._folder)
            stack.callback(self._writer.close)
            stack.enter_context(on_sigterm(terminate, alone=self._ranks.size == 1))
            if self._settings.best is not None:
                monitor = Monitor(self._settings.best, self._settings.mode)
                self._best = Best(self._folder.directory, monitor, self._ranks)
            self._resume(runner)
            if not self._settings.frozen:
                self._contents.checksum_frozen()
            self._set_alarm(runner)
            stack.callback(self._contents.run.set_alarm, 0, None)
            resumed_at = self._saved_at
            yield
            if _position(runner) == resumed_at:
                folder = self._folder.directory
                self._ranks.notice(f"The run in {folder} had got this far, so fit trained nothing.")
            if _position(runner) != self._saved_at:
                self._save(runner)
            self._writer.finish()
            if self._ranks.any(self._terminated)[0]:
                self._ranks.notice(f"Stopped by SIGTERM, and saved at update {runner.updates}.")
                raise SystemExit(128 + signal.SIGTERM)

    def on_update(self, runner: EpochRunner) -> None:
        if self._every and runner.updates % self._every == 0:
            self._save(runner)
        elif self._writer.error:
            runner.stop()  # The ranks then raise the error together, as fit ends.

    def on_epoch_end(self, runner: EpochRunner, result: EpochResult) -> None:
        self._save(runner)

    def keep_if_best(self, runner: EpochRunner, result: EpochResult, *, last: bool) -> None:
        try:
            if self._best is None or not self._best.is_beaten_by(result):
                return
        except ConfigError:
            if not last:  # A misspelt name must not cost the training so far.
                self._save(runner)
            raise
        snapshot, folder = self._capture(), self._best.folder
        objects.state_of(snapshot)["evaluation"] = scalars(result)
        if last:
            transfer.write(self._ranks, folder, snapshot)
        else:
            self._writer.start(snapshot, folder, functools.partial(files.write, folder))

    def _save(self, runner: EpochRunner) -> None:
        snapshot, self._saved_at = self._capture(), _position(runner)
        add = functools.partial(self._folder.add, updates=runner.updates)
        self._writer.start(snapshot, self._folder.directory / "checkpoint", add)
        self._set_alarm(runner)

    def _capture(self) -> files.Snapshot:
        self._writer.finish()  # First, so that the host never holds two copies.
        return self._contents.capture(frozen=self._settings.frozen)

    def _set_alarm(self, runner: EpochRunner) -> None:
        if isinstance(every := self._settings.every, datetime.timedelta):
            save = functools.partial(self._save, runner)
            self._contents.run.set_alarm(every.total_seconds(), save)


def _position(runner: EpochRunner) -> tuple[int, ...]:
    return runner.epoch, runner.updates, len(runner._history)
