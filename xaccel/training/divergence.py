"""Finds a loss or a weight that is not finite, and then the module in which that began."""

from __future__ import annotations

from xaccel.checkpoints.start import has_nan, start_of
from xaccel.contract.engine import WindowItem, skipping_empty
from xaccel.contract.types import Model
from xaccel.contract.watching import Culprit
from xaccel.errors import DivergedError
from xaccel.hooks import BackendHooks
from xaccel.training.phase_engines import Engines, PhaseEngines
from xaccel.training.recipe import Recipe
from xaccel.training.run_state import RunState

UPDATES_BETWEEN_CHECKS = 2048
_REMEDY = "Look for NaN in the data, lower the learning rate, or set clip_norm."


def require_finite_loss(state: RunState) -> None:
    """It is raised once: if the weights are sound, the run can go on."""
    loss = state.totals.mean("loss")
    if state.forget_diverged_loss():
        raise DivergedError(f"The training loss of epoch {state.epoch} is {loss}. {_REMEDY}")


def require_finite_weights(host: BackendHooks, recipe: Recipe) -> None:
    """A gradient can be NaN where the loss is finite, as a square root's is at 0."""
    weights = host.weights(recipe.model)
    assert weights is not None
    own, start = weights.tensors(), start_of(recipe.model)
    trained = [key for key in start.finite_keys(weights) if key not in start.not_a_number]
    named = {repr(key): own[key] for key in trained if key in own}
    known = weights.parameter_keys()
    groups = [group for each in recipe.optimizers for group in host.optimizers.parameters(each)]
    beside = [parameter for group in groups for parameter in group if id(parameter) not in known]
    named.update({f"{n} of those outside the model": each for n, each in enumerate(beside)})
    spoilt = host.find_non_finite(list(named.values()))
    if host.ranks.any(bool(spoilt))[0]:
        which = f"The weight {list(named)[spoilt[0]]}" if spoilt else "A weight on another rank"
        raise DivergedError(
            f"{which} is not finite, although the loss was. A gradient can be NaN where its loss "
            f"is not, as that of a square root or a norm is at 0. {_REMEDY}"
        )


def require_sound_buffers(host: BackendHooks, model: Model) -> None:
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
    spoilt = [key for key in suspects if has_nan(host, buffers[key])]
    if host.ranks.any(bool(spoilt))[0]:
        which = f"The buffer {spoilt[0]!r}" if spoilt else "A buffer on another rank"
        raise DivergedError(
            f"{which} has turned NaN. Look for NaN in the data, or for a division by zero where "
            "the model updates it."
        )


def name_culprit(
    error: DivergedError,
    host: BackendHooks,
    model: Model,
    engine: Engines,
    window: list[WindowItem],
) -> None:
    """On every rank: run the last update's batches again, and add what they show to `error`."""
    if host.ranks.any(not window)[0]:
        return
    with host.generators([model]).preserved():
        if isinstance(engine, PhaseEngines):
            mine = engine.find_culprit(window)
        else:
            mine = engine.find_culprit(skipping_empty(engine, window))
    found = [Culprit(*each) for each in host.ranks.share(mine and tuple(mine)) if each]
    if found:  # A backward pass may only have received what another rank's forward pass made.
        error.args = (f"{error} {_blame(min(found, key=lambda each: each.backward))}",)


def _blame(culprit: Culprit) -> str:
    if culprit.spoilt_weights:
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
