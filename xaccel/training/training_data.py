"""Groups an epoch's batches into updates, and keeps the place across pauses and checkpoints."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from xaccel.contract.engine import WindowItem
from xaccel.contract.profiling import mark
from xaccel.contract.randomness import Generators
from xaccel.contract.types import Batch
from xaccel.distributed.ranks import Ranks
from xaccel.errors import CheckpointError, DataError
from xaccel.loading import Cursor, Loader
from xaccel.loading.loader import Purpose
from xaccel.storage.stored import TRAINING_DATA, SavedTrainingData
from xaccel.storage.validation import validate, validate_loader
from xaccel.training.sizing import Sizing

_FRESH = SavedTrainingData(loader=None, finished=False)


class _Epoch(enum.IntEnum):
    """The states of an epoch, in the order that it goes through them."""

    UNOPENED = enum.auto()
    READING = enum.auto()
    READ = enum.auto()  # This rank's loader has run out, though a batch may still be waiting.
    FINISHED = enum.auto()  # No rank has a batch left.


class Peeked(NamedTuple):
    batch: Batch
    rows: int
    samples: int


class TrainingData:
    """The runner's place in its training data. A window is the batches of one update.

    Attributes:
        cursor: the place after the last window that was committed.
        samples: this rank's in the window under way.
        latest: what the last window to be opened has given.
    """

    latest: list[WindowItem]
    _loader: Loader
    _promised: bool  # Whether some rank has said that it has another batch.
    _read_error: Exception | None
    _taken: list[tuple[Batch, Cursor]]
    _batches: Iterator[tuple[Batch, Cursor]] | None

    def __init__(
        self, ranks: Ranks, as_loader: Callable[[Iterable[Batch]], Loader], generators: Generators
    ) -> None:
        self._ranks, self._as_loader, self._generators = ranks, as_loader, generators
        self._source: Iterable[Batch] | None = None
        self._saved: SavedTrainingData | None = None
        self._move_to(Cursor(0))

    @property
    def finished(self) -> bool:
        """Whether no rank has a batch left in the epoch."""
        return self._state is _Epoch.FINISHED

    @property
    def can_peek(self) -> bool:
        return self._loader.reads_ahead_safely

    def attach(self, source: Iterable[Batch], epoch: int) -> None:
        """Read from `source`. A new object over the same data goes on from the same place."""
        known = self._source is not None and source is self._source
        if known and self._saved is None:
            return
        state = self.state_dict() if self._saved is not None or self.cursor.position else _FRESH
        loader = self._loader if known else self._as_loader(source)
        try:
            with self._ranks.failing_together(CheckpointError):
                start = loader.cursor_from(state["loader"]) if state["loader"] else Cursor(epoch)
        except CheckpointError:
            if self._saved is not None:
                raise
            self._ranks.notice(f"Epoch {epoch} goes on with other data, from its start.")
            state, start = _FRESH, Cursor(epoch)
        self._source, self._loader, self._saved = source, loader, None
        self._move_to(start)
        if state["finished"]:
            if loader.carries_state:
                self._look_ahead()  # It goes on from its state at the end of this pass.
            self._state = _Epoch.FINISHED

    def release(self, source: Iterable[Batch]) -> None:
        """Before `source` is read for another purpose, which may disturb the pass under way."""
        if source is not None and source is self._source and self._loader.carries_state:
            self._batches = None

    def has_window(self) -> bool:
        """Whether any rank has a batch left."""
        more = self._look_ahead()
        promised, self._promised = self._promised, False
        if promised:
            return True
        if not self._loader.equal_lengths:
            (more,) = self._ranks.any(more)
        if not more:
            if not self._ranks.any(self.cursor.position > 0)[0]:
                raise self.empty_error()
            self._state = _Epoch.FINISHED
        return more

    def window(self, size: int, sizing: Sizing) -> Iterator[WindowItem]:
        """Up to `size` times `(batch, rows, last)`. A batch without rows is None."""
        self.samples, self.latest = 0, []
        for left in range(size - 1, -1, -1):
            if not self._look_ahead():
                self.latest.append((None, 0, True))
                yield self.latest[-1]
                return
            batch, cursor = piece = self._waiting.popleft()
            self._taken.append(piece)
            last = left == 0 or (cursor.left == 0 and not self._look_ahead())
            rows, samples, _ = sizing.measure(batch, cursor)
            self.samples += samples
            self.latest.append((batch if rows else None, rows, last))
            yield self.latest[-1]
            if last:
                return

    def commit_window(self) -> None:
        """Count the window as consumed."""
        if self._taken:
            self.cursor = self._taken[-1][1]
            self._taken.clear()
        ended = self.cursor.left == 0 and not self._look_ahead()
        if ended and (self._loader.equal_lengths or self._ranks.size == 1):
            self._state = _Epoch.FINISHED

    def rollback_window(self) -> None:
        """Put back the batches of a window that an error cut short."""
        self._waiting.extendleft(reversed(self._taken))
        self._taken.clear()

    def outlook(self) -> tuple[bool, bool]:
        """Whether this rank may have a batch after those taken, and whether it surely has."""
        left = (self._taken[-1][1] if self._taken else self.cursor).left
        reading = self._state < _Epoch.READ and left != 0
        return reading or bool(self._waiting), reading and bool(left) and self._loader.exact_length

    def agree(
        self, stop: bool, save: bool, carried: tuple[bool, ...] | None = None
    ) -> tuple[bool, bool]:
        """Whether any rank wants each. The same exchange tells whether all have run out.

        None is needed if the ranks have `carried` these and their `outlook`, and one goes on.
        """
        if not (carried and carried[2]):
            more = self._state < _Epoch.READ or bool(self._waiting)
            promise = self._ranks.size > 1 and self.outlook()[1]
            carried = self._ranks.any(stop, save, more, promise)
        stop, save, more, self._promised = carried
        if not more:
            self._state = _Epoch.FINISHED
        return stop, save

    def peek(self, count: int, sizing: Sizing) -> list[Peeked]:
        """Up to `count` of the next batches. One without rows ends the list."""
        found: list[Peeked] = []
        while len(found) < count:
            try:
                if not self._look_ahead(len(found) + 1):
                    break
            except Exception as error:
                self._read_error = error  # It is raised when its batch's turn comes.
                break
            batch, cursor = self._waiting[len(found)]
            rows, samples, _ = sizing.measure(batch, cursor)
            if not rows:
                break
            found.append(Peeked(batch, rows, samples))
        return found

    def commit_peeked(self, peeked: Sequence[Peeked]) -> None:
        """Count these first batches as consumed, each by an update of its own."""
        self._taken = [self._waiting.popleft() for _ in peeked]
        self.latest = [(peeked[-1].batch, peeked[-1].rows, True)]
        self.commit_window()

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
            self._generators.validate(state["loader"].get("stream", {}).get("random") or {})
        self._saved = SavedTrainingData(loader=state["loader"], finished=state["finished"])

    def _move_to(self, cursor: Cursor) -> None:
        self.cursor = self._read_to = cursor
        self.samples = 0
        self.latest = []
        self._state = _Epoch.UNOPENED
        self._read_error = None
        self._promised = False
        self._batches = None
        self._waiting: collections.deque[tuple[Batch, Cursor]] = collections.deque()
        self._taken = []

    def _look_ahead(self, count: int = 1) -> bool:
        """Whether so many batches are waiting, once one more has been read if need be."""
        if len(self._waiting) < count and self._state < _Epoch.READ:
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
        return len(self._waiting) >= count
