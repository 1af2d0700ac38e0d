"""How the checks state what they expect. `assert` would vanish under `python -O`."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import re
from collections.abc import Iterator
from typing import Any

import numpy as np


def expect(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"Expected {what}.")


def equal(actual: Any, expected: Any) -> None:
    """Exactly equal, through lists, tuples and dicts."""
    np.testing.assert_equal(actual, expected)


def close(actual: Any, expected: Any, tolerance: float = 1e-6) -> None:
    """Equal within an absolute tolerance, and finite. Lists may hold arrays of several shapes."""
    actual, expected = (
        np.concatenate([np.ravel(part) for part in (x if isinstance(x, list) else [x])])
        for x in (actual, expected)
    )
    expect(actual.shape == expected.shape, f"{expected}, not {actual}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


@contextlib.contextmanager
def raises(kind: type[BaseException], pattern: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        expect(re.search(pattern, str(error)), f"a message with {pattern!r}, not: {error}")
    else:
        raise AssertionError(f"Expected {kind.__name__} with {pattern!r}, but nothing was raised.")


@contextlib.contextmanager
def notices() -> Iterator[list[str]]:
    """Collects xaccel's warnings. The list is filled as the block ends."""
    logger, handler = logging.getLogger("xaccel"), logging.handlers.BufferingHandler(10**6)
    said: list[str] = []
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)
        said += [record.getMessage() for record in handler.buffer]
