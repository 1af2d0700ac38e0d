"""What a model was like when its training started, which tells the run's changes from the script's.

A model's flags say which of its parameters are trainable and which modules are in training mode.
A resumed script builds its model as it was at the start. A flag that the run switched since, such
as a layer that a callback unfroze, is put back. One that the script now sets otherwise is left.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from xaccel.contract.types import Model, Tensor
from xaccel.contract.weights import Weights
from xaccel.hooks import BackendHooks
from xaccel.storage.stored import SavedChecksum, SavedFlags


@dataclass
class Start:
    """A model at the start, by its keys.

    Attributes:
        off: the flags that were off, or None if that is not known.
        infinite: the weights that held an infinity, as attention masks do.
        not_a_number: the weights and buffers that held NaN, as unused ones may.
        fingerprints: of the weights that were frozen, and are not known to have changed since.
        checksums: the SHA-256 of each of those weights, once a save has needed it.
    """

    off: list[str] | None = None
    infinite: frozenset[str] = frozenset()
    not_a_number: frozenset[str] = frozenset()
    fingerprints: dict[str, Hashable] = field(default_factory=dict)
    checksums: dict[str, SavedChecksum] = field(default_factory=dict)

    def export(self, weights: Weights) -> SavedFlags:
        return SavedFlags(off=_off(weights), off_at_start=self.off)

    def resumed_flags(self, weights: Weights, saved: SavedFlags) -> dict[str, bool]:
        """The saved flags, except those that the script now sets otherwise than at its start."""
        now, off = weights.flags(), set(saved["off"])
        mine = set(_off(weights) if self.off is None else self.off)
        at_start = saved["off_at_start"]  # If None, the run's own changes are unknown.
        edited = now.keys() if at_start is None else mine ^ set(at_start)
        return {key: now[key] if key in edited else key not in off for key in now}

    def finite_keys(self, weights: Weights) -> list[str]:
        return [key for key in weights.finite_keys() if key not in self.infinite]


_starts: dict[int, Start] = {}
_first_flags: dict[int, list[str]] = {}


def start_of(model: Model) -> Start:
    return _starts.get(id(model)) or Start(_first_flags.get(id(model)))


def note_flags(model: Model, weights: Weights) -> None:
    """Remember the flags as a model's first optimizer is made, which starts a user's own loop."""
    if id(model) not in _first_flags:
        weakref.finalize(model, _first_flags.pop, id(model))
        _first_flags[id(model)] = _off(weights)


def note_start(ops: BackendHooks, model: Model, weights: Weights, *, again: bool) -> None:
    """Remember the model as it is now, unless it is known already and this is not a new run."""
    if id(model) not in _starts:
        weakref.finalize(model, _starts.pop, id(model), None)
    elif not again:
        return
    tensors = weights.tensors()
    keys = [key for key, value in tensors.items() if ops.is_tensor(value)]
    suspects = [keys[place] for place in ops.find_non_finite([tensors[key] for key in keys])]
    not_a_number = frozenset(key for key in suspects if has_nan(ops, tensors[key]))
    parameters, trained = weights.parameter_keys(), set(weights.finite_keys())
    frozen = [
        key for key, value in tensors.items() if id(value) in parameters and key not in trained
    ]
    if "fingerprints" in ops.capabilities.lacks:
        frozen = []
    found = zip(frozen, ops.fingerprints([tensors[key] for key in frozen]))
    fingerprints = {key: each for key, each in found if each is not None}
    _starts[id(model)] = Start(
        _off(weights), frozenset(suspects) - not_a_number, not_a_number, fingerprints
    )


def has_nan(ops: BackendHooks, tensor: Tensor) -> bool:
    """Of a sharded tensor, only this rank's rows count."""
    return bool(np.isnan(ops.to_numpy(ops.own_rows(tensor))).any())


def _off(weights: Weights) -> list[str]:
    return [key for key, on in weights.flags().items() if not on]
