"""`xaccel check`: run the conformance suite on a backend."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import sys


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the command to the command line."""
    parser = commands.add_parser("check", help="run the conformance suite on a backend")
    parser.add_argument("name", metavar="NAME", help="a backend, such as torch-npu")
    parser.add_argument(
        "--simulate", action="store_true", help="on a simulated device; NAME may end in :saturating"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from xaccel.testing import suite

    report = suite.run(args.name, args.simulate, lambda line: print(line, file=sys.stderr))
    statuses = [outcome.status for outcome in report.outcomes]
    for outcome in report.outcomes:
        if outcome.status == "failed":
            print(f"\nFAILED {outcome.check}, processes: {outcome.processes}\n{outcome.detail}")
    versions = {
        "xaccel": importlib.metadata.version("xaccel"),
        "Python": platform.python_version(),
        **report.versions,
    }
    devices = ", ".join(dict.fromkeys(report.devices)) or platform.machine()
    print(f"\n{report.backend} on {'simulated ' * args.simulate}{devices}")
    print(", ".join(f"{package} {version}" for package, version in versions.items()))
    print(suite.table(report.outcomes))
    for reason in dict.fromkeys(o.detail for o in report.outcomes if o.status == "skipped"):
        print(f"Skipped: {reason}")
    print(", ".join(f"{statuses.count(s)} {s}" for s in ("passed", "failed", "skipped")))
    return int("failed" in statuses)
