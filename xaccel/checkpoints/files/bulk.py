"""The two lists in a state that grow, with the run and with the ranks, as files of their own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from xaccel.checkpoints.files import disk, history, manifest, rank_file
from xaccel.storage import stored

_PLACES = {
    manifest.HISTORY_FILE: ("objects", stored.RUN_STATE, "history"),
    manifest.RANKS_FILE: ("ranks",),
}
Bulk = dict[str, "history.LongHistory | rank_file.PackedRanks"]


def detach(state: dict[str, Any]) -> tuple[dict[str, Any], Bulk]:
    """The state with an empty list for each that needs a file, and those by their files' names."""
    bulk: Bulk = {}
    for name, place in _PLACES.items():
        found = _get(state, place)
        if isinstance(found, (history.LongHistory, rank_file.PackedRanks)):
            bulk[name], state = found, _replaced(state, place, [])
    return state, bulk


def write(
    bulk: Bulk, partial: Path, folder: Path, writer: history.HistoryWriter | None
) -> dict[str, disk.FileDigest]:
    """Write what `detach` took into `partial`, which is about to become `folder`."""
    return {
        name: (writer or each.writer).write(each, partial, folder)
        if isinstance(each, history.LongHistory)
        else disk.create(partial / name, each.serialize())
        for name, each in bulk.items()
    }


def attach(
    state: dict[str, Any], folder: Path, listed: manifest.Manifest, rank: int | None
) -> tuple[dict[str, Any], int | None]:
    """The state with its lists read back, and the number of ranks if they have a file."""
    rank_count = None
    for name, place in _PLACES.items():
        if name not in listed.digests:
            continue
        with disk.reading(folder / manifest.NAME):
            if type(_get(state, place)) is not list:
                raise ValueError(f"its state has no place for what {name} holds")
        if name == manifest.HISTORY_FILE:
            found = history.read(folder / name, listed.digests[name])
        else:
            found, rank_count = rank_file.read(folder / name, listed.digests[name], rank)
        state = _replaced(state, place, found)
    return state, rank_count


def _get(tree: Any, place: tuple[str, ...]) -> object:
    for key in place:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _replaced(tree: dict[str, Any], place: tuple[str, ...], value: object) -> dict[str, Any]:
    key, rest = place[0], place[1:]
    return {**tree, key: _replaced(tree[key], rest, value) if rest else value}
