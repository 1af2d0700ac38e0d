"""Finds a weight or a buffer that is not finite, and then the module in which that began."""

from __future__ import annotations

from xaccel.checkpoints.start import has_nan, start_of
from xaccel.contract.engine import Engine, MicroBatch, Update
from xaccel.contract.types import Model, Optimizer
from xaccel.contract.watching import Culprit
from xaccel.errors import DivergedError
from xaccel.hooks import BackendHooks

REMEDY = "Look for NaN in the data, lower the learning rate, or set clip_norm."


def require_finite_weights(host: BackendHooks, model: Model, optimizers: list[Optimizer]) -> None:
    """A gradient can be NaN where the loss is finite, as a square root's is at 0."""
    weights = host.weights(model)
    assert weights is not None
    own, start = weights.tensors(), start_of(model)
    trained = [key for key in start.finite_keys(weights) if key not in start.not_a_number]
    named = {repr(key): own[key] for key in trained if key in own}
    known = weights.parameter_keys()
    groups = [group for each in optimizers for group in host.optimizers.parameters(each)]
    beside = [parameter for group in groups for parameter in group if id(parameter) not in known]
    named.update({f"{n} of those outside the model": each for n, each in enumerate(beside)})
    bad = host.find_non_finite(list(named.values()))
    if host.ranks.any(bool(bad))[0]:
        which = f"The weight {list(named)[bad[0]]}" if bad else "A weight on another rank"
        raise DivergedError(
            f"{which} is not finite, although the loss was. A gradient can be NaN where its loss "
            f"is not, as that of a square root or a norm is at 0. {REMEDY}"
        )


def require_finite_buffers(host: BackendHooks, model: Model) -> None:
    """A codebook can turn NaN with no trace in the loss. Infinity is allowed, as masks hold it."""
    weights = host.weights(model)
    assert weights is not None
    parameters, start = weights.parameter_keys(), start_of(model)
    exempt = start.infinite | start.not_a_number
    buffers = {
        key: value
        for key, value in weights.tensors().items()
        if host.is_tensor(value) and id(value) not in parameters and key not in exempt
    }
    keys = list(buffers)
    suspects = [keys[place] for place in host.find_non_finite(list(buffers.values()))]
    bad = [key for key in suspects if has_nan(host, buffers[key])]
    if host.ranks.any(bool(bad))[0]:
        which = f"The buffer {bad[0]!r}" if bad else "A buffer on another rank"
        raise DivergedError(
            f"{which} has turned NaN. Look for NaN in the data, or for a division by zero where "
            "the model updates it."
        )


def name_culprit(
    error: DivergedError,
    host: BackendHooks,
    model: Model,
    engines: list[Engine],
    micro_batches: list[MicroBatch],
) -> None:
    """On every rank: run the last update again on each engine, and add what it shows to `error`."""
    if "find_culprit" in host.capabilities.lacks or host.ranks.any(not micro_batches)[0]:
        return
    with host.generators([model]).preserved():
        culprits = [engine.update(Update(micro_batches, replay=True)).culprit for engine in engines]
    mine = next(filter(None, culprits), None)
    found = [Culprit(*each) for each in host.ranks.share(mine and tuple(mine)) if each]
    if found:  # A backward pass may only have received what another rank's forward pass made.
        error.args = (f"{error} {_blame(min(found, key=lambda each: each.backward))}",)


def _blame(culprit: Culprit) -> str:
    if culprit.bad_weights:
        return (
            "The weights were spoilt before the last batch. To stop at the first bad update, and "
            "learn its module, give the runner scaler=backend.loss_scaler(1, max_skips=1)."
        )
    where = {None: "the step, outside any module", "": "the model's own forward"}.get(
        culprit.module, f"the module {culprit.module!r}"
    )
    which = "backward" if culprit.backward else "forward"
    if culprit.saturated:
        return (
            f"On the last batch, the device's overflow flag is first raised in {where}, in the "
            f"{which} pass. Compute that part in float32, or keep it inside float16's range: a "
            "mask of finfo.min overflows when a negative score is added to it."
        )
    what = "gradient" if culprit.backward else "value"
    return (
        f"On the last batch, the first {what} that is not finite arises in {where}, in the {which} "
        "pass."
    )
