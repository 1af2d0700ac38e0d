"""`Phase`: one of several optimizers that take turns in each update, as a GAN's two do."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from xaccel.arguments import whole
from xaccel.contract.types import Optimizer, Step
from xaccel.errors import ConfigError


@dataclass(frozen=True, init=False)
class Phase:
    """A step and its optimizer, for `backend.runner(model, phases=[...])`.

    Each update runs the phases in order on the same batches. A phase's gradient reaches its own
    optimizer alone, and it sees the weights that the phase before it left.

    Args:
        name: its loss and metrics are reported as `<name>/loss` and so on.
        optimizer: one, or a list.
        step: as for `backend.runner`.
        every: it runs only when `runner.updates % every == 0`.

    Example:
        ```py
        critic = xaccel.Phase("critic", critic_optimizer, critic_step)
        generator = xaccel.Phase("generator", generator_optimizer, generator_step, every=5)
        runner = backend.runner(model, phases=[critic, generator])
        ```
    """

    name: str
    optimizer: Optimizer = field(repr=False)
    step: Step
    every: int

    def __init__(self, name: str, optimizer: Optimizer, step: Step, *, every: int = 1) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A phase's name must be a text, not {name!r}.")
        if not callable(step) or optimizer is None or optimizer in ([], ()):
            raise ConfigError(f"The phase {name!r} needs an optimizer, and then a step function.")
        vars(self).update(name=name, optimizer=optimizer, step=step, every=whole("every", every))


def check_phases(phases: Iterable[Phase]) -> list[Phase]:
    listed = list(phases) if isinstance(phases, Iterable) else []
    if not listed or not all(isinstance(phase, Phase) for phase in listed):
        raise ConfigError("phases must be a list of xaccel.Phase(name, optimizer, step).")
    if len({phase.name for phase in listed}) < len(listed):
        raise ConfigError("Two phases have one name. Give each its own.")
    return listed
