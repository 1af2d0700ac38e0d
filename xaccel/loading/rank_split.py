"""How positions in the global order fall into global batches, and those among the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from xaccel.arguments import flag, whole
from xaccel.contract.types import Indices
from xaccel.errors import ConfigError

# Indices are computed about this many at a time: enough to hide NumPy's overhead, and few enough
# to stay in the processor's cache.
_CHUNK = 16384


@dataclass(frozen=True)
class RankSplit:
    """One rank's part in cutting an order into global batches of `batch` samples."""

    batch: int
    rank: int
    world_size: int
    drop_last: bool = False
    contiguous: bool = False

    @classmethod
    def checked(
        cls,
        batch_size: int | None,
        global_batch_size: int | None,
        rank: int,
        world_size: int,
        drop_last: bool,
        contiguous: bool = False,
    ) -> RankSplit:
        """Build one from users' arguments."""
        if batch_size is not None and global_batch_size is not None:
            raise ConfigError(
                "Give batch_size (per process) or global_batch_size (over all processes), not both."
            )
        world_size, rank = whole("world_size", world_size), whole("rank", rank, least=0)
        if rank >= world_size:
            raise ConfigError(f"rank must be below world_size ({world_size}), not {rank}.")
        if global_batch_size is None:
            batch = whole("batch_size", 1 if batch_size is None else batch_size) * world_size
        else:
            batch = whole("global_batch_size", global_batch_size)
        return cls(
            batch, rank, world_size, flag("drop_last", drop_last), flag("contiguous", contiguous)
        )

    def require_a_batch(self, size: int) -> None:
        """Refuse a size of which `drop_last` would leave nothing."""
        if self.drop_last and size < self.batch:
            raise ConfigError(
                f"drop_last=True leaves nothing: {size} samples do not fill a global batch of "
                f"{self.batch}. Lower the batch size, or set drop_last=False."
            )

    def share(self, count: int) -> slice:
        """This rank's slice of `count` items. The first ranks take any that are left over."""
        each, extra = divmod(count, self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))

    def end(self, size: int, start: int = 0) -> int:
        """The position at which a pass from `start` ends."""
        return size - (size - start) % self.batch if self.drop_last else size

    def steps(self, size: int, start: int = 0) -> int:
        """The global batches in a pass from `start`."""
        return -((start - self.end(size, start)) // self.batch)

    def samples(self, size: int, start: int = 0) -> int:
        """This rank's samples in a pass from `start`."""
        end = self.end(size, start)
        if self.contiguous:
            return self._held(end) - self._held(start)
        batches, rest = divmod(end - start, self.batch)
        return batches * self._held(self.batch) + self._held(rest)

    def spans(self, size: int, start: int = 0) -> Iterator[slice]:
        """This rank's positions in each global batch. A span may be empty."""
        end = self.end(size, start)
        block, of_whole_batch = self.share(end).start, self.share(self.batch)
        for first in range(start, end, self.batch):
            last = min(first + self.batch, end)
            if self.contiguous:
                yield slice(block + self._held(first), block + self._held(last))
            else:
                share = of_whole_batch if last < end else self.share(last - first)
                yield slice(first + share.start, first + share.stop)

    def chunks(self, size: int, start: int = 0) -> Iterator[Indices]:
        """This rank's positions, many whole batches at a time."""
        end, share = self.end(size, start), self.share(self.batch)
        stride = self.batch * max(1, _CHUNK // max(1, share.stop - share.start))
        block = self.share(end).start
        for first in range(start, end, stride):
            last = min(first + stride, end)
            if self.contiguous or self.world_size == 1:
                yield block + np.arange(self._held(first), self._held(last), dtype=np.int64)
                continue
            short = last - (last - first) % self.batch
            starts = np.arange(first, short, self.batch, dtype=np.int64)
            full = starts[:, None] + np.arange(share.start, share.stop, dtype=np.int64)
            rest = np.arange(short, last, dtype=np.int64)[self.share(last - short)]
            yield np.concatenate([full.ravel(), rest])

    def batches(
        self, order: Callable[[Indices], Indices], size: int, start: int = 0
    ) -> Iterator[Indices]:
        """This rank's indices in each global batch, where `order` maps positions to indices."""
        chunks = map(order, self.chunks(size, start))
        chunk, used = np.empty(0, np.int64), 0
        for span in self.spans(size, start):
            count = span.stop - span.start
            while used + count > len(chunk):
                chunk, used = next(chunks), 0
            yield chunk[used : used + count]
            used += count

    def _held(self, count: int) -> int:
        return count // self.world_size + (self.rank < count % self.world_size)
