"""Evaluation and prediction, which see each sample once on any process count."""

from __future__ import annotations

import itertools
import time

import numpy as np

from xaccel.contract import tree
from xaccel.contract.results import EpochResult
from xaccel.contract.types import Array, Indices, Step, Tree
from xaccel.distributed.collectives import concatenate
from xaccel.errors import DataError
from xaccel.hooks import BackendHooks
from xaccel.loading import Loader
from xaccel.loading.batch_size import measure
from xaccel.training.accumulator import MetricAccumulator
from xaccel.training.phases import PhaseEngines
from xaccel.training.sizing import Sizing
from xaccel.training.stateful_metrics import StatefulMetrics


def evaluate(
    host: BackendHooks,
    phases: PhaseEngines,
    loader: Loader,
    sizing: Sizing,
    stateful: StatefulMetrics,
    epoch: int,
) -> tuple[EpochResult, bool]:
    """The result of one pass, over all ranks, and whether its loss counted anything."""
    loader.check_for_evaluation()
    accumulator, start = MetricAccumulator(host, stateful), time.perf_counter()
    with phases.mode(training=False), stateful.in_use():
        for batch, cursor in loader.full_pass("evaluate"):
            rows, samples, _ = sizing.measure(batch, cursor)
            if metrics := phases.evaluate(batch if rows else None, rows):
                sizing.review([metrics])
                accumulator.record(metrics)
                if stateful.metrics:
                    accumulator.observe([metrics])
                accumulator.totals.samples += samples
    accumulator.read_back().seconds = time.perf_counter() - start
    accumulator.totals.peak_memory = host.take_peak_memory()
    totals, ranks = accumulator.reduce_and_reset(), host.ranks
    if not totals.samples:
        raise loader.empty_error()
    if not totals.has_loss:
        ranks.notice("The evaluation's loss has a count of zero, so its 0.0 means nothing.")
    computed = stateful.compute("epoch")
    for name in stateful.metrics:
        if not any(key == name or key.startswith(f"{name}/") for key in computed):
            ranks.notice(f"The metric {name!r} saw nothing. Return {name!r}: (outputs, targets).")
    return totals.result(epoch, True, computed), totals.has_loss


def predict(
    host: BackendHooks, phases: PhaseEngines, loader: Loader, step: Step | None, pad: float | None
) -> Tree:
    """The outputs of one pass as NumPy arrays, in dataset order, on every rank."""
    indices, mine = loader.indices(), []
    with phases.mode(training=False):
        for batch, cursor in loader.full_pass("predict"):
            rows, samples, _ = measure(batch, cursor.samples)
            outputs = phases.predict(batch if rows else None, step)
            if rows:
                mine.append(host.to_numpy(outputs))
                # A step may return a row for each token instead.
                _check_rows(mine[-1], "the output", None if step else {rows, samples})
    shared = host.mesh.data.share((indices, list(map(tree.plain, mine))))
    sampled = [each for each, _ in shared if each is not None]
    if sampled:
        batches = [outputs for _, theirs in shared for outputs in theirs]
    else:  # Global batch k is every rank's batch k, in rank order.
        steps = itertools.zip_longest(*(theirs for _, theirs in shared))
        batches = [outputs for step in steps for outputs in step if outputs is not None]
    if not batches:
        raise loader.empty_error()
    indices = np.concatenate(sampled) if sampled else None
    # The first tree only lends its container types, which the other ranks' have lost.
    trees = [(mine or batches)[0], *batches]
    return tree.zip_leaves(lambda found: _join(found[1:], indices, pad), trees)


def _check_rows(output: Tree, name: str, allowed: set[int] | None) -> None:
    if type(output) is np.ndarray and output.ndim and (not allowed or len(output) in allowed):
        return
    parts = tree.children(output)
    for key, part in (parts or {}).items():
        _check_rows(part, f"{name}[{key!r}]", allowed)
    if parts is not None or output is None:
        return
    column = tree.is_array(output) or tree.is_text_column(output)
    if not column or (allowed and len(output) not in allowed):
        shown = f"has the shape {output.shape}" if hasattr(output, "shape") else "is no array"
        raise DataError(
            f"predict needs a row for each sample, but {name} {shown}. Pass predict a "
            "step(model, batch) that returns only what you want, with the samples first."
        )


def _join(parts: list[Tree], indices: Indices | None, pad: float | None) -> Array | None:
    if parts[0] is None:
        return None
    arrays = [np.asarray(part) for part in parts]
    joined = concatenate(arrays if pad is None else _padded(arrays, pad))
    if indices is None:
        return joined
    if len(indices) != len(joined):
        raise DataError(
            f"The sampler gave {len(indices)} indices but predict got {len(joined)} rows, so they "
            "cannot be put in order. Return a row for each sample, and do not drop the last batch."
        )
    if (indices[1:] > indices[:-1]).all():
        return joined
    return joined[np.unique(indices, return_index=True)[1]]  # A sampler that pads repeats some.


def _padded(arrays: list[Array], pad: float) -> list[Array]:
    """Each filled on the right, on every axis but the first, to the largest of them."""
    if len({array.ndim for array in arrays}) > 1 or len({a.shape[1:] for a in arrays}) == 1:
        return arrays
    dtype = arrays[0].dtype
    with np.errstate(invalid="ignore"):
        fits = dtype.kind in "fc" or (dtype.kind in "biu" and np.array(pad).astype(dtype) == pad)
    if not fits:
        raise DataError(
            f"An output of {dtype} cannot hold pad={pad!r}. Pad with a value that fits."
        )
    largest = np.max([array.shape[1:] for array in arrays], axis=0)
    widths = ([(0, 0), *((0, more) for more in largest - array.shape[1:])] for array in arrays)
    return [np.pad(array, width, constant_values=pad) for array, width in zip(arrays, widths)]
