"""What a device can do, and the precision that follows from it."""

from __future__ import annotations

from dataclasses import dataclass

from xaccel.arguments import choice
from xaccel.errors import ConfigError

PRECISIONS = ("fp32", "bf16", "fp16")
FEATURES = {
    "compile_update": "way to compile a whole update",
    "find_culprit": "way to name the module in which a NaN began",
    "record": "way to record a run",
}
"""The optional features, each with the words by which an error names it."""


@dataclass(frozen=True)
class Capabilities:
    """What a backend declares about its device.

    Attributes:
        accelerator: False for a CPU.
        precisions: those that it computes in. An accelerator lists bf16 only where it is native.
        fixed_precision: whether the precision is fixed when the device opens.
        saturates: whether an fp16 overflow stays finite, so that only a device flag shows it.
        compiles: whether the runner takes `compile=True`.
        collectives: False for a device that cannot train in several processes.
        float32_products: False if, in fp32, matrix products and convolutions round to float16.
        lacks: the optional features that it does not have, by their names in `FEATURES`.
    """

    accelerator: bool
    precisions: tuple[str, ...] = PRECISIONS
    fixed_precision: bool = False
    saturates: bool = False
    compiles: bool = True
    collectives: bool = True
    float32_products: bool = True
    lacks: frozenset[str] = frozenset()

    def require(self, feature: str, backend: str, remedy: str) -> None:
        """Raise `ConfigError` if `feature` is among those that the device lacks."""
        if feature in self.lacks:
            raise ConfigError(f"{backend} has no {FEATURES[feature]}. {remedy}")

    def resolve(self, precision: str) -> str:
        """The precision that a request means here. One that the device lacks is an error."""
        if choice("precision", precision, (*PRECISIONS, "auto")) == "auto":
            preferred = ("bf16", "fp16", "fp32") if self.accelerator else ("fp32",)
            return next(each for each in preferred if each in self.precisions)
        if precision not in self.precisions:
            raise ConfigError(
                f"This device has no {precision}. Use precision='auto', or one of: "
                f"{', '.join(self.precisions)}."
            )
        return precision
