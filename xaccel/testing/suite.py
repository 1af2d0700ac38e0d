"""Runs the whole suite in child processes, so that a crash or a hang is one check's failure."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xaccel.errors import BackendUnavailableError
from xaccel.testing.registry import AREAS, Check, all_checks

# One process comes last, to resume the checkpoints that the others saved.
PROCESS_COUNTS = (2, 3, 1)
_STATUSES = ("passed", "failed", "skipped")


@dataclass(frozen=True)
class Outcome:
    check: str
    processes: int
    status: str
    detail: str


@dataclass(frozen=True)
class Report:
    backend: str
    versions: dict[str, str]
    devices: list[str]
    outcomes: list[Outcome]


def run(name: str, simulate: bool, say: Callable[[str], None] = lambda line: None) -> Report:
    """Run every check on the backend `name`, which may end in `:saturating` if it is simulated."""
    launch = [
        sys.executable,
        "-m",
        "xaccel",
        "run",
        "--simulate" if simulate else "--backend",
        name,
    ]
    with tempfile.TemporaryDirectory(prefix="xaccel-check-") as temporary:
        folder = Path(temporary)
        backend, versions, devices, precisions = _describe(launch, folder)
        outcomes: list[Outcome] = []
        for processes in PROCESS_COUNTS:
            checks, wanted = all_checks(processes), []
            for check in checks:
                if devices and len(devices) < processes:
                    reason = f"It needs {processes} devices."
                elif check.precision not in precisions:
                    reason = f"The device has no {check.precision}."
                else:
                    wanted.append(check)
                    continue
                outcomes.append(Outcome(check.id, processes, "skipped", reason))
            if wanted:
                say(f"Running {len(wanted)} checks in {processes} process{'es' * (processes > 1)}.")
                outcomes += _launch_until_done(launch, folder, wanted, processes)
    return Report(backend, versions, devices, outcomes)


def _describe(launch: list[str], folder: Path) -> Any:
    result = folder / "backend.json"
    _, output = _call([*launch, "-m", "xaccel.testing.describe", str(result)])
    if not result.exists():
        cause = output.strip().removeprefix("xaccel run: ")
        cause = cause.replace(
            "`xaccel run --simulate NAME SCRIPT`", "`xaccel check NAME --simulate`"
        )
        raise BackendUnavailableError(cause or "The backend crashed while it opened.")
    return json.loads(result.read_text())


def _launch_until_done(
    launch: list[str], folder: Path, checks: list[Check], processes: int
) -> list[Outcome]:
    outcomes: dict[str, Outcome] = {}
    while left := [check.id for check in checks if check.id not in outcomes]:
        command = [*launch, "-n", str(processes), "-m", "xaccel.testing", str(folder), *left]
        crashed, output = _call(command)
        outcomes = {**read_outcomes(folder, processes), **outcomes}
        stuck = next((check for check in left if check not in outcomes), None)
        failed = any(outcomes[check].status == "failed" for check in left if check in outcomes)
        explained = failed and processes > 1  # The ranks stop at a failure.
        if stuck and (stuck == left[0] or (crashed and not explained)):
            outcomes[stuck] = Outcome(stuck, processes, "failed", output[-4000:])
    return list(outcomes.values())


def _call(command: list[str]) -> tuple[bool, str]:
    """Whether the command failed, and all that it printed."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    return done.returncode != 0, done.stdout


def read_outcomes(folder: Path, processes: int) -> dict[str, Outcome]:
    """What the ranks have logged. A failure on any of them stands."""
    outcomes: dict[str, Outcome] = {}
    for log in sorted(folder.glob(f"outcomes-{processes}-*.jsonl")):
        for line in log.read_text().splitlines(keepends=True):
            if line.endswith("\n"):
                check, status, detail = json.loads(line)
                if check not in outcomes or outcomes[check].status != "failed":
                    outcomes[check] = Outcome(check, processes, status, detail)
    return outcomes


def table(outcomes: Sequence[Outcome]) -> str:
    """The counts by area."""
    lines = [f"{'area':<12}" + "".join(f"{status:>9}" for status in _STATUSES)]
    for area in AREAS:
        found = [each.status for each in outcomes if each.check.startswith(f"{area}.")]
        if found:
            lines.append(f"{area:<12}" + "".join(f"{found.count(s):>9}" for s in _STATUSES))
    return "\n".join(lines)
