"""`predict`: every sample's outputs as NumPy arrays, in dataset order, on any process count."""

from __future__ import annotations

import numpy as np

from xaccel.contract import tree
from xaccel.contract.types import Array, Indices, Step, Tensor, Tree
from xaccel.distributed.collectives import concatenate
from xaccel.errors import DataError
from xaccel.hooks import BackendHooks
from xaccel.training.inference import Pass
from xaccel.training.phases import PhaseEngines

_MOST_WAITING_BYTES = 2**22
_LEAST_BYTES = 2**16  # What a tiny tensor counts for, so that no more than 64 wait.


class _Outputs:
    """This rank's, by batch. Those that stay on the device are fetched together, with one wait."""

    def __init__(self, host: BackendHooks) -> None:
        self._host = host
        self._batches: list[Tree] = []
        self._waiting: dict[int, list[Tensor]] = {}  # By the batch's place.
        self._waiting_bytes = 0

    def add(self, outputs: Tree) -> Tree:
        """Keep a copy, and return it."""
        self._batches.append(copy := tree.map_leaves(self._host.set_aside, outputs))
        if type(copy) is np.ndarray:
            return copy
        if tensors := list(filter(self._host.is_tensor, tree.leaves(copy))):
            self._waiting[len(self._batches) - 1] = tensors
            self._waiting_bytes += sum(max(each.nbytes, _LEAST_BYTES) for each in tensors)
        if self._waiting_bytes >= _MOST_WAITING_BYTES:
            self.fetch()
        return copy

    def fetch(self) -> list[Tree]:
        """Every batch's, as arrays."""
        host, batches = self._host, self._batches
        arrays = iter(host.fetch_all([x for tensors in self._waiting.values() for x in tensors]))

        def as_array(leaf: Tree) -> Tree:
            return next(arrays) if host.is_tensor(leaf) else leaf

        for place in self._waiting:
            batches[place] = tree.map_leaves(as_array, batches[place])
        self._waiting, self._waiting_bytes = {}, 0
        return batches


def predict(
    host: BackendHooks, phases: PhaseEngines, data: Pass, step: Step | None, pad: float | None
) -> Tree:
    """The outputs of one pass as NumPy arrays, in dataset order, on every rank."""
    indices, numbers, kept = data.loader.indices(), [], _Outputs(host)
    with data.micro_batches("predict") as micro_batches, phases.mode(training=False):
        for number, batch, rows, samples in micro_batches:
            outputs = phases.predict(batch, step)
            if rows:
                numbers.append(number)
                # A step may return a row for each token instead.
                _check_rows(kept.add(outputs), "the output", None if step else (rows, samples))
        mine = kept.fetch()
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
