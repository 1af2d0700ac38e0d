"""Stands in for Ascend's `apex`, under which name the simulator imports it."""

from . import amp, optimizers

__all__ = ["amp", "optimizers"]
