"""`xaccel compare`: the first place at which two recorded runs differ by more than rounding."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from xaccel.arguments import path
from xaccel.diagnostics import record
from xaccel.diagnostics.comparison import Comparison, compare, shown_name
from xaccel.errors import ConfigError, XaccelError

_RANKED = 10


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the command to the command line."""
    summary = "find where two runs from `xaccel run --record` first differ"
    parser = commands.add_parser(
        "compare",
        help=summary,
        description=summary,
        epilog="It exits with 0 if they agree, 1 if not, and 2 if they cannot be compared.",
    )
    parser.add_argument("records", nargs=2, metavar="DIR", help="a record's folder")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--plot", metavar="FILE", help="draw the differences, with matplotlib")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    try:
        records = [record.read(path("DIR", each)) for each in args.records]
        found = compare(*records)
        facts = _facts(found, [f"{name}: {r.run}" for name, r in zip(args.records, records)])
        if args.plot:
            _plot(found, _verdict(facts), args.plot)
    except XaccelError as error:
        print(f"xaccel compare: {error}", file=sys.stderr)
        return 2
    if args.json:  # JSON has no NaN and no infinity, so they become null.
        print(json.dumps(json.loads(json.dumps(facts), parse_constant=lambda _: None), indent=2))
    else:
        print("\n".join(_lines(facts)))
    return 0 if facts["agree"] else 1


def _plot(found: Comparison, title: str, file: str) -> None:
    try:
        from xaccel.diagnostics import plot

        plot.draw(found, title, path("--plot", file))
    except ImportError as error:
        raise ConfigError(f"--plot needs matplotlib ({error}). Install the extra `plot`.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot draw {file}: {error}. Name a file such as a.png.") from error


def _facts(found: Comparison, runs: list[str]) -> dict[str, Any]:
    first = found.first
    return {
        "agree": first is None,
        "update": first and first.update,
        "phase": (first and first.phase) or None,
        "stage": first and first.stage,
        "name": first and shown_name(first.name),
        "measure": first and first.measure,
        "values": first and list(first.values),
        "difference": first and first.size,
        "tolerance": first and first.tolerance,
        "advice": found.advice,
        "runs": runs,
        "updates_compared": found.updates,
        "notes": found.notes,
        "added_errors": [{"name": shown_name(n), "error": e} for n, e in found.added_errors],
    }


def _verdict(facts: dict[str, Any]) -> str:
    if facts["agree"]:
        return "The runs agree, up to rounding, over {updates_compared} updates.".format_map(facts)
    phase = f" (phase {facts['phase']})" if facts["phase"] else ""
    return "The runs first differ at update {update}{0}, in the {stage} stage, at {name}.".format(
        phase, **facts
    )


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield _verdict(facts)
    for place, run in enumerate(facts["runs"]):
        value = facts["values"] and facts["values"][place]
        shown = f"{value:.7g}" if isinstance(value, float) else value
        yield f"  {run}" + ("" if facts["agree"] else f"\n      {facts['measure']}: {shown}")
    if not facts["agree"]:
        if facts["tolerance"] and math.isfinite(facts["difference"]):
            yield "  They differ by {difference:.2g}; rounding allows {tolerance:.2g}.".format(
                **facts
            )
        yield facts["advice"]
    if facts["added_errors"]:
        yield "The modules that add the most error between the two precisions:"
        yield from ("  {error:8.1e}  {name}".format(**e) for e in facts["added_errors"][:_RANKED])
    yield from facts["notes"]
