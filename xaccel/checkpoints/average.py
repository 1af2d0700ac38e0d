"""The moving average of a model's weights, and its part in a checkpoint.

Only a weight that has trained has an average. For any other, and for a buffer, the model's own
tensor serves, on the device and in a checkpoint.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

from xaccel.checkpoints.start import start_of
from xaccel.contract.types import Model, Optimizer, Tensor, Variable
from xaccel.contract.weights import Averaging
from xaccel.errors import CheckpointError, ConfigError
from xaccel.hooks import BackendHooks
from xaccel.storage import HostTensor

_live: weakref.WeakValueDictionary[int, WeightAverage] = weakref.WeakValueDictionary()


def average_of(model: Model) -> WeightAverage | None:
    return _live.get(id(model))


class WeightAverage:
    """Every rank keeps its own, and they agree because their weights do."""

    def __init__(
        self, host: BackendHooks, model: Model, averaging: Averaging, decay: float
    ) -> None:
        self.model = model
        _live[id(model)] = self
        self._host, self._averaging, self._rate = host, averaging, 1 - decay
        self._weights: dict[str, Variable] = {}  # A tied weight is here once, by its first key.
        self._first_keys: dict[str, str] = {}
        self._averages: dict[str, Variable] = {}
        self._waiting: list[Variable] = []
        self._blenders: list[Callable[[], object]] | None = None
        self._displaced: tuple[list[Variable], list[Tensor]] | None = None
        self._applied = False

    def begin_training(self) -> None:
        self.require_not_applied("train")
        self._find_weights()

    def start_averages(self, optimizers: Sequence[Optimizer]) -> list[str]:
        """Start one for each weight that can now train for the first time. Return their keys."""
        unfrozen = self._waiting and self._averaging.trainable(self._waiting)
        if not unfrozen:
            return []
        groups = [group for each in optimizers for group in self._host.optimizers.parameters(each)]
        new = {id(weight) for group in groups for weight in group} & set(map(id, unfrozen))
        keys = [key for key, weight in self._weights.items() if id(weight) in new] if new else []
        if keys:
            self._keep(
                {**self._averages, **{k: self._averaging.start(self._weights[k]) for k in keys}}
            )
        return keys

    def update(self) -> None:
        if self._blenders is None:
            masks = start_of(self.model).infinite
            kinds = {
                kind: [k for k in self._averages if (k in masks) == kind] for kind in (False, True)
            }
            self._blenders = [
                self._averaging.blender(*self._pairs(keys), self._rate, infinite=infinite)
                for infinite, keys in kinds.items()
                if keys
            ]
        for blend in self._blenders:
            blend()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The average in the model inside, and afterwards the very weights that it had."""
        outermost = not self._applied
        try:
            self._put_in()
            yield
        finally:
            if outermost:
                self._take_out()

    @contextlib.contextmanager
    def training_weights(self) -> Iterator[None]:
        """The training weights in the model inside, even within `applied`."""
        applied = self._applied
        try:
            self._take_out()
            yield
        finally:
            if applied:
                self._put_in()

    def require_not_applied(self, action: str) -> None:
        if self._applied:
            raise ConfigError(
                f"The runner cannot {action} inside ema.applied(), where the model holds the "
                "average and not its own weights. Leave that block first."
            )
        self._take_out()

    def capture(self) -> dict[str, HostTensor]:
        self._find_weights()
        copies = {key: self._host.to_host(average) for key, average in self._averages.items()}
        return {key: copies[first] for key, first in self._first_keys.items() if first in copies}

    def finite_keys(self) -> list[str]:
        return [key for key in self._averages if key not in start_of(self.model).infinite]

    def prepare(self, saved: Mapping[str, HostTensor]) -> Callable[[], None]:
        """Check `saved`, and return the function that loads it once the model is loaded.

        A weight that it lacks starts a new average, at the next update.
        """
        weights = self._host.weights(self.model)
        assert weights is not None
        layout = weights.layout()
        for key, tensor in saved.items():
            wanted = layout.get(key)
            if key not in layout or (wanted and wanted[0] != tensor.shape):
                raise CheckpointError(
                    f"The checkpoint's average is of a different model: it has {key!r}, of shape "
                    f"{tensor.shape}. Build the model as it was, or use another folder."
                )

        def load() -> None:
            self._keep({})
            self._find_weights()
            averages = {k: self._averaging.start(w) for k, w in self._weights.items() if k in saved}
            for key, average in averages.items():
                self._averaging.assign([average], [self._host.from_host(saved[key], average)])
            self._keep(averages)

        return load

    def _find_weights(self) -> None:
        """Between a runner's calls, a script may replace a parameter, or move or resize it."""
        weights = self._host.weights(self.model)
        assert weights is not None
        parameters = weights.parameter_keys()
        named = {key: each for key, each in weights.tensors().items() if id(each) in parameters}
        first = {id(each): key for key, each in reversed(named.items())}
        self._first_keys = {key: first[id(each)] for key, each in named.items()}
        found = {key: each for key, each in named.items() if first[id(each)] == key}
        kept = {
            key: average
            for key, average in self._averages.items()
            if key in found and found[key] is self._weights[key]
            if found[key].shape == average.shape
        }
        if lost := [key for key in self._averages if key not in kept]:
            self._host.ranks.notice(
                f"{len(lost)} of the model's weights, {lost[0]!r} the first, have been replaced, "
                "so their averages start again."
            )
        same = list(map(id, found.values())) == list(map(id, self._weights.values()))
        self._weights = found
        if lost or not same:
            self._keep(kept)

    def _keep(self, averages: dict[str, Variable]) -> None:
        self._averages, self._blenders = averages, None
        self._waiting = [weight for key, weight in self._weights.items() if key not in averages]

    def _pairs(self, keys: list[str]) -> tuple[list[Variable], list[Variable]]:
        return [self._averages[key] for key in keys], [self._weights[key] for key in keys]

    def _put_in(self) -> None:
        self._find_weights()
        averages, weights = self._pairs(list(self._averages))
        if self._displaced is None:
            self._displaced = weights, [self._averaging.copy(weight) for weight in weights]
        self._applied = True
        self._averaging.assign(weights, averages)

    def _take_out(self) -> None:
        """If Ctrl-C cuts this short, the copies stay, and the next call finishes it."""
        self._applied = False
        if self._displaced is not None:
            self._averaging.assign(*self._displaced)
            self._displaced = None
