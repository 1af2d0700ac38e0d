"""The train and test loaders of a feature spec, in one call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xaccel import arguments
from xaccel.data.dataset import SplitBinaryDataset
from xaccel.data.spec import FeatureSpec, as_spec

if TYPE_CHECKING:
    from xaccel.backend import Backend
    from xaccel.loading import Loader


def loaders(
    backend: Backend,
    spec: FeatureSpec | str | os.PathLike[str],
    *,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    shuffle: bool | str = "batches",
    seed: int | None = None,
    drop_last: bool = False,
    shard: bool = True,
    numerical: bool = True,
    categorical: Sequence[str] | None = None,
    workers: int = 0,
    prefetch: int = 2,
    train: str = "train",
    test: str = "test",
) -> tuple[Loader, Loader]:
    """Return the loaders of the mappings `train` and `test`.

    `shuffle`, `seed` and `drop_last` apply to training; the test rows come whole and in order.
    With `shard=False` every rank reads every row, but only the categorical features
    `spec.categorical_for(backend.rank, backend.world_size)`, or those it names in `categorical`.

    >>> train, test = xaccel.data.loaders(backend, "clicks/spec.yaml", global_batch_size=2048)
    """
    spec = as_spec(spec)
    if not arguments.flag("shard", shard) and categorical is None:
        categorical = spec.categorical_for(backend.rank, backend.world_size)
    train_set = SplitBinaryDataset(spec, train, numerical=numerical, categorical=categorical)
    test_set = SplitBinaryDataset(
        spec, test, numerical=numerical, categorical=train_set.categorical
    )
    common: dict[str, Any] = {
        "batch_size": batch_size,
        "global_batch_size": global_batch_size,
        "shard": shard,
        "workers": workers,
        "prefetch": prefetch,
    }
    return (
        backend.loader(train_set, shuffle=shuffle, seed=seed, drop_last=drop_last, **common),
        backend.loader(test_set, **common),
    )
