"""A mapping's rows, parsed once, a block at a time, and dealt out to its features."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from xaccel.data import schema
from xaccel.data.converting.columns import Loaded, Numbers, Texts, numbers
from xaccel.data.converting.database import Database, InputFile, literal
from xaccel.data.converting.plan import Chunk, Column
from xaccel.errors import DataError

_BLOCK_ROWS, _BLOCK_VALUES = 100_000, 2**23
# What stands between a list's items, as Python, NumPy, JSON and MovieLens write them.
_ID_ITEM = r"""[^\[\],;|'"\s]+"""
_TEXT_ITEM = r"""[^\[\],;|'"\s](?:[^\[\],;|]*[^\[\],;|'"\s])?"""
_FLOATS = ("FLOAT", "DOUBLE", "DECIMAL")


def load(
    database: Database, scratch: Path, mapping: str, chunks: list[Chunk], columns: list[Column]
) -> dict[str, Loaded]:
    """Every feature of a mapping, by name. Their scratch files' names begin with `scratch`."""
    loaded: dict[str, Loaded] = {}
    for chunk in chunks:
        held = [column for column in columns if column.name in chunk[0][1]]
        for column in held:
            path = scratch.with_name(f"{scratch.name}_{len(loaded)}")
            kind = Texts if column.is_text else Numbers
            loaded[column.name] = kind(database, column.name, column.hotness or 1, path)
        for file, places in chunk if held else ():
            count = _read(database, file, [(c, places[c.name], loaded[c.name]) for c in held])
            for column in held:
                loaded[column.name].files.append((file, count, places[column.name]))
    first, *others = loaded.values()
    for other in others:
        if other.rows != first.rows:
            raise DataError(
                f"{other.files[0][0].path} has {other.rows} rows, but {first.files[0][0].path} has "
                f"{first.rows}. The chunks of {mapping!r} must hold the same rows."
            )
    if not first.rows:
        raise DataError(f"{first.files[0][0].path} has no rows of data.")
    return loaded


def _read(database: Database, file: InputFile, features: list[tuple[Column, int, Loaded]]) -> int:
    """Append the file's rows to each feature, which has that place in it. Return their number."""
    selected = [each for column, place, _ in features for each in _values(column, file, place)]
    named = ", ".join(f"{value} AS f{index}" for index, value in enumerate(selected))
    size, rows = min(max(_BLOCK_VALUES // len(selected), 1), _BLOCK_ROWS), 0
    print(f"Reading {file.path}", file=sys.stderr, flush=True)
    with ThreadPoolExecutor(database.threads) as pool:
        for block in database.read(file, named, size):
            arrays, appending = iter(block.columns), []
            for column, place, loaded in features:
                appending.append(pool.submit(loaded.append, list(islice(arrays, loaded.slots))))
                if not column.hotness:
                    continue
                if (long := numbers(next(arrays).combine_chunks()) > column.hotness).any():
                    value = database.describe(file, rows + int(long.argmax()), place, column.name)
                    raise DataError(
                        f"{value} has more than {column.hotness} values. Raise the feature's "
                        "max_hotness."
                    )
            for each in appending:
                each.result()
            rows += len(block)
            if sys.stderr.isatty():
                print(f"{rows:,} rows", end="\r", file=sys.stderr, flush=True)
    return rows


def _values(column: Column, file: InputFile, place: int) -> list[str]:
    """The SQL for each slot of a feature. A list's length comes after its slots."""
    value, kind = f"c{place}", file.types[place]
    blank = "'nan'" if column.channel == "label" else schema.PADDING if column.hotness else 0

    def convert(item: str, kind: str) -> str:
        return _text(item, kind) if column.is_text else f"coalesce({_number(item, kind)}, {blank})"

    if not column.hotness:
        return [convert(value, kind)]
    if kind.endswith("]"):
        kind = kind.rpartition("[")[0]
    else:
        item = literal(_TEXT_ITEM if column.is_text else _ID_ITEM)
        value, kind = f"regexp_extract_all({_text(value, kind)}, {item})", "VARCHAR"
    items = [convert(f"{value}[{slot + 1}]", kind) for slot in range(column.hotness)]
    return [*items, f"coalesce(len({value}), 0)"]


def _text(value: str, kind: str) -> str:
    if not kind.startswith(_FLOATS):
        return f"{value}::VARCHAR"
    # pandas stores ids as floats once one is missing. They are the ids that other files have.
    return rf"nullif(regexp_replace({value}::VARCHAR, '\.0+$', ''), 'nan')"


def _number(value: str, kind: str) -> str:
    if kind.endswith(("INT", "INTEGER", "FLOAT", "DOUBLE")):
        return f"{value}::DOUBLE"
    text = f"{value}::VARCHAR"
    word = f"CASE lower(trim({text})) WHEN '' THEN NULL WHEN 'true' THEN 1 WHEN 'false' THEN 0"
    other = f"{word} ELSE coalesce(try_cast(trim({text}) AS DOUBLE), 'nan') END"
    # In this order a plain number costs one cast, and a blank little more.
    return f"coalesce(try_cast({text} AS DOUBLE), CASE WHEN {value} IS NOT NULL THEN {other} END)"
