"""Leaves out of a checkpoint the weights that never changed, and keeps their checksums."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from xaccel.checkpoints.start import Start
from xaccel.contract.types import Tensor
from xaccel.contract.weights import Weights
from xaccel.hooks import BackendHooks
from xaccel.storage.stored import SavedChecksum
from xaccel.storage.tensors import chunks


def left_out(ops: BackendHooks, weights: Weights, start: Start) -> dict[str, SavedChecksum]:
    """The weights that were frozen at the start, are frozen now, and still hold what they did.

    A weight that a callback averages into is frozen and yet changes, so the device compares them.
    Each is copied to the host only once, for its checksum.
    """
    tensors, trained = weights.tensors(), set(weights.finite_keys())
    keys = [key for key in start.fingerprints if key in tensors and key not in trained]
    now = dict(zip(keys, ops.fingerprints([tensors[key] for key in keys])))
    start.fingerprints = {key: now[key] for key in now if now[key] == start.fingerprints[key]}
    for key in sorted(start.fingerprints.keys() - start.checksums.keys()):  # As all ranks do.
        start.checksums[key] = checksum(ops, tensors[key])
    return {key: start.checksums[key] for key in start.fingerprints}


def first_mismatch(
    ops: BackendHooks, weights: Weights, saved: Mapping[str, SavedChecksum]
) -> str | None:
    """The key of the first weight that is not the one that was left out."""
    tensors = weights.tensors()
    unlike = (
        key for key in saved if key not in tensors or checksum(ops, tensors[key]) != saved[key]
    )
    return next(unlike, None)


def checksum(ops: BackendHooks, tensor: Tensor) -> SavedChecksum:
    copy, digest = ops.to_host(ops.unsharded(tensor)), hashlib.sha256()
    for chunk in chunks(copy.array):
        digest.update(chunk.data)
    return SavedChecksum(shape=list(copy.shape), dtype=copy.dtype, sha256=digest.hexdigest())
