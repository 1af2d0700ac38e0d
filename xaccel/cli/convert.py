"""`xaccel convert`: CSV, TSV or Parquet files as a feature spec and split binary files."""

from __future__ import annotations

import argparse
import functools
import importlib.util

from xaccel.arguments import path, whole
from xaccel.errors import ConfigError

_CHANNELS = ("label", "numerical", "categorical")
_WITHOUT_SPEC = ("test", *_CHANNELS, "no_header")


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the command to the command line."""
    summary = "turn CSV, TSV or Parquet files into split binary files and a feature spec"
    parser = commands.add_parser(
        "convert",
        help=summary,
        description=summary,
        epilog="COLUMNS are names, or numbers and ranges from 1, with commas between: user,3-5",
    )
    add = parser.add_argument
    add("out", metavar="OUT", help="the folder for spec.yaml, the data and the vocabulary")
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--train", nargs="+", action="extend", metavar="FILE", help="the training files")
    source("--spec", help="a feature spec whose sources are CSV")
    add("--test", nargs="+", action="extend", metavar="FILE", help="the test files")
    add("--label", action="append", metavar="COLUMNS", help="what to predict")
    add("--numerical", action="append", metavar="COLUMNS", help="numbers; a blank is 0")
    add("--categorical", action="append", metavar="COLUMNS", help="values that get ids")
    ids = parser.add_mutually_exclusive_group().add_argument
    ids("--hash", type=int, metavar="N", help="hash each column's values to ids below N")
    ids("--min-count", type=int, default=1, metavar="N", help="give rarer values the id 0")
    add("--log1p", action="store_true", help="store log(1 + max(x, 0)) for each number")
    add("--no-header", action="store_true", help="the first row is data")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("duckdb", "pyarrow"))):
        raise ConfigError("It needs DuckDB and Arrow: pip install 'xaccel[convert]'")
    from xaccel.data import SplitBinaryDataset
    from xaccel.data.converting import output, plan

    options = output.Options(
        buckets=None if args.hash is None else whole("--hash", args.hash, least=2),
        min_count=whole("--min-count", args.min_count),
        log1p=args.log1p,
    )
    if args.spec is not None:
        if given := [name for name in _WITHOUT_SPEC if getattr(args, name)]:
            option = given[0].replace("_", "-")
            raise ConfigError(f"The spec names the files and columns. Leave out --{option}.")
        make_plan = functools.partial(plan.from_spec, path=path("--spec", args.spec))
    elif not args.label:
        raise ConfigError("Name the column to predict, with --label.")
    else:
        files = {"train": args.train, "test": args.test}
        make_plan = functools.partial(
            plan.from_options,
            paths={k: [path(f"--{k}", file) for file in v] for k, v in files.items() if v},
            selections={k: ",".join(getattr(args, k)) for k in _CHANNELS if getattr(args, k)},
            header=not args.no_header,
        )
    spec = output.convert(path("OUT", args.out), make_plan, options)
    first = list(spec.cardinalities)[:1]  # Each file that is read stays open.
    sets = {name: SplitBinaryDataset(spec, name, categorical=first) for name in spec.sources}
    counts = " and ".join(f"{len(rows):,} {name} rows" for name, rows in sets.items())
    print(f"Wrote {counts}: {spec.path}")
    return 0
