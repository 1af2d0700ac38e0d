"""Which layers tensor parallelism splits, and how. Nothing here reads or changes a weight."""

from __future__ import annotations

import collections
import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

import xaccel
from xaccel.plugin import arguments
from xaccel_torch.sharding.units import has_forward

COLWISE, ROWWISE = "colwise", "rowwise"
# Hugging Face's styles whose inputs and outputs are whole, by their new names and their old.
_SELF_CONTAINED = {
    **dict.fromkeys(["colwise_gather_output", "colwise_rep", "embedding_colwise"], COLWISE),
    **dict.fromkeys(["rowwise_split_input", "rowwise_rep", "embedding_rowwise"], ROWWISE),
}
_SHARED_BY_HEADS = "replicated_with_grad_allreduce"
_HEAD_COUNT = re.compile(r"((n|num)_?(attention_)?heads?|heads)")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "d_head")


@dataclass(eq=False)
class Layer:
    """A module that the plan names.

    Attributes:
        style: `colwise` splits its outputs among the ranks, and `rowwise` its inputs.
        pieces: what holds the split weights: the module, or under LoRA its base layer and one
            matrix of each adapter.
        may_pair: whether it may pass a part of the features to another layer, or take one.
    """

    name: str
    module: Any
    style: str
    pieces: list[Any]
    may_pair: bool
    region: Region | None = None

    @property
    def features(self) -> int:
        """How many the ranks divide."""
        base = self.pieces[0]
        return int(base.weight.shape[weight_axis(base, self.style)])

    def axes(self) -> Iterator[tuple[Tensor, int]]:
        """Each parameter that is split, and along which axis."""
        for piece in self.pieces:
            yield piece.weight, weight_axis(piece, self.style)
            if self.style == COLWISE and getattr(piece, "bias", None) is not None:
                yield piece.bias, 0


@dataclass(eq=False)
class Region:
    """The smallest module around some colwise layers and the rowwise ones that may follow them.

    Attributes:
        shared: modules between those, such as a norm for each head, whose gradients the ranks sum.
        keeps_parts: whether each rank computes only its own features between the layers, in this
            call. If not, they gather their outputs, which is right for any code.
        is_vouched_for: whether the model's own plan says that its code allows that.
        trials: what a trial has shown, by whether the module was training.
    """

    name: str
    module: Any
    layers: list[Layer]
    shared: list[nn.Module] = field(default_factory=list)
    keeps_parts: bool | None = None
    is_vouched_for: bool = False
    trials: dict[bool, bool | None] = field(default_factory=dict)


@dataclass
class Plan:
    """`axes` has the split axis of each parameter that has one, by its id."""

    layers: list[Layer] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    axes: dict[int, int] = field(default_factory=dict)


def check_styles(given: Mapping[str, str] | None) -> None:
    if given is None:
        return
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise xaccel.ConfigError(
            f'plan must be a dict such as {{"blocks.*.up": "colwise"}}, not {given!r}.'
        )
    for style in given.values():
        arguments.choice("style in a plan", style, (COLWISE, ROWWISE))


def choose(model: nn.Module, given: Mapping[str, str] | None, parts: int) -> Plan:
    """The plan for so many ranks. It raises if there can be none."""
    modules = dict(model.named_modules())
    own = _own_styles(modules)
    styles = own if given is None else _given_styles(modules, given)
    layers = []
    for name, style in styles.items():
        if style in (COLWISE, ROWWISE, *_SELF_CONTAINED):
            layer = _layer(name, modules[name], style)
            if layer is None and given is not None:
                raise xaccel.ConfigError(
                    f"plan names {name}, which is a {type(modules[name]).__name__}. Only a plain "
                    "Linear or Embedding can be split, or a Linear with LoRA. Leave it out."
                )
            layers += [layer] if layer else []
    layers = _with_ties(modules, layers, strict=given is not None)
    regions = _regions(modules, layers)
    for region in regions:
        _trust_own_plan(region, own)
        _require_whole_heads(region, parts)
    if uneven := [layer for layer in layers if layer.features % parts]:
        if needed := [layer for layer in uneven if layer.region or given is not None]:
            raise xaccel.ConfigError(
                f"{needed[0].name} has {needed[0].features} features to split, which tensor="
                f"{parts} does not divide. Use a divisor of that, or leave it out of the plan."
            )
        layers = [layer for layer in layers if layer not in uneven]  # A vocabulary, say.
    if not layers:
        raise xaccel.ConfigError(
            f"{type(model).__name__} has no plan for tensor parallelism that fits it. Pass one, "
            'such as plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    return Plan(layers, regions, {id(p): axis for each in layers for p, axis in each.axes()})


def is_transposed(piece: nn.Module) -> bool:
    """Whether its weight has a row for each input, as an embedding's and GPT-2's do."""
    return isinstance(piece, nn.Embedding) or type(piece).__name__ == "Conv1D"


def weight_axis(piece: nn.Module, style: str) -> int:
    return int((style == ROWWISE) != is_transposed(piece))


def _own_styles(modules: dict[str, nn.Module]) -> dict[str, str]:
    """Hugging Face's, whose patterns start at the module that has them."""
    styles = {}
    for prefix, module in modules.items():
        for pattern, style in (vars(module).get("_tp_plan") or {}).items():
            found = fnmatch.filter(modules, f"{prefix}.{pattern}".removeprefix("."))
            styles.update(dict.fromkeys(found, style))
    return styles


def _given_styles(modules: dict[str, nn.Module], given: Mapping[str, str]) -> dict[str, str]:
    names = [
        name for name, each in modules.items() if name and any(True for _ in each.parameters())
    ]
    styles = {}
    for pattern, style in given.items():
        # A wrapper, such as peft's, puts names of its own in front.
        if not (found := fnmatch.filter(names, pattern) or fnmatch.filter(names, f"*.{pattern}")):
            raise xaccel.ConfigError(
                f"The plan's {pattern!r} matches no module that has weights. Use the names of "
                "model.named_modules(), with * for a block's number."
            )
        styles.update(dict.fromkeys(found, style))
    return {name: styles[name] for name in styles if not styles.keys() & _parents(name)}


def _parents(name: str) -> list[str]:
    """The nearest first. The model's own name is the empty one."""
    path = name.split(".")
    return [".".join(path[:length]) for length in reversed(range(len(path)))]


def _layer(name: str, module: Any, given: str) -> Layer | None:
    style, pieces = _SELF_CONTAINED.get(given, given), [module]
    if hasattr(module, "lora_A") and not isinstance(module.base_layer, nn.Embedding):
        base, first, second = module.base_layer, module.lora_A, module.lora_B
        known = {id(p) for each in (base, first, second) for p in each.parameters()}
        # A variant such as DoRA needs the whole base weight.
        if getattr(module, "lora_variant", None) or set(map(id, module.parameters())) != known:
            return None
        pieces = [base, *(second if style == COLWISE else first).values()]
    if not all(map(_is_plain, pieces)):
        return None
    may_pair = given == style and not isinstance(module, nn.Embedding)
    return Layer(name, module, style, pieces, may_pair)


def _is_plain(piece: nn.Module) -> bool:
    """Whether it computes what its class is known to, from a weight that is a parameter."""
    if "weight" not in dict(piece.named_parameters(recurse=False)) or "forward" in vars(piece):
        return False
    if isinstance(piece, nn.Embedding):
        is_torchs = type(piece).forward is nn.Embedding.forward
        return is_torchs and piece.max_norm is None and not piece.scale_grad_by_freq
    return type(piece).forward is nn.Linear.forward or is_transposed(piece)


def _with_ties(modules: dict[str, nn.Module], layers: list[Layer], *, strict: bool) -> list[Layer]:
    """Layers that share a weight are all split along one axis, or none is."""
    users = collections.defaultdict(list)
    for name, module in modules.items():
        for parameter in module.parameters(recurse=False):
            users[id(parameter)].append(name)
    by_piece = {id(piece): layer for layer in layers for piece in layer.pieces}
    kept: dict[Layer, None] = {}
    for layer in layers:
        base = layer.pieces[0]
        axis, tied = weight_axis(base, layer.style), []
        for name in users[id(base.weight)]:
            module = modules[name]
            style = ROWWISE if weight_axis(module, ROWWISE) == axis else COLWISE
            is_wrapped = hasattr(modules[_parents(name)[0]], "base_layer")
            other = None if is_wrapped or id(module) in by_piece else _layer(name, module, style)
            if other is not None:
                other.may_pair, by_piece[id(module)] = False, other
            found = by_piece.get(id(module))
            tied.append(found if found and found.style == style else None)
        if all(tied):
            kept.update(dict.fromkeys(filter(None, tied)))
        elif strict:
            raise xaccel.ConfigError(
                f"{' and '.join(users[id(base.weight)])} share a weight, which cannot be split "
                "in the same way for all of them. Leave them out of the plan."
            )
    return list(kept)


def _regions(modules: dict[str, nn.Module], layers: list[Layer]) -> list[Region]:
    below = collections.defaultdict(list)
    for layer in layers:
        for name in _parents(layer.name) if layer.may_pair else ():
            below[name].append(layer)
    regions = []
    for name in sorted(below, key=len, reverse=True):  # Inner ones first.
        free = [layer for layer in below[name] if layer.region is None]
        if has_forward(modules[name]) and len({layer.style for layer in free}) == 2:
            regions.append(Region(name, modules[name], free))
            for layer in free:
                layer.region = regions[-1]
    return regions


def _trust_own_plan(region: Region, own: dict[str, str]) -> None:
    """A model's own plan needs no trial, if it accounts for every weight in the region."""
    inside = region.module.named_modules(prefix=region.name)
    shared = [module for name, module in inside if own.get(name) == _SHARED_BY_HEADS]
    owners = [*shared, *(layer.module for layer in region.layers)]
    known = {id(parameter) for owner in owners for parameter in owner.parameters()}
    is_own = all(own.get(layer.name) == layer.style for layer in region.layers)
    if is_own and set(map(id, region.module.parameters())) == known:
        region.shared, region.keeps_parts, region.is_vouched_for = shared, True, True


def _require_whole_heads(region: Region, parts: int) -> None:
    sizes = {key: value for key, value in vars(region.module).items() if type(value) is int}
    counts = [sizes[key] for key in sizes if _HEAD_COUNT.fullmatch(key)]
    if size := next((sizes[key] for key in _HEAD_SIZES if sizes.get(key)), None):
        # A module that holds a whole block has wider layers too, which have no heads.
        width = min(layer.features for layer in region.layers if layer.style == ROWWISE)
        widths = [layer.features for layer in region.layers if layer.features <= width]
        counts += [each // size for each in widths if not each % size]
    if uneven := [count for count in counts if count % parts]:
        raise xaccel.ConfigError(
            f"tensor={parts} does not divide the {uneven[0]} heads of {region.name or 'the model'}."
            " Use a divisor of its attention heads and of its key-value heads."
        )
