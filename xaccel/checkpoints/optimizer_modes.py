"""Optimizers with `train()` and `eval()`, as schedule-free ones have.

They train at one set of weights, and are evaluated and saved at another. Switching to eval mode and
back rounds the weights, so the training weights are kept on the host meanwhile, and in a
checkpoint. A run then gives the same numbers however often it is evaluated, saved or resumed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Optional

from xaccel.contract.types import Optimizer, Settings, State, Variable
from xaccel.hooks import BackendHooks
from xaccel.optim.factory import OptimizerState
from xaccel.storage import HostTensor, stored
from xaccel.storage.stored import SavedParameter
from xaccel.storage.validation import validate


class _TrainingValue(NamedTuple):
    """A parameter's training value. It holds while the parameter still has this `digest`."""

    value: HostTensor
    digest: bytes


# Every optimizer that has been switched, with what is kept for each of its parameters, by id.
_training_values: weakref.WeakKeyDictionary[Optimizer, dict[int, _TrainingValue]] = (
    weakref.WeakKeyDictionary()
)
# Those inside `evaluating`, and whether each will go back to training.
_evaluating: dict[Optimizer, bool] = {}


@contextlib.contextmanager
def training(host: BackendHooks, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Training mode inside, and evaluation mode afterwards."""
    try:
        for optimizer in _with_modes(optimizers):
            _start_training(host, optimizer)
        yield
    finally:
        stop_training(host, optimizers)


def stop_training(host: BackendHooks, optimizers: Iterable[Optimizer]) -> None:
    for optimizer in _with_modes(optimizers):
        _stop_training(host, optimizer)


@contextlib.contextmanager
def evaluating(host: BackendHooks, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Evaluation mode inside, and afterwards the mode that each had."""
    outermost = [each for each in _with_modes(optimizers) if each not in _evaluating]
    try:
        for optimizer in outermost:
            _evaluating[optimizer] = _stop_training(host, optimizer)
        yield
    finally:
        for optimizer in outermost:
            if _evaluating.pop(optimizer, False):
                _start_training(host, optimizer)


@contextlib.contextmanager
def saving(
    host: BackendHooks, optimizers: Sequence[Optimizer], parameters: Collection[int]
) -> Iterator[None]:
    """The scope in which all ranks save `optimizers`, and the parameters with these ids.

    An optimizer that is saved without its weights keeps its mode, to fit wherever those are saved.
    """
    known = dict.fromkeys(_with_modes([*optimizers, *_training_values]))
    owners = [o for o in known if any(id(p) in parameters for p in _parameters(host, o))]
    with evaluating(host, owners):
        yield


def export_state(host: BackendHooks, optimizer: Optimizer) -> OptimizerState:
    """The optimizer's state, with the training weights as one more slot."""
    state = host.optimizers.export_state(optimizer)
    if not _with_modes([optimizer]):
        return state
    kept, slots = _training_values.get(optimizer, {}), [dict(each) for each in state.slots]
    for parameter, mine in zip(_parameters(host, optimizer), slots):
        if (found := kept.get(id(parameter))) and found.digest == _digest(host, parameter):
            mine[stored.TRAINING_VALUE] = (host.from_host(found.value, None), found.digest)
    settings = [dict(each) for each in state.settings]
    if optimizer in _evaluating:
        settings[0][stored.WAS_TRAINING] = _evaluating[optimizer]
    return dataclasses.replace(state, settings=settings, slots=slots)


class SavedMode:
    """What `export_state` added to a saved optimizer. `settings` and `entries` are without it."""

    def __init__(self, settings: list[Settings], entries: list[SavedParameter]) -> None:
        self.settings = [dict(each) for each in settings]
        self.entries: list[State] = [{**entry, "slots": dict(entry["slots"])} for entry in entries]
        self._values = [each["slots"].pop(stored.TRAINING_VALUE, None) for each in self.entries]
        self._was_training = self.settings[0].pop(stored.WAS_TRAINING, None)
        validate(self._was_training, Optional[bool], repr(stored.WAS_TRAINING))
        for each in self._values:
            validate(each, Optional[tuple[HostTensor, bytes]], repr(stored.TRAINING_VALUE))

    def restore(self, host: BackendHooks, optimizer: Optimizer) -> None:
        """Call it once the weights and the optimizer's own state are loaded."""
        if not _with_modes([optimizer]):
            return
        _training_values.pop(optimizer, None)
        if self._was_training is None:
            return
        loaded = _copies(host, optimizer)
        optimizer.eval()  # Its state need not hold its mode.
        for parameter, value in loaded:
            host.assign(parameter, host.from_host(value, None))
        _training_values[optimizer] = {
            id(parameter): _TrainingValue(*saved)
            for parameter, saved in zip(_parameters(host, optimizer), self._values)
            if saved is not None
        }
        if self._was_training:
            _start_training(host, optimizer)


def _start_training(host: BackendHooks, optimizer: Optimizer) -> None:
    kept = _training_values.get(optimizer, {})
    pairs = [(p, kept[id(p)]) for p in _parameters(host, optimizer) if id(p) in kept]
    # A weight that was changed in eval mode, by a callback say, keeps that change.
    unchanged = [(p, found.value) for p, found in pairs if found.digest == _digest(host, p)]
    optimizer.train()
    for parameter, value in unchanged:
        host.assign(parameter, host.from_host(value, None))
    _training_values[optimizer] = {}


def _stop_training(host: BackendHooks, optimizer: Optimizer) -> bool:
    """Return whether `eval()` changed anything. There is no common way to ask for the mode."""
    before, flags = _copies(host, optimizer), _flags(host, optimizer)
    optimizer.eval()
    moved = {
        id(parameter): _TrainingValue(value, digest)
        for parameter, value in before
        if (digest := _digest(host, parameter)) != _digest_of(value)
    }
    _training_values.setdefault(optimizer, {}).update(moved)
    return bool(moved) or flags != _flags(host, optimizer)


def _with_modes(things: Iterable[object]) -> list[Optimizer]:
    return [
        x for x in things if all(callable(getattr(x, name, None)) for name in ("train", "eval"))
    ]


def _parameters(host: BackendHooks, optimizer: Optimizer) -> list[Variable]:
    return [parameter for group in host.optimizers.parameters(optimizer) for parameter in group]


def _copies(host: BackendHooks, optimizer: Optimizer) -> list[tuple[Variable, HostTensor]]:
    """Copy the parameters that a change of mode may move: all that are or were trainable."""
    pairs = zip(_parameters(host, optimizer), host.optimizers.export_state(optimizer).slots)
    movable = [p for p, slots in pairs if slots or getattr(p, "requires_grad", True)]
    return [(p, host.to_host(p)) for p in movable if shape_of(p) is not None]


def shape_of(parameter: Variable) -> list[int] | None:
    """None for a lazy module's parameter, until the module has seen a batch."""
    try:
        return [int(length) for length in parameter.shape]
    except RuntimeError:
        return None


def _flags(host: BackendHooks, optimizer: Optimizer) -> list[State]:
    places = [vars(optimizer), *host.optimizers.export_state(optimizer).settings]
    return [{k: v for k, v in each.items() if isinstance(v, (bool, str))} for each in places]


def _digest(host: BackendHooks, parameter: Variable) -> bytes:
    return _digest_of(host.to_host(parameter))


def _digest_of(value: HostTensor) -> bytes:
    return hashlib.sha256(value.array.tobytes()).digest()[:16]
