"""What can be known about another library's loader."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from xaccel.contract.randomness import RandomSource
from xaccel.contract.types import Batch, Dataset, Indices


class LoaderView:
    """For backends: a look inside a framework's own loader. This base class sees any iterable.

    A worker may get it, so it must pickle if the loader does.
    """

    batches = False
    """Whether its items are known to be batches."""
    shares_iterator = False
    """Whether opening a second pass ends the first."""

    def __init__(self, data: Dataset) -> None:
        self.data = data

    def get_ready(self) -> None:
        """Before each pass. Whatever this draws at random is undone."""

    def open(self) -> Iterator[tuple[Batch, int | None]]:
        """Start a pass. Each item comes with the number of samples read for it, if known."""
        return zip(iter(self.data), itertools.repeat(None))

    def set_epoch(self, epoch: int) -> None:
        """Tell each part of the loader that has an epoch."""
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)

    def generators(self) -> dict[str, RandomSource]:
        """Generators of its own that fix its order."""
        return {}

    def order(self, world_size: int) -> str | None:
        """Text that two loaders share, on any process counts, if their global batches match."""
        return None

    def indices(self) -> Indices | None:
        """The dataset index of each row of its next pass. Raises if they come at random."""
        return None

    def padding(self) -> int:
        """How many samples it repeats, to give every rank as many."""
        return 0

    def unsharded(self) -> tuple[int | None, Any] | None:
        """If it knows nothing of ranks: its length, and enough of its data to compare ranks by."""
        return None
