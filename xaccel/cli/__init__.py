"""The command line. Each command is a module whose `register` adds its parser."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence

from xaccel.diagnostics import porting
from xaccel.errors import XaccelError

_COMMANDS = ("demo", "run", "compare", "doctor", "check", "bench", "convert", "export", "inspect")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default this process's arguments, and return its status."""
    parser = argparse.ArgumentParser(
        prog="xaccel",
        description="One training script for GPUs and Ascend NPUs, on PyTorch or TensorFlow.",
        allow_abbrev=False,
    )
    version = importlib.metadata.version("xaccel")
    parser.add_argument("--version", action="version", version=f"xaccel {version}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    argv = sys.argv[1:] if argv is None else argv
    # Importing the other commands would take longer than most take to run.
    for name in [argv[0]] if argv and argv[0] in _COMMANDS else _COMMANDS:
        importlib.import_module(f"xaccel.cli.{name}").register(commands)
    args = parser.parse_args(argv)
    name = args.command
    if name in ("check", "doctor"):  # They run no script of the user's.
        os.environ[porting.PARTS] = ""
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except XaccelError as error:
        print(f"xaccel {name}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As after `| head`. Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
