"""Draws a comparison: each module's and each gradient's difference, update by update."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from xaccel.diagnostics.comparison import Comparison, shown_name
from xaccel.diagnostics.differences import Difference

_TITLES = {
    "forward": "Outputs, in forward order",
    "gradient": "Gradients, in backward order",
    "optimizer": "Optimizer's steps",
}
_SCALE = (1e-8, 1.0)
_MOST_LABELS = 40


def draw(comparison: Comparison, title: str, path: Path) -> None:
    stages = {s: [each for each in comparison.differences if each.stage == s] for s in _TITLES}
    longest = max(len({each.name for each in found}) for found in stages.values())
    figure = Figure(figsize=(16, 2.5 + 0.18 * min(longest, _MOST_LABELS)), layout="constrained")
    panels = figure.subplots(1, len(stages))
    for axes, (stage, found) in zip(panels, stages.items()):
        axes.set(title=_TITLES[stage], xlabel="update")
        image = _draw_stage(axes, found, comparison.first)
    figure.colorbar(image, ax=panels, label="relative difference (a dot: beyond rounding)")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)


def _draw_stage(axes: Any, found: list[Difference], first: Difference | None) -> Any:
    rows = {name: n for n, name in enumerate(dict.fromkeys(each.name for each in found))}
    columns = {at: n for n, at in enumerate(dict.fromkeys((d.update, d.phase) for d in found))}

    def place(each: Difference) -> tuple[int, int]:
        return columns[each.update, each.phase], rows[each.name]

    sizes = np.full((max(len(rows), 1), max(len(columns), 1)), np.nan)
    for each in found:
        sizes[place(each)[::-1]] = np.clip(each.size, *_SCALE)
    image = axes.imshow(
        sizes, cmap="YlOrRd", norm=LogNorm(*_SCALE), aspect="auto", interpolation="nearest"
    )
    if beyond := [place(each) for each in found if each.beyond_rounding]:
        axes.scatter(*zip(*beyond), s=min(6, 300 / len(rows)), color="black")
    labelled = list(rows)[:: -(-len(rows) // _MOST_LABELS) or 1]
    if first in found:
        assert first is not None
        axes.scatter(*place(first), s=170, facecolors="none", edgecolors="blue", linewidths=2)
        near = len(rows) / _MOST_LABELS
        labelled = [n for n in labelled if abs(rows[n] - rows[first.name]) >= near] + [first.name]
    names = [name if shown_name(name) in name else shown_name(name) for name in labelled]
    axes.set_yticks([rows[name] for name in labelled], names, fontsize=8, parse_math=False)
    steps = [f"{update}\n{phase}".strip() for update, phase in columns]
    axes.set_xticks(range(len(columns)), steps, fontsize=8, parse_math=False)
    return image
