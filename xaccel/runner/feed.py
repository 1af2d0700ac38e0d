"""Cuts an epoch's batches into windows, and keeps the place across pauses and checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from xaccel.loading import Cursor, Loader, adopt
from xaccel.tree import count_rows

if TYPE_CHECKING:
    from xaccel.backend import Backend

_FRESH: Mapping[str, Any] = {"loader": None, "finished": False}


class Feed:
    """The runner's place in its training data.

    Attributes:
        cursor: the place after the last window that was finished.
        ended: whether this rank has no batch left in the epoch.
        finished: whether no rank has.
    """

    per_rank = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._source: Any = None
        self._loader: Loader | None = None
        self._saved: Mapping[str, Any] | None = None
        self.begin(0)

    def begin(self, epoch: int) -> None:
        """Move to the start of an epoch."""
        self.cursor = self._reached = Cursor(epoch)
        self.ended = self.finished = False
        self._batches: Iterator[tuple[Any, Cursor]] | None = None
        self._ahead: tuple[Any, Cursor] | None = None

    def attach(self, source: Any, epoch: int) -> None:
        """Read from `source`, going on from the same place even if it is a new object."""
        if source is self._source and self._saved is None:
            return
        loader = self._loader if source is self._source else adopt(self._backend, source)
        assert loader is not None
        under_way = self._saved is not None or self.cursor.position
        state = self.state_dict() if under_way else _FRESH
        start = loader.cursor_from(state["loader"]) if state["loader"] else Cursor(epoch)
        self.begin(epoch)
        self._source, self._loader, self._saved = source, loader, None
        self.cursor = self._reached = start
        if state["finished"] and start.stream and start.stream["state"] is not None:
            self._look_ahead()  # A stream may carry its state on into the next epoch.
        self.ended = self.finished = state["finished"]

    def has_window(self) -> bool:
        """Whether any rank has a batch left."""
        assert self._loader is not None
        more = self._look_ahead()
        if not self._loader.in_step:
            (more,) = self._backend.ranks.any(more)
        if not more and not any(self._backend.ranks.share(self.cursor.position)):
            self.begin(self.cursor.epoch)
            raise self._loader.empty_error()
        self.finished = not more
        return more

    def window(self, size: int) -> Iterator[tuple[Any, int, bool]]:
        """Up to `size` times `(batch, rows, last)`. None closes a window that ran out of rows."""
        for left in range(size - 1, -1, -1):
            if not self._look_ahead():
                yield None, 0, True
                return
            assert self._ahead is not None
            (batch, self._reached), self._ahead = self._ahead, None
            last = left == 0 or (self._reached.left == 0 and not self._look_ahead())
            rows = count_rows(batch)
            if rows or last:
                yield batch if rows else None, rows, last
            if last:
                return

    def settle(self) -> None:
        """Count the window as consumed."""
        self.cursor = self._reached
        if self.cursor.left == 0:
            self._look_ahead()

    def rewind(self) -> None:
        """Go back to the start of a window that an error cut short."""
        cursor = self.cursor
        self.begin(cursor.epoch)
        self.cursor = self._reached = cursor

    def end_epoch(self) -> None:
        """Move on from an epoch that is finished."""
        assert self._loader is not None
        self._loader.check_end(self.cursor)
        self.begin(self.cursor.epoch + 1)

    def state_dict(self) -> Mapping[str, Any]:
        if self._saved is not None:
            return self._saved
        loader = None if self._loader is None else self._loader.state_at(self.cursor)
        return {"loader": loader, "finished": self.finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keep `state` until the next call brings a loader."""
        self._saved = {key: state[key] for key in ("loader", "finished")}

    def _look_ahead(self) -> bool:
        if self._ahead is None and not self.ended:
            if self._batches is None:
                assert self._loader is not None
                self._batches = self._loader.follow(self.cursor, "train")
            self._ahead = next(self._batches, None)
            self.ended = self._ahead is None
        return not self.ended
