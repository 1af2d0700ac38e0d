"""DuckDB, set up to read local files as they are, in bounded memory. No type is ever guessed."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from xaccel.errors import DataError

_MOST_THREADS = 16
_STREAMED_ROWS = 2**17
# In the middle of a stream, DuckDB's errors arrive as Arrow's.
_FAULTS = (duckdb.InvalidInputException, duckdb.IOException, pa.ArrowException, OSError)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
# Left to guess these, DuckDB would drop rows that look like titles or comments.
_CSV = "comment='', skip=0, hive_partitioning=false"


@dataclass(frozen=True)
class InputFile:
    """A CSV or Parquet file.

    Attributes:
        names: the columns' names, or in a CSV file without a header, the first row.
        types: DuckDB's name for each column's type.
        reader: the SQL that reads it, with the columns named `c0`, `c1` and so on.
        first_row: the number by which a message calls its first row of data.
    """

    path: Path
    names: tuple[str, ...]
    types: tuple[str, ...]
    reader: str
    first_row: int


def literal(text: object) -> str:
    """Text, such as a file's name, for use in SQL. Columns' names never get there."""
    return "'" + str(text).replace("'", "''") + "'"


@contextlib.contextmanager
def connect(folder: Path) -> Iterator[Database]:
    """A database that spills into `folder`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MOST_THREADS)
    settings: dict[str, Any] = {
        # Or else the allocator keeps hundreds of megabytes that a large vocabulary has freed.
        "allocator_bulk_deallocation_flush_threshold": "32MiB",
        "allocator_flush_threshold": "32MiB",
        "arrow_large_buffer_size": True,  # A block's text may pass 2 GB.
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        # Every join looks rows up in a vocabulary. These would reverse it, or test rows twice.
        "disabled_optimizers": "join_order,build_side_probe_side,join_filter_pushdown",
        "preserve_insertion_order": True,
        "temp_directory": str(folder / ".spilled"),
        "threads": threads,
    }
    try:
        with duckdb.connect(config=settings) as connection:
            yield Database(connection, threads)
    except (duckdb.Error, pa.ArrowException, RuntimeError) as error:
        if "interrupted" in str(error).lower():  # That is how DuckDB reports Ctrl-C.
            raise KeyboardInterrupt from None
        raise DataError(f"DuckDB failed while working in {folder}: {_cause(error)}") from None


class Database:
    """Each thread has a connection of its own, and so its own temporary tables."""

    def __init__(self, connection: Any, threads: int) -> None:
        self._connection, self.threads = connection, threads
        self._cursors: dict[threading.Thread, Any] = {}
        self._stopped = False
        self.limit_memory(columns=0)

    def limit_memory(self, columns: int) -> None:
        """Each thread holds some rows of every column that it reads. The rest spills to disk."""
        self.execute(f"SET memory_limit = '{256 + self.threads * (96 + columns)}MiB'")

    def execute(self, query: str, **tables: Any) -> Any:
        """The query may name these Arrow `tables`."""
        return self._cursor(tables).execute(query)

    def stream(self, query: str, **tables: Any) -> Iterator[Any]:
        """Its result as Arrow's record batches. Read them all before the thread's next query."""
        yield from self._cursor(tables).sql(query).arrow(_STREAMED_ROWS)

    def read(self, file: InputFile, selected: str, size: int) -> Iterator[Any]:
        """The file's rows in order, as Arrow tables of about `size`."""
        names = file.names if file.first_row > 1 else ()
        with self.reading(file.path, names), self._connect() as busy:
            batches = []
            for batch in busy.sql(f"SELECT {selected} FROM {file.reader}").arrow(size):
                batches.append(batch)
                if sum(map(len, batches)) >= size:
                    yield pa.Table.from_batches(batches)
                    batches = []
            if any(map(len, batches)):
                yield pa.Table.from_batches(batches)

    def describe(self, file: InputFile, row: int, place: int, name: str) -> str:
        """The file, row and column of a value, and the value as it was written."""
        (text,) = self.row(f"SELECT c{place}::VARCHAR FROM {file.reader} LIMIT 1 OFFSET {row}")
        shown = f"{text!r:.80}" if text and text.strip() else "a blank"
        return f"{file.path}, row {file.first_row + row}, column {name!r}: {shown}"

    @contextlib.contextmanager
    def overlapping(self, jobs: Iterable[Callable[[], Any]]) -> Iterator[Iterator[Any]]:
        """The jobs' results, in order. Two run at once, so DuckDB works while the other writes."""
        with ThreadPoolExecutor(2) as pool:
            try:
                yield pool.map(lambda job: job(), jobs)
            except BaseException:  # After an error or Ctrl-C, do not wait for a long job to end.
                self._stopped = True
                for cursor in list(self._cursors.values()):
                    cursor.interrupt()
                raise

    def _cursor(self, tables: dict[str, Any]) -> Any:
        if self._stopped:
            raise CancelledError
        thread = threading.current_thread()
        if thread not in self._cursors:
            self._cursors[thread] = self._connect()
        for name, table in tables.items():
            self._cursors[thread].register(name, table)
        return self._cursors[thread]

    def _connect(self) -> Any:
        cursor = self._connection.cursor()
        cursor.execute("SET enable_progress_bar = false")
        return cursor

    def row(self, query: str, **tables: Any) -> Any:
        return next(iter(self.execute(query, **tables).fetchall()), None)

    def open(self, path: Path, *, header: bool) -> InputFile:
        try:
            if path.exists() and not path.is_file():  # A pipe could be read only once.
                raise DataError(f"{path} is not a regular file. Name each file, compressed or not.")
            with path.open("rb") as file:
                start = file.read(4)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        # Being absolute, it is no URL, and being escaped, no pattern.
        name = literal(glob.escape(str(path.absolute())))
        if self.execute(f"FROM glob({name})").fetchall() != [(str(path.absolute()),)]:
            raise DataError(f"DuckDB would take {path} for a pattern. Rename it.")
        with self.reading(path, ()):
            if start == b"PAR1":
                return self._open_parquet(path, name)
            kinds = (kind for magic, kind in _COMPRESSIONS.items() if start.startswith(magic))
            options = f"{name}, compression='{next(kinds, 'none')}', {_CSV}"
            return self._open_csv(path, options, header)

    @contextlib.contextmanager
    def reading(self, path: Path, names: tuple[str, ...]) -> Iterator[None]:
        """Report a file that DuckDB cannot parse by its row and column."""
        try:
            yield
        except _FAULTS as error:
            line = re.search(r"Error on Line: (\d+)", str(error))
            place = f"{path}, row {line[1]}" if line else str(path)
            counts = re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", str(error))
            if not line and (row := _other_line_ending(path)):
                raise DataError(
                    f"{path}, row {row}: its line ending differs from the rows' before it. Give "
                    "them one kind, as dos2unix does."
                ) from None
            if not counts:
                remedy = "It must be whole, and be Parquet or UTF-8 text with paired quotes."
                raise DataError(f"{place}: {_cause(error)} {remedy}") from None
            expected, found = map(int, counts.groups())
            column = min(expected, found) + 1
            shown = repr(names[found]) if found < len(names) else column
            raise DataError(
                f"{place}, column {shown}: the row has {'fewer' if found < expected else 'more'} "
                f"fields than the file's {expected} columns. Remove titles and notes, and put "
                "quotes around a value that holds the separator."
            ) from None

    def _open_parquet(self, path: Path, name: str) -> InputFile:
        reader = f"read_parquet({name}, hive_partitioning=false)"
        names, types, *_ = zip(*self.execute(f"DESCRIBE FROM {reader}").fetchall())
        aliases = ", ".join(f"c{place}" for place in range(len(names)))
        return InputFile(path, names, types, f"{reader} AS file({aliases})", 1)

    def _open_csv(self, path: Path, options: str, header: bool) -> InputFile:
        if not path.stat().st_size:
            raise DataError(f"{path} is empty.")
        reader, first = self._sniff(options, '"')
        if len(first) == 1:  # One stray quote makes DuckDB doubt the separator. Find it without.
            other, row = self._sniff(options, "")
            if any(row[1:]):
                reader, first = other, row
        names = tuple((name or "").strip() for name in first)
        reader = f"read_csv({reader}, header={header}, strict_mode=true)"
        return InputFile(path, names, ("VARCHAR",) * len(names), reader, 1 + header)

    def _sniff(self, options: str, quote: str) -> tuple[str, tuple[Any, ...]]:
        """The options with the separator and the columns that DuckDB finds, and the first row."""
        # Faulty rows must not sway that choice. They are reported when the file is read.
        separator, found = self.row(
            f"SELECT Delimiter, Columns FROM sniff_csv({options}, quote='{quote}', "
            f"escape='{quote}', header=false, all_varchar=true, ignore_errors=true)"
        )
        columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(found)))
        options += f""", quote='"', escape='"', delim={literal(separator)}"""
        options += f", auto_detect=false, columns={{{columns}}}"
        first = self.row(
            f"FROM read_csv({options}, header=false, parallel=false, null_padding=true, "
            "strict_mode=false) LIMIT 1"
        )
        return options, first or (None,) * len(found)


def _other_line_ending(path: Path) -> int | None:
    """DuckDB refuses text with both kinds, and says neither that nor where."""
    with path.open("rb") as file:
        first = file.readline()
        if first.startswith((b"PAR1", *_COMPRESSIONS)) or b"\0" in first:
            return None
        for row, line in enumerate(file, 2):
            if line.endswith(b"\n") and line.endswith(b"\r\n") != first.endswith(b"\r\n"):
                return row
    return None


def _cause(error: Exception) -> str:
    text = re.split(r"Possible|The search space|\nLINE \d|\n +file ?=", str(error))[0]
    text = re.sub(r"^.*?Error on Line: \d+", "", text)
    lines = [line.strip()[:300].rstrip(".") for line in text.split("\n") if line.strip()]
    return ". ".join(lines[:4]) + "."
