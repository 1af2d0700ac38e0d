"""Random data for any feature spec, with labels that a model can learn."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from xaccel import arguments
from xaccel.data.spec import FeatureSpec, as_spec
from xaccel.data.writer import block_rows, write_split_binary

if TYPE_CHECKING:
    from xaccel.data.dataset import Batch


def write_synthetic(
    spec: FeatureSpec | str | os.PathLike[str],
    mapping: str,
    rows: int,
    *,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Fill one mapping of `spec` with `rows` random rows, a few megabytes at a time.

    Labels are 0 or 1, drawn from a logistic model of all the features. `seed` fixes that model,
    so mappings written with one seed hold different rows of the same problem.
    """
    spec = as_spec(spec)
    rows, seed = arguments.whole("rows", rows), arguments.whole("seed", seed, least=0)
    write_split_binary(spec, mapping, _chunks(spec, str(mapping), rows, seed), overwrite=overwrite)


def _chunks(spec: FeatureSpec, mapping: str, rows: int, seed: int) -> Iterator[Batch]:
    n, k = len(spec.numerical), len(spec.categorical)
    model = np.random.default_rng(seed)
    weights = model.choice([-1.0, 1.0], n)
    # A wave over the ids gives each category its own effect, without a table to hold them.
    frequencies, phases = model.uniform(1, 3, k), model.uniform(0, 2 * np.pi, k)
    largest = np.array([count - 1 for count in spec.cardinalities.values()], np.int64)
    whole = [spec.dtypes[name].kind != "f" for name in spec.numerical]

    random = np.random.default_rng([seed, 1, *mapping.encode()])
    step = block_rows(spec)
    for start in range(0, rows, step):
        count = min(step, rows - start)
        normal = random.standard_normal((count, n))
        numerical = np.where(whole, normal > 0, normal)
        # As in click logs, low ids are common and most ids are rare.
        ids = np.expm1(random.random((count, k)) * np.log(largest + 2.0))
        categorical = np.minimum(ids.astype(np.int64), largest)
        effects = normal @ weights + 2**0.5 * np.sin(categorical * frequencies + phases).sum(axis=1)
        label = 3 * effects / max(1, n + k) ** 0.5 > random.logistic(size=count)
        yield numerical, categorical, label if spec.label else None
