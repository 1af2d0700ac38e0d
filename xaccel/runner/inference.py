"""Passes that change nothing: evaluation and prediction, each sample once on any process count."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from xaccel import tree
from xaccel.collectives import concatenate
from xaccel.errors import DataError
from xaccel.loading import Loader
from xaccel.runner.engine import Engine
from xaccel.runner.ledger import Ledger
from xaccel.runner.totals import Totals

if TYPE_CHECKING:
    from xaccel.backend import Backend


def evaluate(backend: Backend, engine: Engine, loader: Loader) -> Totals:
    """The totals of one pass, over all ranks."""
    ledger, start = Ledger(backend), time.perf_counter()
    with engine.evaluating():
        for batch in loader.survey("evaluate"):
            if rows := tree.count_rows(batch):
                ledger.record(engine.evaluate(batch, rows))
                ledger.totals.samples += rows
    ledger.read_back().seconds = time.perf_counter() - start
    ledger.totals.peak_memory = engine.take_peak_memory()
    totals = ledger.take()
    if not totals.samples:
        raise loader.empty_error()
    return totals


def predict(
    backend: Backend, engine: Engine, loader: Loader, step: Callable[..., Any] | None
) -> Any:
    """The outputs of one pass as NumPy arrays, in dataset order, on every rank."""
    indices, function = loader.indices(), engine.predictor(step)
    with engine.evaluating():
        mine = [
            backend.to_numpy(function(batch))
            for batch in loader.survey("predict")
            if tree.count_rows(batch)
        ]
    shared = backend.ranks.share((indices, [tree.plain(outputs) for outputs in mine]))
    sampled = [each for each, _ in shared if each is not None]
    if sampled:
        batches = [outputs for _, theirs in shared for outputs in theirs]
    else:  # Global batch k is every rank's batch k, in rank order.
        steps = itertools.zip_longest(*(theirs for _, theirs in shared))
        batches = [outputs for step in steps for outputs in step if outputs is not None]
    if not batches:
        raise loader.empty_error()
    order = np.argsort(np.concatenate(sampled), kind="stable") if sampled else None
    # The first tree only lends its container types, which the other ranks' have lost.
    return tree.zip_leaves(lambda found: _join(found[1:], order), [(mine or batches)[0], *batches])


def _join(parts: list[Any], order: Any) -> Any:
    if parts[0] is None:
        return None
    if not (tree.is_array(parts[0]) or tree.is_text_column(parts[0])):
        raise DataError(
            "predict needs a row of each output for each sample, but got a scalar or a "
            f"{type(parts[0]).__name__}. Pass a step that returns only the tensors that you want."
        )
    joined = concatenate([np.asarray(part) for part in parts])
    if order is not None and len(order) != len(joined):
        raise DataError(
            f"The sampler gave {len(order)} indices but predict got {len(joined)} rows, so they "
            "cannot be put in order. Return a row for each sample, and do not drop the last batch."
        )
    return joined if order is None else joined[order]
