"""Stands in for NVIDIA's `apex`, under which name the simulator imports it. It has no `amp`."""

from . import optimizers

__all__ = ["optimizers"]
