"""Fetches rows of split tables from the ranks that hold them.

Every rank takes part in each round, whether or not it asks for rows. Weights stay as they are
during an update, so the ranks need not be at the same lookup, nor even at the same micro-batch. A
rank that has nothing more to ask must `serve` the others before it waits for them in any other way.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

import xaccel
from xaccel.plugin import Array
from xaccel_torch import internals, shards
from xaccel_torch.device import TorchDevice
from xaccel_torch.tables.messages import Channel
from xaccel_torch.tables.rows import Bundle, Rows, to_device

USED_WHOLE = (
    "The model or its loss uses a split table's weight itself, of which a rank has only some rows. "
    "Call the layer for the rows that you need, or leave the table out of backend.shard_tables. "
    "For a penalty, use the optimizer's weight_decay."
)
_BLOCK = "_xaccel_block"
_NONE = np.zeros(0, np.int64)
_exchanges: list[Exchange] = []  # One for the process, from its first split table on.

Fetched = tuple[Array, Tensor]
"""The order in which the keys were sent, and their rows in that order."""


class Block(Bundle):
    """Split tables whose rows on this rank lie in one tensor, so that one operator reads them all.

    Each table has `steps` rows there, even on the last ranks, which hold fewer.

    Attributes:
        unsent: a list during an update's last backward pass. That pass then leaves its gradients
            there, rather than deal them out to the tables only to have them collected again.
    """

    def __init__(self, exchange: Exchange, tables: list[Tensor], rows: Tensor) -> None:
        super().__init__(tables)
        self.exchange, self.rows, size = exchange, rows, exchange.channel.size
        self.number = exchange.add(self)
        self.unsent: list[Rows] | None = None
        lengths = np.diff(self.starts)[:, None]
        steps = np.array([[shards.step(shape[0], size)] for shape in self.shapes])
        edges = self.starts[:-1, None] + np.minimum(steps * np.arange(size), lengths)
        self._edges = np.append(edges, self.starts[-1])
        self._shifts = (steps.cumsum(0) - steps - edges).T.ravel()
        # A run is one rank's part of one table. This lists them rank by rank.
        self._runs = np.arange(edges.size).reshape(edges.shape).T.ravel()
        self._addresses = self._find_addresses()
        for table in tables:
            vars(table)[_BLOCK] = self

    def route(self, keys: Array) -> tuple[Array, Array]:
        """For sorted keys: their order by owner, and a count for each rank and table."""
        bounds = keys.searchsorted(self._edges)
        counts = (bounds[1:] - bounds[:-1])[self._runs]
        order = (bounds[self._runs] - (counts.cumsum() - counts)).repeat(counts)
        return order + np.arange(len(keys)), counts.reshape(-1, len(self.tables))

    def places(self, routed: Array, counts: Array) -> Array:
        """Where each of the keys, in `route`'s order, is in its owner's `rows`."""
        places: Array = routed + self._shifts.repeat(counts.ravel())
        return places

    def read(self, places: Array) -> Tensor:
        if self._find_addresses() != self._addresses:
            raise xaccel.ConfigError(
                "A split table has been converted or moved. Do that before backend.shard_tables."
            )
        return self.rows.index_select(0, to_device(places, self.device))

    def _find_addresses(self) -> list[int]:
        return [internals.local_rows(table).data_ptr() for table in self.tables]

    def __reduce__(self) -> NoReturn:
        raise xaccel.ConfigError(
            "A model with split tables cannot be copied or pickled. Copy it before "
            "backend.shard_tables, use callbacks.EMA, or save it with backend.save."
        )


class Turns:
    """While a model that `backend.shard` has divided is running, its order of collectives has the
    rounds in it, and brings every rank to each. `wait` returns when it has come to one."""

    def __init__(self) -> None:
        self.in_sharded_pass: Callable[[], bool] = lambda: False
        self.wait: Callable[[], None] = lambda: None


turns = Turns()


class Exchange:
    """This rank's part in the rounds."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._blocks: list[weakref.ref[Block]] = []

    def add(self, block: Block) -> int:
        self._blocks.append(weakref.ref(block))
        return len(self._blocks) - 1

    def fetch(self, keys: Mapping[Block, Array], error: str | None) -> dict[Block, Fetched]:
        """The rows with these sorted, distinct keys. An `error` is raised on every rank."""
        if turns.in_sharded_pass():
            turns.wait()
        return self._round(keys, error, asks=True)[1]

    def stand_in(self) -> None:
        self._round({}, None)

    def serve(self, *, goes_on: bool) -> None:
        while not turns.in_sharded_pass():
            (asked, others_go_on), _ = self._round({}, None, goes_on=goes_on)
            if not asked and (goes_on or not others_go_on):
                return

    def _round(
        self,
        keys: Mapping[Block, Array],
        error: str | None,
        *,
        asks: bool = False,
        goes_on: bool = False,
    ) -> tuple[tuple[bool, bool], dict[Block, Fetched]]:
        """Whether any rank `asks` and whether any `goes_on`, and then this rank's rows."""
        channel = self.channel
        sent = np.zeros((channel.size, len(self._blocks)), np.int64)
        wanted, orders, places = [False] * len(self._blocks), {}, {}
        for block, own in keys.items():
            orders[block], counts = block.route(own)
            places[block] = block.places(own[orders[block]], counts)
            wanted[block.number], sent[:, block.number] = True, counts.sum(1)
        flags = channel.ranks.any(asks, goes_on, error is not None, *wanted)
        asked, others_go_on, failed, *wanted = flags
        if failed:
            raise xaccel.DataError(next(filter(None, channel.ranks.share(error))))
        fetched = {}
        if any(wanted):
            blocks = [self._block(number) for number, flag in enumerate(wanted) if flag]
            sent = sent[:, wanted]
            theirs, received, _ = channel.swap_ids([places.get(b, _NONE) for b in blocks], sent)
            with torch.no_grad():
                rows = channel.swap_rows(list(map(Block.read, blocks, theirs)), received, sent)
            fetched = {b: (orders[b], parts) for b, parts in zip(blocks, rows) if b in keys}
        return (asked, others_go_on), fetched

    def _block(self, number: int) -> Block:
        if (block := self._blocks[number]()) is None:
            raise xaccel.ConfigError(
                "Another rank has looked up a split table that this one has deleted. Keep the "
                "model on every rank."
            )
        return block


def exchange_of(device: TorchDevice) -> Exchange:
    """Every rank must call it."""
    _exchanges[:] = _exchanges or [Exchange(Channel(device))]
    return _exchanges[0]


def block_of(table: Tensor) -> Block:
    block: Block = vars(table)[_BLOCK]
    return block


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """torch fails in words of its own where a split table's weight meets an ordinary tensor."""
    try:
        yield
    except RuntimeError as error:
        if _exchanges and "mixed torch.Tensor and DTensor" in str(error):
            raise xaccel.ConfigError(USED_WHOLE) from error
        raise


def stand_in() -> None:
    """Take part in one round, and ask for nothing."""
    _exchanges[0].stand_in()


def serve(*, goes_on: bool = False) -> None:
    """Answer the other ranks' lookups, until none has any more. Without split tables it is free.

    A rank that `goes_on` is only at the end of one forward pass. The others wait for its next.
    """
    for exchange in _exchanges:
        exchange.serve(goes_on=goes_on)
