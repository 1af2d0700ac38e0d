"""Runs the suite in child processes, so that a crash or a hang is one check's failure."""

from __future__ import annotations

import contextlib
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from xaccel.errors import BackendUnavailableError, ConfigError
from xaccel.testing.registry import AREAS, Check, all_checks

# One process comes last, to resume the checkpoints that the others saved.
PROCESS_COUNTS = (2, 3, 1)
STATUSES = ("passed", "failed", "skipped")
# These resume what the same check saved on another process count. Alone they would prove nothing.
_ACROSS_PROCESS_COUNTS = ("checkpoints.a_run_continues_on_another_process_count",)

Selection = Mapping[int, Sequence[Check]]
"""The checks to run on each process count, in the order of launch."""


@dataclass(frozen=True)
class Description:
    """What a child process finds out about the backend."""

    name: str
    versions: dict[str, str]
    devices: list[str]
    precisions: list[str]
    collectives: bool
    simulated: bool = False
    saturates: bool = False
    float32_products: bool = True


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
    simulated: bool = False


def select(texts: Sequence[str] = (), processes: int | None = None) -> Selection:
    """The checks whose id contains one of `texts`, on that many processes. By default, all."""
    counts = PROCESS_COUNTS if processes is None else (processes,)
    for text in texts:
        if not any(text in check.id for check in all_checks()):
            raise ConfigError(
                f"-k {text!r} matches no check. A check's id is AREA.NAME, and the areas are: "
                f"{', '.join(AREAS)}."
            )
        if not any(text in check.id for count in counts for check in all_checks(count)):
            raise ConfigError(
                f"-k {text!r} matches only checks that run in one process. Leave out "
                f"--processes {processes}, or choose other checks. The areas are: "
                f"{', '.join(AREAS)}."
            )
    return {
        count: [c for c in all_checks(count) if not texts or any(text in c.id for text in texts)]
        for count in counts
    }


def run(
    name: str,
    simulate: bool,
    selection: Selection,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    on_open: Callable[[Description], None] = lambda backend: None,
) -> Report:
    """Run checks on the backend `name`, which may end in a variant such as `:910a` if simulated.

    `on_outcome` is called once for each check and process count, as soon as it has finished.
    `on_open` is called before the first.
    """
    flag = "--simulate" if simulate else "--backend"
    launch = [sys.executable, "-m", "xaccel", "run", flag, name]
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="xaccel-check-") as temporary:
        folder = Path(temporary)
        backend = _describe(launch, folder)
        on_open(backend)
        for processes, checks in selection.items():
            runnable = []
            for check in checks:
                if reason := _reason_to_skip(check, processes, backend, selection):
                    outcomes.append(Outcome(check.id, processes, "skipped", reason))
                    on_outcome(outcomes[-1])
                else:
                    runnable.append(check)
            outcomes += _launch_until_done(launch, folder, runnable, processes, on_outcome)
    return Report(backend.name, backend.versions, backend.devices, outcomes, backend.simulated)


def _reason_to_skip(
    check: Check, processes: int, backend: Description, selection: Selection
) -> str | None:
    if processes > 1 and not backend.collectives:
        return "The device has no collectives, so it cannot train in several processes."
    if backend.devices and len(backend.devices) < processes:
        return f"It needs {processes} devices."
    if check.precision not in backend.precisions:
        return f"The device has no {check.precision}."
    if check.id in _ACROSS_PROCESS_COUNTS and len(selection) == 1:
        return "Resuming on another process count needs a run without --processes."
    if check.id in _ACROSS_PROCESS_COUNTS and (
        not backend.collectives or len(backend.devices) == 1
    ):
        return "No run on another process count left a checkpoint to continue."
    return None


def _describe(launch: list[str], folder: Path) -> Description:
    result = folder / "backend.json"
    _, output = _call([*launch, "-m", "xaccel.testing", str(folder), "--describe", result.name])
    if not result.exists():
        cause = output.strip().removeprefix("xaccel run: ")
        cause = cause.replace(
            "`xaccel run --simulate NAME SCRIPT`", "`xaccel check NAME --simulate`"
        )
        raise BackendUnavailableError(cause or "The backend crashed while it opened.")
    return Description(**json.loads(result.read_text()))


def _launch_until_done(
    launch: list[str],
    folder: Path,
    checks: list[Check],
    processes: int,
    on_outcome: Callable[[Outcome], None],
) -> list[Outcome]:
    outcomes: dict[str, Outcome] = {}
    announced: set[str] = set()

    def announce_new() -> None:
        for check, outcome in {**read_outcomes(folder, processes), **outcomes}.items():
            if check not in announced:
                announced.add(check)
                on_outcome(outcome)

    while left := [check.id for check in checks if check.id not in outcomes]:
        command = [*launch, "-n", str(processes), "-m", "xaccel.testing", str(folder), *left]
        crashed, output = _call(command, announce_new)
        outcomes = {**read_outcomes(folder, processes), **outcomes}
        stuck = next((check for check in left if check not in outcomes), None)
        failed = any(outcomes[check].status == "failed" for check in left if check in outcomes)
        explained = failed and processes > 1  # The ranks stop at a failure.
        if stuck and (stuck == left[0] or (crashed and not explained)):
            outcomes[stuck] = Outcome(stuck, processes, "failed", _last_lines(output))
        announce_new()
    return list(outcomes.values())


def _last_lines(output: str) -> str:
    """Whole lines only, since a report could not recognise half of a secret."""
    return "".join(output.splitlines(keepends=True)[-80:])


def _call(command: list[str], poll: Callable[[], None] = lambda: None) -> tuple[bool, str]:
    """Whether the command failed, and all that it printed. `poll` is called while it runs."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=0.25)
                    return process.returncode != 0, output
                poll()
        finally:
            process.kill()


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
    lines = [f"{'area':<12}" + "".join(f"{status:>9}" for status in STATUSES)]
    for area in AREAS:
        found = [each.status for each in outcomes if each.check.startswith(f"{area}.")]
        if found:
            lines.append(f"{area:<12}" + "".join(f"{found.count(s):>9}" for s in STATUSES))
    return "\n".join(lines)


def conformance_tests(name: str, *, simulate: bool = False) -> Callable[..., None]:
    """A pytest test for each check on the backend `name`. Assign it to a name like `test_...`."""
    import pytest

    selection = select()

    @functools.cache
    def outcomes() -> dict[tuple[str, int], Outcome] | BackendUnavailableError:
        try:
            report = run(name, simulate, selection)
        except BackendUnavailableError as error:
            return error
        return {(each.check, each.processes): each for each in report.outcomes}

    cases = [(check.id, n) for n in sorted(selection) for check in selection[n]]

    @pytest.mark.parametrize(("check", "processes"), cases)
    def test(check: str, processes: int) -> None:
        found = outcomes()
        if isinstance(found, BackendUnavailableError):
            pytest.fail(str(found), pytrace=False)
        outcome = found[check, processes]
        if outcome.status == "skipped":
            pytest.skip(outcome.detail)
        if outcome.status != "passed":
            pytest.fail(outcome.detail, pytrace=False)

    return test
