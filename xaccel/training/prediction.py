"""`predict`: every sample's outputs as NumPy arrays, in dataset order, on any process count."""

from __future__ import annotations

import numpy as np

from xaccel.contract import tree
from xaccel.contract.types import Array, Indices, Step, Tree
from xaccel.distributed.collectives import concatenate
from xaccel.errors import DataError
from xaccel.hooks import BackendHooks
from xaccel.training.inference import Pass
from xaccel.training.phases import PhaseEngines

_BATCHES_BETWEEN_FETCHES = 64


def predict(
    host: BackendHooks, phases: PhaseEngines, data: Pass, step: Step | None, pad: float | None
) -> Tree:
    """The outputs of one pass as NumPy arrays, in dataset order, on every rank."""
    indices, numbers, mine, waiting = data.loader.indices(), [], [], []
    with data.micro_batches("predict") as micro_batches, phases.mode(training=False):
        for number, batch, rows, samples in micro_batches:
            outputs = phases.predict(batch, step)
            if rows:
                numbers.append(number)
                waiting.append(tree.map_leaves(host.set_aside, outputs))
                # A step may return a row for each token instead.
                _check_rows(waiting[-1], "the output", None if step else (rows, samples))
            if len(waiting) == _BATCHES_BETWEEN_FETCHES:
                mine += _fetched(host, waiting)
                waiting = []
        mine += _fetched(host, waiting)
    data.loader.check_full_pass()
    shared = host.mesh.data.share((indices, numbers, list(map(tree.plain, mine))))
    sampled = [each for each, _, _ in shared if each is not None]
    numbered = [pair for _, *theirs in shared for pair in zip(*theirs)]
    if not sampled:
        numbered.sort(key=lambda pair: pair[0])
    batches = [outputs for _, outputs in numbered]
    if not batches:
        raise data.loader.empty_error()
    indices = np.concatenate(sampled) if sampled else None
    # The first tree only lends its container types, which the other ranks' have lost.
    trees = [(mine or batches)[0], *batches]
    return tree.zip_leaves(lambda found: _join(found[1:], indices, pad), trees)


def _fetched(host: BackendHooks, batches: list[Tree]) -> list[Tree]:
    """With arrays for the tensors that are still on the device. This waits for it once."""
    others = [each for each in batches if type(each) is not np.ndarray]
    if not (tensors := list(filter(host.is_tensor, tree.leaves(others)))):
        return batches
    arrays = iter(host.fetch_all(tensors))
    return [tree.map_leaves(lambda x: next(arrays) if host.is_tensor(x) else x, b) for b in batches]


def _check_rows(output: Tree, name: str, allowed: tuple[int, int] | None) -> None:
    if type(output) is np.ndarray and output.ndim and (not allowed or len(output) in allowed):
        return
    parts = tree.children(output)
    for key, part in (parts or {}).items():
        _check_rows(part, f"{name}[{key!r}]", allowed)
    if parts is not None or output is None:
        return
    column = tree.is_array(output) or tree.is_text_column(output)
    if not column or (allowed and len(output) not in allowed):
        shape = getattr(output, "shape", None)
        shown = "is no array" if shape is None else f"has the shape {tuple(shape)}"
        raise DataError(
            f"predict needs a row for each sample, but {name} {shown}. Pass predict a "
            "step(model, batch) that returns only what you want, with the samples first."
        )


def _join(parts: list[Tree], indices: Indices | None, pad: float | None) -> Array | None:
    if parts[0] is None:
        return None
    arrays = list(map(np.asarray, parts))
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
