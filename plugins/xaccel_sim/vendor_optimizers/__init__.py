"""Stand-ins for `torch_npu.optim` and for both apexes, with the real ones' silent faults."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_APEXES = {"npu": "ascend_apex", "cuda": "nvidia_apex"}


@dataclass
class _Finder(importlib.abc.MetaPathFinder):
    folder: Path

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != "apex":
            return None
        return importlib.util.spec_from_file_location(fullname, self.folder / "__init__.py")


def offer_apex(device: str) -> None:
    """Make the device's apex importable. One that is installed comes first, as on hardware."""
    if device in _APEXES:
        sys.meta_path.append(_Finder(Path(__file__).with_name(_APEXES[device])))
