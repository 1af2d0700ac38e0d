"""Groups an epoch's batches into updates, and keeps the place across pauses and checkpoints."""

from __future__ import annotations

import collections
import enum
import itertools
from collections.abc import Iterable, Iterator

from xaccel.contract.engine import MicroBatch
from xaccel.contract.profiling import mark
from xaccel.contract.types import Batch
from xaccel.errors import CheckpointError, DataError
from xaccel.hooks import BackendHooks
from xaccel.loading import Cursor, Loader, as_loader
from xaccel.loading.loader import Purpose
from xaccel.storage.stored import TRAINING_DATA, SavedTrainingData
from xaccel.storage.validation import validate, validate_loader
from xaccel.training.sizing import Sizing

_FRESH = SavedTrainingData(loader=None, finished=False)
_NO_ROWS_LEFT = MicroBatch(None, 0, True)


class _Epoch(enum.IntEnum):
    """The states of an epoch, in the order that it goes through them."""

    UNOPENED = enum.auto()
    READING = enum.auto()
    READ = enum.auto()  # This rank's loader has run out, though a batch may still be waiting.
    FINISHED = enum.auto()  # No rank has a batch left.


class TrainingData:
    """The runner's place in its training data. Each of the loader's batches is a micro-batch.

    A batch that has been read waits here until its update is counted, so an error loses none.

    Attributes:
        cursor: the place after the last update that was counted.
        latest: the micro-batches of the last update that was begun.
    """

    latest: list[MicroBatch]
    _loader: Loader
    _batches: Iterator[tuple[Batch, Cursor]] | None
    _peeked: list[tuple[Batch, int, int]]  # Each with its rows and its samples.

    def __init__(self, host: BackendHooks, accumulate: int, sizing: Sizing) -> None:
        self._host, self._accumulate, self.sizing = host, accumulate, sizing
        self._source: Iterable[Batch] | None = None
        self._saved: SavedTrainingData | None = None
        self._move_to(Cursor(0))

    @property
    def finished(self) -> bool:
        """Whether no rank has a batch left in the epoch."""
        return self._state is _Epoch.FINISHED

    @property
    def reads_ahead_safely(self) -> bool:
        return self._loader.reads_ahead_safely

    def attach(self, source: Iterable[Batch], epoch: int) -> None:
        """Read from `source`. A new object over the same data goes on from the same place."""
        known = self._source is not None and source is self._source
        if known and self._saved is None:
            return
        state = self.state_dict() if self._saved is not None or self.cursor.position else _FRESH
        loader = self._loader if known else as_loader(self._host, source)
        try:
            with self._host.ranks.failing_together(CheckpointError):
                start = loader.cursor_from(state["loader"]) if state["loader"] else Cursor(epoch)
        except CheckpointError:
            if self._saved is not None:
                raise
            self._host.ranks.notice(f"Epoch {epoch} goes on with other data, from its start.")
            state, start = _FRESH, Cursor(epoch)
        self._source, self._loader, self._saved = source, loader, None
        self._move_to(start)
        if state["finished"]:
            if loader.carries_state:
                self._read(1)  # It goes on from its state at the end of this pass.
            self.finish()

    def release(self, source: Iterable[Batch]) -> None:
        """Before `source` is read for another purpose, which may disturb the pass under way."""
        if source is not None and source is self._source and self._loader.carries_state:
            self._batches = None

    # What this rank tells the others of its next update.

    def has_batch(self) -> bool:
        return self._read(1)

    def may_have_more(self) -> bool:
        """Like `has_batch`, without reading."""
        return self._state < _Epoch.READ or bool(self._waiting)

    def read_early(self) -> bool:
        """Read the next update's batches, if that can do no harm. Return whether it did."""
        if self._state is _Epoch.UNOPENED or not self.reads_ahead_safely:
            return False
        self._read_quietly(self._accumulate)
        return self._read_error is None

    def surely_has_rows(self) -> bool:
        """Whether all of the next update's micro-batches have been read, and each has rows."""
        waiting = itertools.islice(self._waiting, self._accumulate)
        return len(self._waiting) >= self._accumulate and all(
            self.sizing.measure(*each).rows for each in waiting
        )

    # One update.

    def micro_batches(self) -> Iterator[MicroBatch]:
        """Each is read only after the step before it, since both may draw random numbers."""
        self._taken, self._samples, self.latest = 0, 0, []
        last = False
        while not last:
            micro_batch = _NO_ROWS_LEFT
            if self._read(self._taken + 1):
                batch, cursor = self._waiting[self._taken]
                self._taken += 1
                last = self._taken == self._accumulate
                last = last or (cursor.left == 0 and not self._read(self._taken + 1))
                rows, samples, _ = self.sizing.measure(batch, cursor)
                self._samples += samples
                micro_batch = MicroBatch(batch if rows else None, rows, last)
            self.latest.append(micro_batch)
            last = micro_batch.last
            yield micro_batch

    def peek(self, count: int) -> list[tuple[Batch, int]]:
        """Up to `count` batches after the update's own, with their rows. An empty one ends them."""
        self._read_quietly(self._taken + count)
        self._peeked = []
        for batch, cursor in itertools.islice(self._waiting, self._taken, self._taken + count):
            rows, samples, _ = self.sizing.measure(batch, cursor)
            if not rows:
                break
            self._peeked.append((batch, rows, samples))
        return [each[:2] for each in self._peeked]

    def commit(self, peeked: int) -> int:
        """Move past the update's batches, and so many from `peek`. Return their samples."""
        samples = self._samples
        if peeked:
            samples += sum(each[2] for each in self._peeked[:peeked])
            self.latest = [MicroBatch(*self._peeked[peeked - 1][:2], True)]
        for _ in range(self._taken + peeked):
            _, self.cursor = self._waiting.popleft()
        self._taken = 0
        return samples

    def check_for_end(self) -> None:
        """Where this rank can tell alone, end the epoch before any callback saves a checkpoint."""
        ended = self.cursor.left == 0 and not self._read(1)
        if ended and (self._loader.equal_lengths or self._host.mesh.data.size == 1):
            self.finish()

    # The epoch, and checkpoints.

    def finish(self) -> None:
        """Note that no rank has a batch left."""
        self._state = _Epoch.FINISHED

    def empty_error(self) -> DataError:
        """The error for an epoch that had no samples. The next call starts that epoch again."""
        self._move_to(Cursor(self.cursor.epoch))
        return self._loader.empty_error()

    def end_epoch(self) -> None:
        """Move on from an epoch that is finished."""
        self._loader.check_end(self.cursor)
        self._move_to(Cursor(self.cursor.epoch + 1))

    def state_dict(self) -> SavedTrainingData:
        if self._saved is not None:
            return self._saved
        loader = None if self._source is None else self._loader.state_at(self.cursor)
        return SavedTrainingData(loader=loader, finished=self.finished)

    def load_state_dict(self, state: SavedTrainingData) -> None:
        """Keep `state` until the next call brings a loader."""
        validate(state, SavedTrainingData, repr(TRAINING_DATA))
        if state["loader"] is not None:
            validate_loader(state["loader"], f"{TRAINING_DATA!r}['loader']")
            generators = self._host.generators(host_only=True)
            generators.validate(state["loader"].get("stream", {}).get("random") or {})
        self._saved = SavedTrainingData(loader=state["loader"], finished=state["finished"])

    def _move_to(self, cursor: Cursor) -> None:
        self.cursor = self._read_to = cursor
        self.latest = []
        self._state = _Epoch.UNOPENED
        self._read_error: Exception | None = None
        self._batches = None
        self._waiting: collections.deque[tuple[Batch, Cursor]] = collections.deque()
        self._peeked = []
        self._taken = self._samples = 0  # Of those waiting, by the update under way.

    def _read_quietly(self, count: int) -> None:
        try:
            self._read(count)
        except Exception as error:
            self._read_error = error  # It is raised when its batch's turn comes.

    def _read(self, count: int) -> bool:
        """Read until so many batches are waiting. Return False if the loader runs out first."""
        while len(self._waiting) < count:
            if self._state >= _Epoch.READ:
                return False
            if self._read_error is not None:
                error, self._read_error = self._read_error, None
                raise error
            # Only a first opening may compare the ranks: one rank alone may have to open again.
            purpose: Purpose = "train" if self._state is _Epoch.UNOPENED else "own loop"
            batches = self._batches or self._loader.iterate_from(self._read_to, purpose)
            # If reading fails, the pass is opened again from the same place.
            self._state, self._batches = _Epoch.READING, None
            with mark("data"):
                piece = next(batches, None)
            self._batches = batches
            if piece is None:
                self._state = _Epoch.READ
            else:
                self._read_to = piece[1]
                self._waiting.append(piece)
        return True
