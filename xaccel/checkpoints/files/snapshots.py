"""One checkpoint: a snapshot, written to a folder and read back."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xaccel.checkpoints.files import bulk, commits, disk, manifest, shards
from xaccel.checkpoints.files.history import HistoryWriter
from xaccel.checkpoints.files.staging import Staging
from xaccel.errors import CheckpointError, DivergedError
from xaccel.storage import codec, tensor_files, trees
from xaccel.storage.slices import HostSlice
from xaccel.storage.strict_json import expect
from xaccel.storage.tensors import HostTensor


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a checkpoint holds: each model's tensors, and a tree of all other state.

    `trained` names, as (model, key), the tensors that must be finite. It is not stored. Buffers
    do not belong in it, since an attention mask may rightly hold -inf. `finite` has the
    tensors in `state` that must be, by the words that name them in an error.

    `rank_count` is set if `read` took the ranks' states from a file of their own. It says how many
    were saved, since the state's `ranks` may then hold only one. `read_from` is the folder that
    `read` was given.

    A snapshot that is to be written has a `shard_count` if it holds slices. That many ranks each
    write theirs to `staging`.
    """

    models: dict[str, dict[str, HostTensor]]
    state: dict[str, Any]
    trained: frozenset[tuple[str, str]] = frozenset()
    finite: dict[str, HostTensor] = field(default_factory=dict)
    rank_count: int | None = None
    shard_count: int = 0
    staging: Staging | None = None
    read_from: Path | None = None

    @property
    def world_size(self) -> int:
        """How many ranks saved it."""
        return self.rank_count or len(self.state["ranks"])

    def slices(self) -> dict[str, HostSlice]:
        optimizers = self.state.get("optimizers", {}) if self.shard_count else {}
        return shards.find_slices({**self.models, **optimizers})


def write_shard(snapshot: Snapshot, number: int) -> None:
    """Write one rank's slices. Rank 0's `write` waits for them all."""
    assert snapshot.staging is not None
    _check_models(snapshot, snapshot.staging.folder.parent, slices=True)
    snapshot.staging.write(number, snapshot.slices())


def write(
    directory: str | os.PathLike[str], snapshot: Snapshot, history: HistoryWriter | None = None
) -> None:
    """Commit `snapshot` whole to a new folder, an empty one, or one that holds a checkpoint."""
    folder = Path(os.path.realpath(directory))
    _check_models(snapshot, folder, slices=False)
    tensors: dict[str, HostTensor] = {}
    plain, long_lists = bulk.detach(dict(snapshot.state))
    slices = snapshot.slices()
    names = {id(each): codec.Sharded(name) for name, each in slices.items()}
    if slices:
        plain["optimizers"] = trees.map_tensors(plain["optimizers"], lambda t: names.get(id(t), t))
    state = codec.encode(plain, tensors)
    models = _model_files(list(snapshot.models))
    contents = {
        file: {key: each for key, each in snapshot.models[name].items() if id(each) not in names}
        for name, file in models.items()
    }
    contents[manifest.STATE_FILE] = tensors
    try:
        commits.make_folders(folder.parent)
        with commits.claimed(folder):
            _check_replaceable(folder)
            with commits.replacing(folder) as partial:
                digests = {
                    file: disk.create(partial / file, tensor_files.serialize(content))
                    for file, content in contents.items()
                }
                digests.update(bulk.write(long_lists, partial, folder, history))
                digests.update(snapshot.staging.move_into(partial) if snapshot.staging else {})
                sharded = shards.describe(slices, snapshot.models)
                manifest.save(partial, manifest.Manifest(digests, models, state, sharded))
                _check_replaceable(folder)  # a file may have been put there during a long save
    except OSError as error:
        raise CheckpointError(
            f"Cannot save to {folder}: {error}. Earlier checkpoints are intact. Check the path, "
            "its permissions and the free space."
        ) from error
    except ValueError as error:
        raise CheckpointError(
            f"Cannot save to {folder}: {error}. Keep bulky state in arrays, not in lists."
        ) from error


def read(
    directory: str | os.PathLike[str],
    rank: int | None = None,
    *,
    readers: int = 1,
    lazily: bool = False,
) -> Snapshot:
    """Return the snapshot in a folder, once every byte of it has been checked.

    With `rank`, of the states in a file of ranks it holds only the one that falls to that rank.
    Sharded tensors, and `lazily` all of them, stay on the disk until their rows are asked for.
    The `readers` then each check a share of those files, and must compare their outcomes.
    """
    asked = Path(directory)
    with disk.reading(asked):
        folder = commits.current(asked)
        if not folder.is_dir():
            raise CheckpointError(f"There is no checkpoint folder at {asked}. Check the path.")
    if folder != asked:
        logging.getLogger("xaccel").warning(
            "The last save to %s did not finish, so the one before it is read.", asked
        )
    listed = manifest.load(folder)
    names = [*listed.models.values(), manifest.STATE_FILE]
    sharded, mine = shards.Shards(folder, listed), slice((rank or 0) % readers, None, readers)
    sharded.verify(range(sharded.count)[mine])
    for name in names[mine] if lazily else ():
        disk.verify(folder / name, listed.digests[name])
    tensors = {
        name: disk.open_lazily(folder / name)
        if lazily
        else disk.load(folder / name, listed.digests[name])
        for name in names
    }
    with disk.reading(folder / manifest.NAME):
        state = codec.decode(listed.state, {**sharded.tensors, **tensors[manifest.STATE_FILE]})
        state = expect(state, dict, "'state'")
    state, rank_count = bulk.attach(state, folder, listed, rank)
    models = {
        name: {**sharded.models.get(name, {}), **tensors[file]}
        for name, file in listed.models.items()
    }
    return Snapshot(models, state, rank_count=rank_count, read_from=asked)


def is_checkpoint(directory: str | os.PathLike[str]) -> bool:
    """Return whether the folder has an xaccel manifest. Only `read` tells whether it is intact."""
    try:
        return manifest.is_ours(commits.current(Path(directory)))
    except OSError:
        return False


def is_absent(directory: str | os.PathLike[str]) -> bool:
    """Return whether nothing is there: no file, and no save that a kill set aside."""
    with disk.reading(Path(directory)):
        return commits.is_vacant(commits.current(Path(directory)))


def reason_to_keep(folder: Path) -> str | None:
    """Return why `folder` is not ours to delete, or None if we wrote everything in it."""
    if folder.is_symlink() or not manifest.is_ours(folder):
        return "it is not an xaccel checkpoint"
    names = set(os.listdir(folder)) - {manifest.NAME}
    try:
        ours = set(manifest.load(folder).digests)
    except manifest.NewerFormatError:
        return "a newer release of xaccel wrote it"
    except CheckpointError:
        ours = set(filter(manifest.is_our_file, names))
    others = sorted(name for name in names if name not in ours or (folder / name).is_dir())
    return f"it holds files that xaccel did not write ({', '.join(others)})" if others else None


def _check_replaceable(folder: Path) -> None:
    reason = None if commits.is_vacant(folder) else reason_to_keep(folder)
    if reason:
        raise CheckpointError(f"Will not replace {folder}: {reason}. Save to another folder.")
    if folder.exists() and (os.path.ismount(folder) or folder.samefile(os.curdir)):
        raise CheckpointError(
            f"Cannot save to {folder}: a save replaces the whole folder, and this one is the "
            f"working directory or a mount point. Save to {folder / 'checkpoint'} instead."
        )


def _check_models(snapshot: Snapshot, folder: Path, *, slices: bool) -> None:
    """Of the values, check either the `slices` or the rest."""
    for name, tensors in snapshot.models.items():
        if not isinstance(name, str):
            raise CheckpointError(f"Cannot save model {name!r}: its name must be a string.")
        for key, tensor in tensors.items():
            what = f"{key!r} of model {name!r}"
            if not isinstance(key, str) or key == tensor_files.METADATA:
                raise CheckpointError(f"Cannot save {what}: safetensors forbids that key.")
            if not isinstance(tensor, HostTensor):
                raise CheckpointError(f"Cannot save {what}: it is not a tensor.")
            if (name, key) in snapshot.trained and isinstance(tensor, HostSlice) == slices:
                _require_finite(tensor, f"The weight {what}", folder)
    for what, tensor in snapshot.finite.items():
        if isinstance(tensor, HostSlice) == slices:
            _require_finite(tensor, what, folder)


def _require_finite(tensor: HostTensor, what: str, folder: Path) -> None:
    if not tensor.is_finite():
        raise DivergedError(
            f"{what} is not finite, so nothing was saved to {folder}. "
            "Continue from an earlier checkpoint, with a lower learning rate or clipping."
        )


def _model_files(names: list[str]) -> dict[str, str]:
    """Number the models' files, because a name is the user's text and must not become a path."""
    return {
        name: "model.safetensors"
        if name == "model" or len(names) == 1
        else f"model-{index}.safetensors"
        for index, name in enumerate(names)
    }
