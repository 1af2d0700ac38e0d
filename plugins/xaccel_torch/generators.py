"""torch's random generators: the host's, and the device's."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch

from xaccel.plugin import RandomSource


class _Snapshot:
    """Turning the tensor into bytes would take longer than getting it."""

    def __init__(self, state: torch.Tensor) -> None:
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and torch.equal(self.state, other.state)


@dataclass(frozen=True)
class HostRandom(RandomSource):
    """The global generator, or one of the user's."""

    own: torch.Generator | None = None

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)  # torch.manual_seed would seed the devices too.

    reseed = seed

    def get_state(self) -> bytes:
        return bytes(self._generator.get_state().numpy().data)

    def set_state(self, state: bytes) -> None:
        self._generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def snapshot(self) -> _Snapshot:
        return _Snapshot(self._generator.get_state())

    def restore(self, snapshot: _Snapshot) -> None:
        self._generator.set_state(snapshot.state)

    @property
    def _generator(self) -> torch.Generator:
        return torch.default_generator if self.own is None else self.own


@dataclass(frozen=True)
class DeviceRandom(RandomSource):
    device: torch.device

    def seed(self, seed: int) -> None:
        module = getattr(torch, self.device.type)
        # It seeds the thread's current device. A forked process can choose none, and seeds none.
        can_choose = hasattr(module, "device") and getattr(module, "is_initialized", bool)()
        with module.device(self.device) if can_choose else contextlib.nullcontext():
            module.manual_seed(seed)

    def get_state(self) -> bytes:
        return bytes(getattr(torch, self.device.type).get_rng_state(self.device).numpy().data)

    def set_state(self, state: bytes) -> None:
        tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        getattr(torch, self.device.type).set_rng_state(tensor, self.device)
