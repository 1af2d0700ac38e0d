"""All that the core knows of Keras, which it never imports.

A backend gets these functions as `xaccel.plugin.keras`.
"""

from xaccel.keras.layout import (
    batch_norms,
    constants,
    derive_constants,
    flags,
    generators,
    is_keras,
    layers,
    set_flags,
    weights,
)

__all__ = [
    "batch_norms",
    "constants",
    "derive_constants",
    "flags",
    "generators",
    "is_keras",
    "layers",
    "set_flags",
    "weights",
]
