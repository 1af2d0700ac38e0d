"""What a loader needs of its backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from xaccel.contract.loader_view import LoaderView
from xaccel.contract.ops import TensorOps
from xaccel.contract.randomness import Generators
from xaccel.contract.types import Batch, Tree
from xaccel.distributed.ranks import Ranks


class LoaderHost(TensorOps, Protocol):
    """Every `Backend` is one. `xaccel.hooks` describes the methods."""

    ranks: Ranks

    def deliver(self, batches: Iterator[Batch], prefetch: int) -> Iterator[Batch]: ...
    def generators(self, *, host_only: bool) -> Generators: ...
    def _resolve_seed(self, seed: int | None) -> int: ...
    def is_stream(self, data: object) -> bool: ...
    def view_loader(self, data: Iterable[Batch]) -> LoaderView: ...

    def map_in_workers(
        self, function: Callable[[Tree], Tree], jobs: Iterator[Tree], workers: int, prefetch: int
    ) -> Iterator[Tree]: ...

    def iterate_in_worker(
        self, start: Callable[[], Iterator[Tree]], prefetch: int
    ) -> Iterator[Tree]: ...
