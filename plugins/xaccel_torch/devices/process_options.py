"""Options that the vendor's library keeps for the whole process, not for one backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import xaccel
from xaccel.plugin import Request, arguments

_in_force: dict[str, bool] = {}


class ProcessOptions:
    """A device's process-wide options. The first backend sets them, and later ones share them.

    Make it before the device opens, so that a conflict changes nothing. Call `set_once` after.
    """

    def __init__(self, request: Request, defaults: Mapping[str, bool]) -> None:
        given = {
            key: arguments.flag(key, request.options[key])
            for key in defaults
            if key in request.options
        }
        for key, value in given.items():
            if _in_force.get(key, value) != value:
                raise xaccel.ConfigError(
                    f"{request.name} is already open with {key}={not value}, which holds for the "
                    f"whole process. Pass {key}={value} to the first get_backend."
                )
        self._values = {key: _in_force.get(key, given.get(key, defaults[key])) for key in defaults}

    def set_once(self, setter: Callable[..., None]) -> dict[str, Any]:
        """Call `setter` with the options as keywords, unless they are set. Return them."""
        if not self._values.keys() <= _in_force.keys():
            setter(**self._values)
            _in_force.update(self._values)
        return self._values
