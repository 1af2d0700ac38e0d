import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def environ(tmp_path):
    """Variables for a command that finds whatever the test installs in tmp_path/site."""
    (tmp_path / "site").mkdir()
    ours = ("XACCEL_", "OMP_", "TF_NUM_", "GLOO_")
    others = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    paths = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    return {**others, "PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def install(tmp_path, environ):
    """Install a plugin whose backends are given as {name: the body of its probe}."""

    def install(plugin, probes, framework="toy", preamble=""):
        info = tmp_path / "site" / f"{plugin}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {plugin}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[xaccel]\n{plugin} = {plugin}\n")
        source = "import os, time\nfrom xaccel import BackendSpec, hookimpl\n"
        source += f"from xaccel.plugin import Probe\n{preamble}\nSPECS = []\n"
        for index, (name, body) in enumerate(probes.items()):
            source += f"def probe():\n{textwrap.indent(body, '    ')}\n"
            source += (
                f"SPECS.append(BackendSpec(name={name!r}, framework={framework!r}, "
                f"device={name.split('-')[1]!r}, priority={-100 - index}, "
                "api_version=2, probe=probe, create=print))\n"
            )
        source += "@hookimpl\ndef xaccel_backends():\n    return SPECS\n"
        (tmp_path / "site" / f"{plugin}.py").write_text(source)

    return install


@pytest.fixture
def start(tmp_path, environ):
    """Start the command line in tmp_path."""
    started = []

    def start(*words):
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "xaccel", *map(str, words)],
                cwd=tmp_path,
                env=environ,
                text=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def xaccel(start):
    """Run the command line to its end."""

    def run(*words):
        process = start(*words)
        out, err = process.communicate(timeout=240)
        return subprocess.CompletedProcess(words, process.returncode, out, err)

    return run
