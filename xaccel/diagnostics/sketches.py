"""A weight or a gradient in a few numbers: its norm, and its projections on seeded directions.

Projections are linear. So those of a tensor's shards add up, and the difference between two
tensors' projections estimates the norm of the tensors' own difference.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from xaccel.contract.types import Array

PROJECTIONS = 6
MASKED = 1e15
"""An entry so large is taken for a mask's, and counts as 0."""
_PIECE = 2**22  # Elements at a time, since the arithmetic is in float64.


@functools.lru_cache(16)
def directions(length: int, seed: int, count: int = PROJECTIONS) -> Array:
    """Columns of mean 0 and variance 1. A longer one begins with a shorter one.

    NumPy has frozen this generator's stream, so every machine draws the same.
    """
    return (np.random.RandomState(seed).random_sample((length, count)) - 0.5) * 12**0.5


def pieces(matrix: Array) -> Iterator[tuple[slice, Array]]:
    """Runs of rows, in float64."""
    step = max(1, _PIECE // max(1, matrix.shape[1]))
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, matrix[rows].astype(np.float64)


def as_matrix(array: Array) -> Array:
    """With its first axis kept, along which tensors are sharded."""
    array = np.atleast_1d(array)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def sketch(matrix: Array, first_row: int = 0) -> Array:
    """The sum of squares and the projections, of a tensor's rows from `first_row` on."""
    total = np.zeros(1 + PROJECTIONS)
    left = directions(first_row + len(matrix), 1)[first_row:]
    for rows, piece in pieces(matrix):
        total[0] += np.vdot(piece, piece)
        total[1:] += (piece @ directions(matrix.shape[1], 2) * left[rows]).sum(0)
    return total


def finished(total: Array, squares: int = 1) -> Array:
    """A whole tensor's row in a record: its first sums of squares become norms."""
    return np.concatenate([np.sqrt(total[:squares]), total[squares:]]).astype(np.float32)


def distance(one: Array, other: Array) -> float:
    """About the norm of the difference of two tensors, from their rows in a record."""
    if not (np.isfinite(one).all() and np.isfinite(other).all()):
        return 0.0 if np.isfinite(one).all() == np.isfinite(other).all() else np.inf
    apart = one[-PROJECTIONS:] - other[-PROJECTIONS:]
    return float(max(np.sqrt(np.mean(apart**2)), abs(one[0] - other[0])))
