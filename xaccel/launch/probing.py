"""Probing backends in child processes, so that a framework's crash or hang can be reported."""

from __future__ import annotations

import dataclasses
import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from xaccel.errors import XaccelError
from xaccel.launch.failure import describe_status
from xaccel.launch.watchdog import send_signal
from xaccel.registry.discovery import discover, run_probe
from xaccel.registry.selection import start_simulator


@dataclass(frozen=True)
class Finding:
    """What is known of one backend, or of a plugin that failed to load and so has no framework."""

    name: str
    status: str
    reason: str
    framework: str | None = None
    device: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    devices: Sequence[str] = ()


def probe_all(timeout: float) -> list[Finding]:
    """Probe every backend, best first, giving each `timeout` seconds. Broken plugins follow."""
    listed, crash = _run_child(["list"], timeout)
    if crash:
        return [Finding("plugins", "broken", f"Loading the plugins {crash}")]
    by_framework: dict[str, list[Finding]] = {}
    for entry in listed:
        if entry.framework is not None:
            by_framework.setdefault(entry.framework, []).append(entry)
    with ThreadPoolExecutor() as pool:
        probed = pool.map(lambda backends: _probe(backends, timeout), by_framework.values())
        found = {finding.name: finding for backends in probed for finding in backends}
    return [found[entry.name] if entry.framework else entry for entry in listed]


def _probe(backends: Sequence[Finding], timeout: float) -> list[Finding]:
    """Probe a framework's backends in one child. After a broken one, each gets a new child."""
    found, crash = _run_child(["probe", *(entry.name for entry in backends)], timeout)
    if crash and len(found) < len(backends):
        found.append(
            dataclasses.replace(backends[len(found)], status="broken", reason=f"Loading it {crash}")
        )
    with ThreadPoolExecutor() as pool:
        rest = pool.map(lambda entry: _probe([entry], timeout)[0], backends[len(found) :])
        return [*found, *rest]


def _run_child(request: Sequence[str], timeout: float) -> tuple[list[Finding], str | None]:
    """Run a child. Return its findings, and what happened to it if it did not finish."""
    # Files, not pipes: a framework prints what it likes, and its own children keep pipes open.
    with tempfile.TemporaryDirectory(prefix="xaccel-") as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-m", "xaccel.launch.probing", results, str(timeout), *request],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            # The child times each backend itself. This limit is for a child whose timer fails.
            child.wait(timeout * len(request) + 30)
        except subprocess.TimeoutExpired:
            pass
        finally:
            hung = child.poll() is None
            send_signal(child.pid, signal.SIGKILL)
            status = child.wait()
        *lines, last = results.read_text().split("\n")
        found = [Finding(**json.loads(line)) for line in lines]
        if last == "end":
            return found, None
        return found, _describe_crash(status, log.read_text(errors="replace"), hung, timeout)


def _describe_crash(status: int, log: str, hung: bool, timeout: float) -> str:
    output, *dump = re.split(r"Fatal Python error: |Timeout \(\d+:", log, maxsplit=1)
    stack = "".join(dump).rpartition("Current thread" if "Current thread" in log else "Thread 0x")
    frames = re.findall(r'File "([^<"][^"]*)", line (\d+)', stack[2])
    place = " at {}, line {}".format(*frames[0]) if frames else ""
    last_output = (
        f" Its last output: {output.strip().splitlines()[-1][:500]}" if output.strip() else ""
    )
    if hung or re.search(r"Timeout \(\d+:", log):
        return (
            f"hung{place}, and was stopped after {timeout:g} seconds. Check the device's driver; "
            f"on a slow disk, try `xaccel doctor --timeout` with more.{last_output}"
        )
    return (
        f"crashed{place}: the process {describe_status(status)}. Reinstall that package, in a "
        f"build that matches this machine's processor and drivers.{last_output}"
    )


def _findings(request: str, *names: str) -> Iterator[Finding]:
    registry = discover()
    if request == "list":
        for spec in registry.specs:
            yield Finding(spec.name, "unknown", "", spec.framework, spec.device)
        for plugin, error in registry.broken.items():
            yield Finding(plugin, "broken", error)
        return
    by_name = {spec.name: spec for spec in registry.specs}
    try:
        start_simulator()
    except XaccelError as error:
        spec = by_name[names[0]]
        yield Finding(spec.name, "broken", str(error), spec.framework, spec.device)
        return
    for spec in (by_name[name] for name in names):
        probe = run_probe(spec)
        versions, devices = dict(probe.versions), list(probe.devices)
        yield Finding(
            spec.name, probe.status, probe.reason, spec.framework, spec.device, versions, devices
        )
        if probe.status == "broken":
            return


def _write_findings(path: str, timeout: str, *request: str) -> None:
    faulthandler.enable()
    with open(path, "w", buffering=1) as results:
        # This timer needs no Python to run, so it also ends a hang inside a native library.
        faulthandler.dump_traceback_later(float(timeout), exit=True)
        for finding in _findings(*request):
            print(json.dumps(dataclasses.asdict(finding), default=str), file=results)
            faulthandler.dump_traceback_later(float(timeout), exit=True)
        results.write("end")


if __name__ == "__main__":
    _write_findings(*sys.argv[1:])
    os._exit(0)  # A half-loaded framework may crash or hang at exit.
