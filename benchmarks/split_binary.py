"""Split binary files of Criteo's shape through the loader, against a pread for each file."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from timing import Row, race, ratios, stopwatch

from xaccel import data

ROWS = 2**20
# Criteo's terabyte click logs, keeping the ids that occur 15 times or more.
CARDINALITIES = """
    7912889 33823 17139 7339 20046 4 7105 1382 63 5554114 582469 245828 11 2209 10667 104 4 968 15
    8165896 2675940 7156453 302516 12022 97 35
"""


def by_pread(backend: Any, files: list[tuple[int, Any, int]], batch: int) -> None:
    for start in range(0, ROWS, batch):
        parts = []
        for descriptor, dtype, width in files:
            row = width * dtype.itemsize
            raw = os.pread(descriptor, batch * row, start * row)
            parts.append(torch.frombuffer(raw, dtype=dtype).view(-1, width))
        numerical, label, *categorical = (part.to(backend.device) for part in parts)
        numerical, label.float(), torch.cat([part.long() for part in categorical], dim=1)


def rows(backend: Any, rounds: int) -> Iterator[Row]:
    warnings.filterwarnings("ignore", "The given buffer is not writable")  # A copy would be unfair.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        spec = data.FeatureSpec.create(
            Path(folder, "spec.yaml"),
            numerical=13,
            numerical_dtype="float16",
            categorical=[int(count) for count in CARDINALITIES.split()],
        )
        data.write_synthetic(spec, "train", ROWS)
        sources = {source.features[0]: source for source in spec.sources["train"]}
        files = [
            (
                stack.enter_context(sources[name].path.open("rb")).fileno(),
                getattr(torch, spec.dtypes[name].name),
                len(sources[name].features),
            )
            for name in (spec.numerical[0], str(spec.label), *spec.categorical)
        ]
        for batch in (2048, 65536):
            loader = backend.loader(data.SplitBinaryDataset(spec, "train"), batch_size=batch)
            rivals = {
                "xaccel": stopwatch(functools.partial(collections.deque, loader, 0)),
                "pread": stopwatch(functools.partial(by_pread, backend, files, batch)),
            }
            times = race(rivals, max(3, rounds // 2))
            found = ratios(times["pread"], times["xaccel"])
            yield Row(f"Split binary, batch {batch:,}", "`pread` and `torch.cat`", found, 4)
