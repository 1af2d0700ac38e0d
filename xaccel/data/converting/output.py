"""Carry out a plan: write each feature's files in a scratch folder, and then the spec."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from xaccel.data import schema
from xaccel.data.converting import destination, rows
from xaccel.data.converting.columns import Numbers
from xaccel.data.converting.database import Database, connect
from xaccel.data.converting.plan import Column, Plan
from xaccel.data.converting.vocabulary import Vocabulary
from xaccel.data.spec import FeatureSpec, id_dtype
from xaccel.data.staging import writing
from xaccel.data.writer import BLOCK_VALUES, stored
from xaccel.errors import ConfigError, DataError

Array = Any
_ROWS, _VOCABULARY = ".rows", "vocabulary"
_EXACT = 2**53  # Numbers pass through float64, which holds every whole number below this.


@dataclass(frozen=True)
class Options:
    buckets: int | None = None
    min_count: int = 1
    log1p: bool = False


def convert(out: Path, make_plan: Callable[[Database], Plan], options: Options) -> FeatureSpec:
    """Write a dataset into `out`. It replaces nothing, and its spec is the last file to arrive."""
    destination.require_free(out, [destination.SPEC])
    with writing(out), destination.scratch(out) as scratch:
        with connect(scratch) as database:
            plan = make_plan(database)
            folders = list(plan.mappings)
            has_text = any(column.is_text for column in plan.columns)
            if (options.buckets or options.min_count > 1) and not has_text:
                raise ConfigError(
                    "--hash and --min-count are for categorical columns of text, and there is "
                    "none. In a spec, those are the ones without a cardinality."
                )
            if has_text and not options.buckets:
                folders.append(_VOCABULARY)
            destination.require_free(out, folders)
            document = _Conversion(database, plan, options, scratch).run()
        schema.parse(document, out)
        text = yaml.safe_dump(document, encoding="utf-8", allow_unicode=True, sort_keys=False)
        destination.publish(out, scratch, folders, text)
    return FeatureSpec.from_yaml(out / destination.SPEC)


class _Conversion:
    def __init__(self, database: Database, plan: Plan, options: Options, folder: Path) -> None:
        self._database, self._plan, self._options, self._folder = database, plan, options, folder
        self._loaded: dict[str, dict[str, Any]] = {}  # `Texts` or `Numbers`, by mapping and name.
        self._features: dict[str, dict[str, Any]] = {column.name: {} for column in plan.columns}
        self._files: dict[str, list[str]] = {}
        self._vocabularies: dict[str, str] = {}

    def run(self) -> dict[str, Any]:
        """Write the files, and return their spec."""
        plan = self._plan
        self._database.limit_memory(sum(column.hotness or 1 for column in plan.columns))
        (self._folder / _ROWS).mkdir()
        for index, (mapping, chunks) in enumerate(plan.mappings.items()):
            (self._folder / mapping).mkdir(parents=True)
            self._loaded[mapping] = rows.load(
                self._database, self._folder / _ROWS / f"rows{index}", mapping, chunks, plan.columns
            )
        jobs = list(self._jobs())
        with self._database.overlapping(jobs) as summaries:
            for index, (file, summary) in enumerate(zip(self._files, summaries), 1):
                for mapping in self._loaded:  # Here, so that no job waits for the disk.
                    with (self._folder / mapping / file).open("ab") as written:
                        os.fsync(written.fileno())
                print(f"[{index}/{len(jobs)}] {summary}", file=sys.stderr, flush=True)
        return self._document()

    def _jobs(self) -> Iterator[Callable[[], str]]:
        """One for each file. They end in any order, so the spec's order is settled here."""
        for channel in ("label", "numerical"):
            by_dtype: dict[np.dtype[Any], list[Column]] = {}
            for column in self._in(channel):
                by_dtype.setdefault(self._dtype_of_numbers(column), []).append(column)
            for dtype, columns in by_dtype.items():
                file = f"{channel}_{dtype.name}.bin" if len(by_dtype) > 1 else f"{channel}.bin"
                self._files[file] = [column.name for column in columns]
                yield functools.partial(self._write_numbers, file, columns, dtype)
        for index, column in enumerate([*self._in("categorical"), *self._in(schema.MULTIHOT)]):
            self._files[f"cat_{index}.bin"] = [column.name]
            if column.is_text and not self._options.buckets:
                self._vocabularies[column.name] = f"{_VOCABULARY}/cat_{index}.csv"
            yield functools.partial(self._write_ids, f"cat_{index}.bin", column)

    def _in(self, channel: str) -> list[Column]:
        return [column for column in self._plan.columns if column.channel == channel]

    def _of(self, column: Column) -> dict[str, Any]:
        return {mapping: loaded[column.name] for mapping, loaded in self._loaded.items()}

    def _blocks(self, column: Column) -> Iterator[Array]:
        """A feature's numbers in every mapping."""
        for loaded in self._of(column).values():
            yield from loaded.blocks(max(1, BLOCK_VALUES // loaded.slots))

    def _dtype_of_numbers(self, column: Column) -> np.dtype[Any]:
        if column.dtype is not None:
            return column.dtype
        binary = (((block == 0) | (block == 1)).all() for block in self._blocks(column))
        return np.dtype("bool" if column.channel == "label" and all(binary) else "<f4")

    def _write_numbers(self, file: str, columns: list[Column], dtype: np.dtype[Any]) -> str:
        size = max(1, BLOCK_VALUES // len(columns))
        for mapping, loaded in self._loaded.items():
            parts = [self._numbers(loaded[each.name], each, dtype, None, size) for each in columns]
            self._write(mapping, file, map(np.hstack, zip(*parts)))
        self._features.update({column.name: {"dtype": dtype.name} for column in columns})
        return f"{file}: {dtype.name}."

    def _numbers(
        self, loaded: Numbers, column: Column, dtype: Any, cardinality: int | None, size: int
    ) -> Iterator[Array]:
        for start, table in zip(itertools.count(0, size), loaded.blocks(size)):
            if self._options.log1p and column.channel == "numerical":
                table[(table < 0) & np.isfinite(table)] = 0
                with np.errstate(invalid="ignore"):
                    np.log1p(table, out=table)
            if dtype.kind in "iu" and (inexact := (np.abs(table) >= _EXACT).any(axis=1)).any():
                raise DataError(f"{loaded.describe(start + int(inexact.argmax()))} is too large.")

            def describe(row: int, start: int = start) -> str:
                return loaded.describe(start + row)

            yield stored(table, dtype, cardinality, describe, padded=bool(column.hotness))

    def _write_ids(self, file: str, column: Column) -> str:
        feature, options, vocabulary = self._of(column), self._options, None
        if column.is_text:
            vocabulary = Vocabulary(
                self._database, feature["train"], options.min_count, options.buckets
            )
            cardinality = vocabulary.cardinality
            if not options.buckets:
                vocabulary.save(self._folder / self._vocabularies[column.name])
        else:
            largest = (ids.max(initial=0, where=ids <= _EXACT) for ids in self._blocks(column))
            cardinality = column.cardinality or int(max(largest)) + 1
        dtype = np.dtype(id_dtype(cardinality)) if column.dtype is None else column.dtype
        if cardinality - 1 > np.iinfo(dtype).max:
            raise DataError(
                f"{column.name!r} has {cardinality} ids. Widen its dtype, {dtype.name}."
            )
        shares = []
        for mapping, loaded in feature.items():
            if vocabulary:
                blocks = vocabulary.ids(loaded, bool(column.hotness), dtype)
            else:
                size = max(1, BLOCK_VALUES // loaded.slots)
                blocks = self._numbers(loaded, column, dtype, cardinality, size)
            zeros = self._write(mapping, file, blocks)
            shares.append(f"{zeros:.1%} of {mapping}")
        self._features[column.name] = {"dtype": dtype.name, "cardinality": cardinality}
        if column.hotness:
            self._features[column.name]["max_hotness"] = column.hotness
        return f"{column.name}: {cardinality:,} ids. Id 0 is {', '.join(shares)}."

    def _write(self, mapping: str, file: str, blocks: Iterable[Array]) -> float:
        """Return the share of the values that are 0."""
        values = others = 0
        with (self._folder / mapping / file).open("xb") as output:
            for block in blocks:
                output.write(block)
                values, others = values + block.size, others + int(np.count_nonzero(block))
        return 1 - others / values

    def _document(self) -> dict[str, Any]:
        options, metadata = self._options, self._plan.metadata
        how = {"hash": options.buckets, "log1p": options.log1p, "vocabulary": self._vocabularies}
        if isinstance(metadata, dict):
            metadata = {**metadata, **{key: value for key, value in how.items() if value}}
        channels = {name: [column.name for column in self._in(name)] for name in schema.CHANNELS}
        return {
            "channel_spec": {name: names for name, names in channels.items() if names},
            "feature_spec": self._features,
            "metadata": metadata,
            "source_spec": {
                mapping: [
                    {
                        "type": "split_binary",
                        "features": list(names),
                        "files": [f"{mapping}/{file}"],
                    }
                    for file, names in self._files.items()
                ]
                for mapping in self._loaded
            },
        }
