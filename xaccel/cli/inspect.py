"""`xaccel inspect`: what a checkpoint holds, and whether it is intact."""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

from xaccel.arguments import path
from xaccel.checkpoints import files, objects, transfer
from xaccel.checkpoints.files import commits, manifest
from xaccel.errors import CheckpointError
from xaccel.storage import stored
from xaccel.storage.validation import validate

# The names under which a runner stores its objects, and what each one is.
_DESCRIPTIONS = {
    stored.RUN_STATE: "training history",
    stored.TRAINING_DATA: "position in the training data",
    stored.SCALER: "loss scaler",
    stored.METRICS: "state of the metrics",
    stored.SCHEDULER: "{kind} scheduler",
    stored.CALLBACK: "{kind} callback",
    stored.EXTRA: "extra {name!r}",
}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the command to the command line."""
    summary = "say what a checkpoint holds, and whether it is intact"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("checkpoint", help="a checkpoint, or a run's folder for its newest")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    folder = transfer.candidates(path("CHECKPOINT", args.checkpoint))[0]
    try:
        facts = {"path": str(folder), "intact": True, **_contents(folder)}
    except CheckpointError as error:
        facts = {"path": str(folder), "intact": False, "problem": str(error)}
    print(json.dumps(facts, indent=2) if args.json else "\n".join(_lines(facts)))
    return 0 if facts["intact"] else 1


def _contents(folder: Path) -> dict[str, Any]:
    snapshot = files.read(folder, 0, lazily=True)
    names, state = objects.saved_names(snapshot), objects.state_of(snapshot)
    listed = manifest.load(commits.current(folder))
    run = state["objects"].get(stored.RUN_STATE) if stored.TRAINING_DATA in names else None
    if run is not None:
        validate(run, stored.SavedRun, repr(stored.RUN_STATE))
    return {
        "version": listed.version,
        "bytes": sum(digest.size for digest in listed.digests.values()),
        "backend": state["backend"],
        "ranks": snapshot.world_size,
        "shards": listed.shard_count,
        "epoch": run and run["epoch"],
        "updates": run and run["updates"],
        "models": {
            name: {
                "tensors": len(tensors),
                "elements": sum(math.prod(tensor.shape) for tensor in tensors.values()),
                "dtypes": sorted({tensor.dtype for tensor in tensors.values()}),
                "left_out": len(state.get("frozen", {}).get(name, ())),
            }
            for name, tensors in snapshot.models.items()
        },
        "optimizers": {name: each["kind"] for name, each in state["optimizers"].items()},
        "objects": sorted(names - state["models"].keys() - state["optimizers"].keys()),
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    if not facts["intact"]:
        return [f"{facts['path']}: NOT intact", facts["problem"]]
    lines = [
        "{path}: intact".format_map(facts),
        "format {version}, {bytes:,} bytes, saved on {backend}".format_map(facts),
        "ranks: {ranks}; shards: {shards}".format_map(facts),
    ]
    if facts["updates"] is not None:
        lines.append("updates: {updates}; finished epochs: {epoch}".format_map(facts))
    for name, model in facts["models"].items():
        held = f"{model['tensors']} tensors, {model['elements']:,} elements"
        frozen = f"; {model['left_out']} frozen weights left out" if model["left_out"] else ""
        lines.append(f"model {name!r}: {', '.join([held, *model['dtypes']])}{frozen}")
    lines += [f"{name}: {kind}" for name, kind in facts["optimizers"].items()]
    if facts["objects"]:
        by_a_runner = facts["updates"] is not None  # Otherwise the names are the user's own.
        shown = map(_describe if by_a_runner else repr, facts["objects"])
        lines.append(f"also: {', '.join(shown)}")
    return lines


def _describe(name: str) -> str:
    for template, description in _DESCRIPTIONS.items():
        if match := re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>.+)", template), name):
            return description.format_map(match.groupdict())
    return repr(name)
