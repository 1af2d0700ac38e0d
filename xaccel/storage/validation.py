"""Checks saved state against the types that `stored.py` declares, before any of it is used."""

from __future__ import annotations

import functools
import numbers
import typing
from collections.abc import Mapping
from typing import Any, Union

import numpy as np

from xaccel.errors import CheckpointError
from xaccel.storage import stored
from xaccel.storage.tensors import HostTensor
from xaccel.storage.trees import path_to

_fields = functools.cache(typing.get_type_hints)


def validate(value: Any, kind: Any, path: str) -> None:
    """Raise `CheckpointError`, with the path of the first part of `value` that is not of `kind`."""
    origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if inner == (Any, ...):
        inner = (Any,) * len(value) if _is(value, tuple) else ()
    if kind is Any or (value is None and type(None) in inner):
        return
    if origin is Union:
        validate(value, next((k for k in inner if _is(value, k)), inner[0]), path)
    elif not _is(value, origin) or (origin is tuple and len(value) != len(inner)):
        raise wrong_type(path, value)
    elif hasattr(kind, "__required_keys__"):
        for key, part in _fields(kind).items():
            if key in value:
                validate(value[key], part, path_to(path, key))
            elif key in kind.__required_keys__:
                raise malformed(f"{path_to(path, key)} is missing")
    elif origin is dict:
        for key, part in value.items():
            validate(part, inner[1], path_to(path, key))
    elif origin in (list, tuple):
        for place, part in enumerate(value):
            validate(part, inner[place if origin is tuple else 0], path_to(path, place))


def validate_loader(state: Any, path: str) -> None:
    validate(state, stored.SavedLoader, path)
    if state["kind"] not in stored.LOADERS:
        raise wrong_type(path_to(path, "kind"), state["kind"])
    validate(state, stored.LOADERS[state["kind"]], path)


def validate_like(saved: Any, now: Any, path: str) -> None:
    """Check state that has no declared type against `now`, the live object's current state."""
    if now is not None and _kind(saved) != _kind(now):
        raise wrong_type(path, saved)
    if isinstance(now, Mapping):
        for key in now.keys() & saved.keys():
            validate_like(saved[key], now[key], path_to(path, key))
    elif isinstance(now, (list, tuple)):
        for place, (part, twin) in enumerate(zip(saved, now)):
            validate_like(part, twin, path_to(path, place))


def wrong_type(path: str, value: object) -> CheckpointError:
    return malformed(f"{path} cannot be {value!r:.60}")


def malformed(how: str) -> CheckpointError:
    return CheckpointError(
        f"The saved state is not laid out as xaccel's: {how}. Use another checkpoint."
    )


def _is(value: object, kind: Any) -> bool:
    if kind in (int, float):
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return number and (
            kind is float or (isinstance(value, numbers.Integral) and int(value) >= 0)
        )
    kind = typing.get_origin(kind) or kind
    if kind in (list, tuple):  # A loader's state may have been through JSON.
        return isinstance(value, (list, tuple))
    return isinstance(value, Mapping if issubclass(kind, dict) else kind)


def _kind(value: object) -> object:
    if isinstance(value, (numbers.Number, np.generic, HostTensor)) or hasattr(value, "shape"):
        return numbers.Number
    if isinstance(value, (list, tuple)):
        return list
    return Mapping if isinstance(value, Mapping) else type(value)
