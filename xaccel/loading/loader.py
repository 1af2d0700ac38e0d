"""What every loader has: epochs, a cursor, and delivery to the device."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from xaccel import heartbeat
from xaccel.arguments import whole
from xaccel.contract import tree
from xaccel.contract.own_loop import reading
from xaccel.contract.types import Batch, Indices, State
from xaccel.distributed import restarts
from xaccel.errors import CheckpointError, ConfigError, DataError
from xaccel.hooks import BackendHooks
from xaccel.loading import float64
from xaccel.loading.rank_split import Part, RankSplit
from xaccel.storage.stored import SavedSizes, SavedStream
from xaccel.storage.validation import validate_loader

Purpose = Literal["own loop", "train", "train again", "evaluate", "predict"]
# Only the runner's first opening of a pass may compare the ranks. One rank alone may have to open
# it again after an error, and a user's own loop may run on one rank alone.
COMPARES_RANKS = ("train", "evaluate", "predict")
TRAINS = ("own loop", "train", "train again")
_BURST_BYTES = 2**19
_Piece = TypeVar("_Piece", bound=tuple[Batch, ...])


class Cursor(NamedTuple):
    """A place in an epoch.

    Attributes:
        position: samples consumed over all ranks, or batches in a stream of batches.
        left: the batches expected after this place, if that is known.
        samples: those that this rank read for the batch before this place, if that is known.
        stream: what else a stream needs to continue from here.
        part: which micro-batch that batch is. The place is after all of its global batch.
    """

    epoch: int
    position: int = 0
    left: int | None = None
    samples: int | None = None
    stream: SavedStream | None = None
    part: Part = Part()


class Sizes(NamedTuple):
    """The arguments of `backend.loader` of these names."""

    batch_size: int | None = None
    global_batch_size: int | None = None
    micro_batch_size: int | None = None


class Loader(ABC):
    """This rank's batches, on the device. Made by `backend.loader`.

    A finished pass moves to the next epoch by itself. Where a short last batch leaves this rank
    no sample, it gets a batch of zero rows, so that all ranks take the same number of steps.
    """

    kind: str
    equal_lengths = False
    """Whether the ranks are known to have the same number of batches."""
    reads_ahead_safely = False
    """Whether reading is known to disturb neither the process's generators nor earlier batches."""
    carries_state = False
    """Whether one pass over the data affects another."""
    lists_micro_batches = False
    """Whether a `batch_sampler` chooses them."""
    uses_process_random = False
    """Whether reading draws from the process's generators, as another library's loader may."""
    before_reading: Callable[[int, int], None] | None = None
    """What seeds those generators for an epoch and a position, so that a replay draws the same."""
    is_one_shot = False
    """Whether what has been read cannot be read again."""
    _float64_is_checked = False
    _in_memory = False  # Whether reading ahead costs nothing, and has no side effect.

    def __init__(self, host: BackendHooks, sizes: Sizes, split: RankSplit, prefetch: int) -> None:
        self._host = host
        self.sizes, self._split = sizes, split
        self._prefetch = prefetch
        self._start = self._cursor = Cursor(0)

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or of the next one."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was loaded for that epoch is kept."""
        if whole("epoch", epoch, least=0) != self._start.epoch:
            self._start = Cursor(int(epoch))
        self._cursor = self._start

    def __iter__(self) -> Iterator[Batch]:
        if self.sizes.micro_batch_size:
            raise ConfigError(
                "micro_batch_size is for the runner. In your own loop, leave it out, and add up "
                "the gradients of smaller batches inside backend.no_sync."
            )
        start, empty = self._start, True
        own_features = not self.shares_batches and self.features() is not None
        try:
            for batch, _ in self.iterate_from(start, "own loop"):
                empty = False
                reading.loader, reading.epoch = id(self), start.epoch
                reading.shares_batches, reading.own_features = self.shares_batches, own_features
                yield batch
        finally:
            reading.loader, reading.shares_batches = None, False
        if empty and not start.position:
            raise self.empty_error()

    if TYPE_CHECKING:  # A loader over a stream has no length, and must not seem to at run time.

        def __len__(self) -> int: ...

    def state_dict(self) -> dict[str, State]:
        """The epoch and the position, counting the batches consumed, not those read ahead."""
        return self.state_at(self._cursor)

    def load_state_dict(self, state: Mapping[str, State]) -> None:
        """Make the next pass continue from a `state_dict`, on any process count."""
        self._start = self._cursor = self.cursor_from(state)

    @property
    def shares_batches(self) -> bool:
        """Whether it cuts global batches among the ranks. Otherwise each has batches of its own."""
        return self._split.world_size == self._host.mesh.data.size

    def take_split(self, split: RankSplit) -> None:
        """For backends: the ranks among which it shares its batches have changed."""
        self._split = dataclasses.replace(split, micro_batch_size=self.sizes.micro_batch_size)

    def use_sizes(self, sizes: SavedSizes) -> int:
        """Take up a run's global batch and its cut. Return the global batches in an update."""
        if self.shares_batches:
            self._split = dataclasses.replace(
                self._split, batch=sizes["global_batch_size"], micro_batches=sizes["micro_batches"]
            )
        return sizes["accumulate"]

    def has_one_micro_batch(self) -> bool:
        """Whether every global batch is a single micro-batch, over all ranks."""
        return self.shares_batches and self._split.count_micro_batches(self._split.batch) == 1

    def iterate_from(self, start: Cursor, purpose: Purpose) -> Iterator[tuple[Batch, Cursor]]:
        """This rank's micro-batches in the rest of an epoch. An own loop gets its whole shares."""
        self._start, self._cursor = Cursor(start.epoch), start
        for batch, cursor in self.in_bursts(self._delivered(start, purpose)):
            heartbeat.step()
            self._cursor = cursor
            if cursor.left == 0:  # zip, for one, never asks for more.
                self._finish(start.epoch)
            yield batch, cursor
        self._finish(start.epoch)
        self._cursor = self._start

    def full_pass(self, purpose: Purpose) -> Iterator[tuple[Batch, Cursor]]:
        """A whole pass, the same every time, that leaves the cursor where it is."""
        return heartbeat.steps(self._delivered(Cursor(0), purpose))

    def in_bursts(self, pieces: Iterator[_Piece]) -> Iterator[_Piece]:
        """`pieces` of a pass, each led by its batch. Several are read at a time if that is free."""
        on_host = not self._host.capabilities.accelerator  # Else `prefetch` sets the limit.
        return _in_bursts(pieces) if self._in_memory and on_host else pieces

    def state_at(self, cursor: Cursor) -> dict[str, State]:
        """The state that continues from `cursor`."""
        place = {"kind": self.kind, "epoch": cursor.epoch, "position": cursor.position}
        return {**place, **self._describe(cursor)}

    def cursor_from(self, state: Mapping[str, State]) -> Cursor:
        """The cursor in `state`, if this loader can continue from it."""
        try:
            validate_loader(state, "state")
        except CheckpointError as error:
            raise CheckpointError(f"This is not the state of a loader. {error}") from None
        epoch, position = state["epoch"], state["position"]
        if state["kind"] == self.kind:
            return self._resume(Cursor(epoch, position), state)
        if position:
            raise mismatch("kind of data", state["kind"], self.kind)
        return Cursor(epoch)

    def empty_error(self) -> DataError:
        """The error for a whole pass that gave nothing."""
        return DataError(
            "The loader gave no batches, or only empty ones. Check that its data is not empty, and "
            "that any collate function returns the batch."
        )

    def check_for_evaluation(self) -> None:  # noqa: B027
        """Raise if it is plain, without reading, that a pass would not give each sample once."""

    def check_end(self, cursor: Cursor) -> None:  # noqa: B027
        """Compare the ranks once all have finished a pass, at `cursor`."""

    def check_full_pass(self) -> None:  # noqa: B027
        """Compare the ranks once all have finished a `full_pass`."""

    def data_size(self) -> int | None:
        """The number of samples in this rank's data, whatever the batch size, if that is known."""
        return None

    def features(self) -> list[str] | None:
        """The names of the categorical features that this rank reads, if its data has such."""
        return None

    def indices(self) -> Indices | None:
        """The dataset index of each row of this rank's next pass, where a sampler can tell."""
        return None

    def _split_for(self, purpose: Purpose) -> RankSplit:
        if purpose == "own loop":
            return dataclasses.replace(self._split, micro_batches=None)
        return (
            dataclasses.replace(self._split, drop_last=False)
            if purpose == "predict"
            else self._split
        )

    def _over_ranks(self, part: Part) -> Part:
        """Where each rank has batches of its own, their micro-batches are numbered in turn."""
        if self.shares_batches:
            return part
        data = self._host.mesh.data
        return Part(part.number * data.size + data.rank, part.out_of * data.size, part.more)

    def _cut(self, split: RankSplit, rows: int) -> list[tuple[slice, Part]]:
        return [(span, self._over_ranks(part)) for span, part in split.cut(rows)]

    def _finish(self, epoch: int) -> None:
        if self._start.epoch == epoch:  # A call of set_epoch during the pass stands.
            self._start = Cursor(epoch + 1)

    def _note_batch_size(self, saved: int | None, now: int | None, cursor: Cursor) -> None:
        # Between epochs a user may mean to change it, but nobody chose a restart's process count.
        if saved != now and (cursor.position or restarts.restarted()):
            self._host.ranks.notice(
                f"The global batch size has changed from {saved} to {now}. The epoch continues "
                f"from sample {cursor.position}. Unlike batch_size, which is for each process, "
                "global_batch_size stays the same on any number of them."
            )

    def _delivered(self, start: Cursor, purpose: Purpose) -> Iterator[tuple[Batch, Cursor]]:
        cursors: collections.deque[Cursor] = collections.deque()

        def batches() -> Iterator[Batch]:
            for batch, cursor in self._read(start, purpose):
                cursors.append(cursor)
                yield batch

        on_device = self._deliver(batches())
        return ((batch, cursors.popleft()) for batch in on_device)

    def _deliver(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if not (self._float64_is_checked or self._host.keeps_float64()):
            batches = float64.checked(batches)
        return self._host.deliver(batches, self._prefetch)

    @abstractmethod
    def _read(self, start: Cursor, purpose: Purpose) -> Iterator[tuple[Batch, Cursor]]:
        """This rank's batches on the host, with the cursor after each."""

    @abstractmethod
    def _describe(self, cursor: Cursor) -> dict[str, State]:
        """What `_resume` needs besides the epoch and the position."""

    @abstractmethod
    def _resume(self, cursor: Cursor, state: Mapping[str, State]) -> Cursor:
        """Check a state of this loader's kind, and complete its cursor."""


def _in_bursts(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    """Read small batches many at a time. Between steps, the same code runs from a cold cache."""
    for first in pieces:
        size = sum(getattr(leaf, "nbytes", _BURST_BYTES) for leaf in tree.leaves(first[0]))
        yield from [first, *itertools.islice(pieces, min(_BURST_BYTES // (size + 1), 32))]
        if size >= _BURST_BYTES:  # Or unknown. The others are likely the same, so stop measuring.
            yield from pieces


def mismatch(what: str, saved: object, now: object) -> CheckpointError:
    """The error for resuming mid-epoch on other data."""
    return CheckpointError(
        f"The state was saved mid-epoch, and the loader's {what} has changed from {saved!r} to "
        f"{now!r}, so samples would be repeated or lost. Finish the epoch with the loader as it "
        "was, or resume from a checkpoint saved at an epoch's end."
    )
