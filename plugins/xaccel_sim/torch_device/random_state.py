"""Each device's default generator, under the vendors' names."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from xaccel_sim.torch_device.runtime import Device, device_count, index_of, shim


def get_rng_state(device: Device = None) -> torch.Tensor:
    """The random state of a device, as bytes on the CPU."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    """The random state of every device."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    """Restore what `get_rng_state` gave."""
    _generator(device).set_state(new_state.contiguous())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restore what `get_rng_state_all` gave."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    """Seed the current device."""
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device. `torch.manual_seed` calls this."""
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))


def initial_seed() -> int:
    """The last seed of the current device."""
    return _generator(None).initial_seed()


def _generator(device: Device) -> torch.Generator:
    generator: torch.Generator = shim.generator(index_of(device))
    return generator
