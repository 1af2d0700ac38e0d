"""Reductions and joins of the ranks' arrays, on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from xaccel.arguments import choice
from xaccel.contract.types import Array
from xaccel.distributed.ranks import Ranks
from xaccel.errors import DataError

Layout = tuple[str, tuple[int, ...]]
"""An array's dtype and shape."""

_PIECE_BYTES = 1 << 20  # Of each rank's array, in one message. This bounds rank 0's memory.


def reduce(ranks: Ranks, array: Array, op: str) -> Array:
    """The ranks' arrays combined element by element. Their dtypes may differ.

    The result is NumPy's for the stacked arrays, bit for bit, but they are never stacked.
    """
    choice("op", op, ("sum", "mean", "min", "max"))
    if array.dtype.kind not in "biuf":
        raise DataError(f"all_reduce takes a number, an array or a tensor, not {array.dtype} data.")
    layouts = ranks.combine(layout_of(array), lambda found: list(dict.fromkeys(found)))
    if len({shape for _, shape in layouts}) > 1:
        raise DataError(
            f"all_reduce got the shapes {ranks.share(array.shape)} from the ranks. Give "
            "it one shape, or use gather."
        )

    def stacked(parts: Iterable[Array]) -> Array:
        return np.asarray(getattr(np, op)(np.stack(list(parts)), axis=0))

    def one_by_one(parts: Iterator[Array]) -> Array:
        if op == "mean":
            total = _fold(np.add, parts, np.promote_types(result_dtype, np.float32))
            return np.asarray(total / ranks.size, result_dtype)
        return _fold({"sum": np.add, "min": np.minimum, "max": np.maximum}[op], parts, result_dtype)

    dtype = _common_dtype(layouts)
    result_dtype = stacked([np.zeros(1, dtype)]).dtype
    # To round as NumPy does: it adds arrays one after another, but single numbers in pairs.
    return _in_pieces(ranks, array, dtype, result_dtype, stacked if array.size == 1 else one_by_one)


def add_up(ranks: Ranks, array: Array | None, layouts: list[Layout]) -> Array:
    """The sum, in rank order, of arrays that have one shape. A rank that has none gives None."""
    dtype = _common_dtype(layouts)
    mine = np.broadcast_to(np.zeros((), dtype), layouts[0][1]) if array is None else array
    return _in_pieces(ranks, mine, dtype, dtype, lambda parts: _fold(np.add, parts, dtype))


def layout_of(array: Array) -> Layout:
    return array.dtype.str, array.shape


def _common_dtype(layouts: list[Layout]) -> np.dtype[np.generic]:
    return np.concatenate([np.zeros(0, dtype) for dtype, _ in layouts]).dtype


def _fold(function: np.ufunc, parts: Iterator[Array], dtype: np.dtype[np.generic]) -> Array:
    total: Array = function.reduce(next(parts)[None], axis=0, dtype=dtype.type)
    for part in parts:
        function(total, part, out=total)
    return total


def _in_pieces(
    ranks: Ranks,
    array: Array,
    dtype: np.dtype[np.generic],
    result_dtype: np.dtype[np.generic],
    function: Callable[[Iterator[Array]], Array],
) -> Array:
    """`function` of the ranks' arrays as `dtype`, applied to one flat piece of them at a time."""

    def on_bytes(payloads: Iterator[bytes]) -> bytes:
        return function(np.frombuffer(payload, dtype) for payload in payloads).tobytes()

    flat, result = array.reshape(-1), np.empty(array.size, result_dtype)
    step = _PIECE_BYTES // dtype.itemsize
    for start in range(0, array.size, step):
        piece = flat[start : start + step].astype(dtype, copy=False).tobytes()
        result[start : start + step] = np.frombuffer(
            ranks.combine_bytes(piece, on_bytes), result_dtype
        )
    return result.reshape(array.shape)


def concatenate(arrays: list[Array]) -> Array:
    """The arrays joined on their first axis. An empty one's shape and dtype are ignored."""
    filled = [a if a.ndim else a[None] for a in arrays if not a.ndim or len(a)] or arrays[:1]
    shapes = list(dict.fromkeys(array.shape[1:] for array in filled))
    if len(shapes) > 1:
        raise DataError(
            f"Rows of shape {shapes[0]} and rows of shape {shapes[1]} cannot be joined into one "
            "array. Pad them to one shape, as predict's pad=... does."
        )
    return np.concatenate(filled)
