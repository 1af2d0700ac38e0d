"""What a record holds, and its file: gzip around one line of JSON and a safetensors file."""

from __future__ import annotations

import gzip
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xaccel.contract.recording import FILE
from xaccel.contract.types import Array, Settings, State
from xaccel.errors import DataError
from xaccel.storage.codec import pack, unpack_record

VERSION = 1

Rows = dict[str, Array]
"""A row of statistics for each name. All have one length."""
_TABLES = ("data", "output_counts", "output_moments", "gradients", "changes", "weights")


@dataclass(frozen=True)
class Step:
    """One step of the optimizers: an update, or one of its phases.

    Attributes:
        update: `runner.updates` after it.
        skipped: the updates that overflowed since the step before.
        batches: each batch's rows and a checksum of its values, over all ranks.
        drew_random: whether a random generator moved, although dropout was off.
        batch_norms: the modules that normalised over the batch.
        data: by part of the batch. See `batches.py`.
        output_counts: by module, in the order of the forward pass. See `outputs.py`.
        sources: for each of those, the module whose output it was given, if any.
        gradients: by parameter, in the order of the backward pass. See `sketches.py`.
        changes: the sketch of the step times the gradient's size, and the norm of the weights times
            that size. Where the gradient is mere rounding, Adam's step is arbitrary.
        weights: after the step.
        groups: each parameter group's optimizer and settings, with its `keys`.
    """

    update: int
    phase: str
    skipped: int
    loss: float
    batches: list[list[float]]
    drew_random: bool
    batch_norms: list[str]
    data: Rows
    output_counts: Rows
    output_moments: Rows
    sources: list[str | None]
    gradients: Rows
    changes: Rows
    weights: Rows
    groups: list[Settings]

    @property
    def samples(self) -> int:
        return int(sum(rows for rows, _ in self.batches))


@dataclass(frozen=True)
class Record:
    """The recorded updates of one run.

    Attributes:
        run: where it ran, in words.
        precision: the lowest that it computed in.
        weights_precision: the lowest that it kept weights in.
        start: `runner.updates` before the first step.
        shapes: of the weights and the buffers.
        weights: their sketches at the start.
    """

    run: str
    precision: str
    weights_precision: str
    start: int
    shapes: dict[str, list[int]]
    weights: Rows
    steps: list[Step]


def write(folder: Path, record: Record) -> None:
    """Replace the record's file atomically, so that a killed run leaves its updates so far."""
    steps = [
        {**vars(step), **{table: stack_rows(vars(step)[table]) for table in _TABLES}}
        for step in record.steps
    ]
    fields = {**vars(record), "weights": stack_rows(record.weights), "steps": steps}
    partial = folder / f"{FILE}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(gzip.compress(pack({"version": VERSION, **fields}), 6))
        partial.replace(folder / FILE)
    except OSError as error:
        raise DataError(f"Cannot write a record in {folder}: {error}. Name another.") from error


def read(folder: Path) -> Record:
    """Read the record in `folder`, which may also be the record's file itself."""
    path = folder if folder.is_file() else folder / FILE
    try:
        fields = unpack_record(gzip.decompress(path.read_bytes()))
        if (version := fields.pop("version")) != VERSION:
            raise DataError(f"{path} is of version {version}. Read it with a newer xaccel.")
        steps = [
            Step(**{**step, **{table: _by_name(step[table]) for table in _TABLES}})
            for step in fields["steps"]
        ]
        return Record(**{**fields, "weights": _by_name(fields["weights"]), "steps": steps})
    except FileNotFoundError:
        raise DataError(
            f"{folder} holds no record. Make one with `xaccel run --record DIR SCRIPT`."
        ) from None
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError, LookupError, TypeError) as error:
        raise DataError(f"{path} is damaged: {error}. Copy it, or record it, again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def stack_rows(rows: Rows) -> State:
    """The names, and their rows as one matrix."""
    return list(rows), np.array(list(rows.values()))


def _by_name(stacked: State) -> Rows:
    names, matrix = stacked
    return dict(zip(names, matrix.astype(np.float64)))
