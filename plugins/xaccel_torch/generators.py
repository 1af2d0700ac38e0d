"""torch's random generators: the host's, and the device's."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from xaccel.plugin import RandomSource


class HostRandom(RandomSource):
    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed the devices too.

    def get_state(self) -> bytes:
        return bytes(torch.get_rng_state().numpy().data)

    def set_state(self, state: bytes) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


@dataclass(frozen=True)
class DeviceRandom(RandomSource):
    device: torch.device

    def seed(self, seed: int) -> None:
        getattr(torch, self.device.type).manual_seed(seed)

    def get_state(self) -> bytes:
        return bytes(getattr(torch, self.device.type).get_rng_state(self.device).numpy().data)

    def set_state(self, state: bytes) -> None:
        tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        getattr(torch, self.device.type).set_rng_state(tensor, self.device)
