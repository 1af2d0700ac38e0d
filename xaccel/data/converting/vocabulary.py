"""The ids of a feature's values. They depend on the data alone, not on DuckDB or the machine."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xaccel.data import schema
from xaccel.data.converting.columns import Texts, numbers
from xaccel.data.converting.database import Database, literal

# An accent may be a character of its own, as on macOS.
_ENTRIES = "(SELECT place, nfc_normalize(trim(value)) AS value, count FROM entries) AS seen"


class Vocabulary:
    """From 1 up, the commonest value first, or with `buckets`, by hash.

    It lasts until its thread makes the next one.
    """

    def __init__(
        self, database: Database, train: Texts, min_count: int, buckets: int | None
    ) -> None:
        self._database, self._buckets = database, buckets
        self.cardinality: int = buckets or self._count(train, min_count) + 1

    def _count(self, train: Texts, min_count: int) -> int:
        (size,) = self._database.row(
            "CREATE OR REPLACE TEMPORARY TABLE counts AS "
            f"SELECT value, sum(count)::BIGINT AS total FROM {_ENTRIES} GROUP BY value "
            f"HAVING value <> '' AND total >= {min_count} ORDER BY total DESC, value",
            entries=train.read_entries(),
        )
        return int(size)

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        entries = "SELECT rowid + 1 AS id, value, total AS count FROM counts"
        self._database.execute(f"COPY ({entries}) TO {literal(path)} (HEADER)")

    def ids(self, texts: Texts, multihot: bool, dtype: np.dtype[Any]) -> Iterator[Any]:
        """Blocks of rows, in order."""
        if self._buckets:  # DuckDB's own `hash` changes between its versions.
            bucket = f"1 + ('0x' || left(md5(value), 15))::BIGINT % {self._buckets - 1}"
            source, found = _ENTRIES, f"if(value = '', 0, {bucket})"
        else:
            source = f"{_ENTRIES} LEFT JOIN counts USING (value)"
            found = "coalesce(counts.rowid + 1, 0)"
        blank = schema.PADDING if multihot else 0
        query = f"SELECT place, if(seen.value IS NULL, {blank}, {found}) FROM {source}"
        # On disk, since there may be about as many entries as rows.
        path = texts.path.with_suffix(".ids")
        path.write_bytes(np.zeros(texts.entries, dtype).data)  # Later, a full disk would be SIGBUS.
        ids: Any = np.memmap(path, dtype)
        for block in self._database.stream(query, entries=texts.read_entries()):
            places, values = map(numbers, block.columns)
            ids[places] = values  # A join keeps no order.
        return texts.blocks(np.asarray(ids))
