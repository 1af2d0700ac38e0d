import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys

import pytest

USABLE = "print('noise')\nreturn Probe('usable', 'a toy', {'toy': '1.2'}, ('T1', 'T1'))"


@pytest.fixture(autouse=True)
def no_frameworks(tmp_path, environ):
    """Real frameworks take seconds to import, and tests/torch covers them."""
    for name in ("torch", "tensorflow"):
        (tmp_path / "site" / f"{name}.py").write_text("raise ImportError('left out')")


def findings(xaccel, *options):
    done = xaccel("doctor", "--json", *options)
    assert done.returncode == 0, done.stderr
    return {finding["name"]: finding for finding in json.loads(done.stdout)}


def test_version(xaccel):
    assert xaccel("--version").stdout == f"xaccel {importlib.metadata.version('xaccel')}\n"


def test_the_report_shows_versions_devices_and_broken_plugins(install, xaccel):
    install("toy", {"toy-a": USABLE, "toy-b": "return Probe('absent', 'Install b.', {}, ())"})
    install("faulty", {}, preamble="raise RuntimeError('no licence')")
    text = xaccel("doctor").stdout
    assert f"Python {platform.python_version()}" in text
    assert "toy-a: usable\n  a toy\n  versions: toy 1.2\n  devices: 2 x T1\n" in text
    assert "toy-b: absent\n  Install b.\n" in text
    assert "no licence" in text.partition("faulty: broken plugin")[2]


def test_the_report_shows_xaccels_variables_but_hides_the_job_key(xaccel, environ):
    environ.update(XACCEL_JOB_KEY="open-sesame", XACCEL_BACKEND="cpu")
    done = xaccel("doctor")
    assert "XACCEL_BACKEND=cpu\nXACCEL_JOB_KEY=(hidden)\n" in done.stdout
    assert "open-sesame" not in done.stdout + done.stderr


def test_a_crash_or_a_hang_is_a_finding_and_hides_no_other_backend(install, xaccel):
    probes = {
        "toy-first": USABLE,
        "toy-segv": "import ctypes\nctypes.string_at(0)",
        "toy-abort": "os.write(2, b'bad driver')\nos.abort()",
        "toy-exit": "os._exit(0)",
        "toy-hang": "time.sleep(600)",
        "toy-last": USABLE,
    }
    install("toy", probes)
    found = findings(xaccel, "--timeout", 5)
    assert [name for name in probes if found[name]["available"]] == ["toy-first", "toy-last"]
    assert "SIGSEGV" in found["toy-segv"]["reason"]
    assert "SIGABRT" in found["toy-abort"]["reason"]
    assert "bad driver" in found["toy-abort"]["reason"]
    assert "status 0" in found["toy-exit"]["reason"]
    assert "hung at" in found["toy-hang"]["reason"]
    assert "toy.py" in found["toy-hang"]["reason"]


def test_backends_share_a_process_until_one_is_broken(install, xaccel):
    pid = "return Probe('usable', str(os.getpid()), {}, ())"
    install("toy", {"toy-a": pid, "toy-b": pid, "toy-c": "raise OSError('libx.so')", "toy-d": pid})
    found = findings(xaccel)
    assert found["toy-a"]["reason"] == found["toy-b"]["reason"] != found["toy-d"]["reason"]
    assert "libx.so" in found["toy-c"]["reason"]


def test_a_plugin_that_crashes_on_import_is_named(install, xaccel):
    install("faulty", {}, preamble="os.abort()")
    assert "faulty.py" in findings(xaccel)["plugins"]["reason"]


def test_a_reader_that_has_left_ends_a_command_without_a_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "xaccel", "doctor"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")
