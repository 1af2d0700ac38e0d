"""Each probe gives the true cause and the remedy. The faults are fake packages on the path."""

import json
import os
import subprocess
import sys
import textwrap
import types

import pytest
import torch

import xaccel
from xaccel_torch import probes

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
NO_CANN = 'ImportError("libhccl.so: cannot open shared object file: No such file or directory")'
RELEASE = torch.__version__.partition("+")[0]


def write_torch_npu(folder, code, version=RELEASE, autoload=False):
    (folder / "torch_npu").mkdir()
    (folder / "torch_npu" / "__init__.py").write_text(textwrap.dedent(code))
    metadata = folder / f"torch_npu-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: torch_npu\nVersion: {version}\n")
    if autoload:
        (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load\n")


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """No accelerator, no memory of earlier failures, and a folder for packages."""
    for variable in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "XACCEL_BACKEND"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(probes, "_failures", {})
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("torch_npu", None)


@pytest.fixture
def npus(monkeypatch, tmp_path):
    """A torch_npu that loads, and the list of its devices' names."""
    write_torch_npu(tmp_path, "")
    names = []
    module = types.SimpleNamespace(
        is_available=lambda: bool(names),
        device_count=names.__len__,
        get_device_name=names.__getitem__,
    )
    monkeypatch.setattr(torch, "npu", module, raising=False)
    return names


def test_without_torch_every_backend_is_absent(monkeypatch, tmp_path):
    write_torch_npu(tmp_path, "import torch")
    monkeypatch.setitem(sys.modules, "torch", None)
    for probe in (probes.cpu(), probes.cuda(), probes.npu()):
        assert probe.status == "absent"
        assert "pip install torch" in probe.reason


def test_asking_for_an_npu_without_one_gives_each_candidates_cause():
    with pytest.raises(xaccel.BackendUnavailableError) as raised:
        xaccel.get_backend("npu")
    for part in ("torch_npu is not installed", "npu_device, is not installed", "--simulate"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("error", "cause", "remedy"),
    [
        (NO_CANN, "libhccl.so", "set_env.sh"),
        ('Exception("ASCEND_OPP_PATH : /opp does not exist.")', "/opp", "CANN toolkit"),
        ('RuntimeError("Two accelerators cannot be used: npu and cuda")', "cuda", "CPU build"),
        ('ImportError("undefined symbol: _ZN3c10")', "_ZN3c10", "Reinstall torch-npu"),
    ],
)
def test_a_torch_npu_that_fails_to_load_is_broken_and_never_yields(tmp_path, error, cause, remedy):
    write_torch_npu(tmp_path, f"raise {error}")
    probe = probes.npu()
    assert (probe.status, probe.versions["torch_npu"]) == ("broken", RELEASE)
    assert remedy in probe.reason
    assert probes.cpu().status == "usable"
    for name in ("npu", None):
        with pytest.raises(xaccel.BackendUnavailableError, match=cause):
            xaccel.get_backend(name)


def test_a_mismatch_is_found_without_importing_torch_npu(tmp_path):
    write_torch_npu(tmp_path, "raise SystemExit('imported')", version="2.1.0.post17")
    probe = probes.npu()
    assert probe.status == "broken"
    assert f"torch_npu 2.1.0.post17 does not match torch {torch.__version__}" in probe.reason
    assert f"torch-npu=={RELEASE.rpartition('.')[0]}.*" in probe.reason


def test_when_autoload_breaks_torch_every_backend_gives_that_cause_every_time(tmp_path):
    code = f'import os; os.environ["{AUTOLOAD}"] = "0"; raise {NO_CANN}'
    write_torch_npu(tmp_path, code, autoload=True)
    script = f"""
        import os, pytest, xaccel
        from xaccel.cli import main
        first = xaccel.list_backends()
        assert xaccel.list_backends() == first
        assert "{AUTOLOAD}" not in os.environ
        with pytest.raises(xaccel.BackendUnavailableError, match="libhccl.so.*set_env.sh"):
            xaccel.get_backend("npu")
        main(["doctor", "--json"])
    """
    environment = {key: value for key, value in os.environ.items() if key != AUTOLOAD}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    found = {each["name"]: each for each in json.loads(result.stdout)}
    for name in ("torch-npu", "torch-cuda", "torch-cpu"):
        assert found[name]["status"] == "broken"
        for part in ("libhccl.so", "set_env.sh", f"{AUTOLOAD}=0"):
            assert part in found[name]["reason"]


@pytest.mark.parametrize(
    ("visible", "status", "reason"),
    [
        (None, "absent", "npu-smi info"),
        ("", "absent", "ASCEND_RT_VISIBLE_DEVICES=''"),
        ("8,9", "absent", "ASCEND_RT_VISIBLE_DEVICES='8,9'"),
        ("10,2", "broken", "must ascend. Set it to 2,10."),
    ],
)
def test_no_visible_npu(npus, monkeypatch, visible, status, reason):
    if visible is not None:
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert probes.npu().status == status
    assert reason in probes.npu().reason


def test_a_patched_torch_cuda_is_not_taken_for_a_gpu(npus, monkeypatch):
    npus += ["Ascend910B3"] * 2
    assert probes.npu().devices == ("Ascend910B3", "Ascend910B3")
    assert "transfer_to_npu" not in probes.npu().reason
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (probes.npu().status, probes.cuda().status) == ("usable", "absent")
    assert "transfer_to_npu" in probes.npu().reason
    assert "transfer_to_npu" in probes.cuda().reason


@pytest.mark.parametrize(
    ("files", "maker", "reason"),
    [
        (None, None, "apex is not installed"),
        ([], "other", "wrong apex is installed: it is an unrelated package"),
        (["fused_sgd.py"], "nvidia", "wrong apex is installed: it is NVIDIA's"),
        (["fused_sgd.py", "npu_fused_sgd.py"], "ascend", "Ascend's apex is installed"),
    ],
)
def test_the_three_apexes_are_told_apart_without_an_import(npus, tmp_path, files, maker, reason):
    npus.append("Ascend910B3")
    if files is not None:
        (tmp_path / "apex" / "optimizers").mkdir(parents=True)
        (tmp_path / "apex" / "__init__.py").write_text("raise SystemExit('imported')")
        for name in files:
            (tmp_path / "apex" / "optimizers" / name).touch()
    assert probes.apex_maker() == maker
    assert reason in probes.npu().reason


def test_a_cpu_build_has_no_cuda():
    assert probes.cuda().status == "absent"
    assert "built without CUDA" in probes.cuda().reason


@pytest.mark.parametrize(
    ("message", "status", "reason"),
    [
        ("Found no NVIDIA driver on your system.", "absent", "No GPU is visible"),
        ("No CUDA GPUs are available", "absent", "No GPU is visible"),
        ("Error 34: CUDA driver is a stub library", "absent", "No GPU is visible"),
        ("The NVIDIA driver on your system is too old", "broken", "too old"),
        ("Error 803: system has unsupported display driver", "broken", "Error 803"),
    ],
)
def test_a_failing_driver_is_broken_and_a_missing_one_absent(monkeypatch, message, status, reason):
    def init():
        raise RuntimeError(message)

    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "init", init)
    probe = probes.cuda()
    assert (probe.status, probe.versions["cuda"]) == (status, "12.8")
    assert reason in probe.reason
    assert "nvidia-smi" in probe.reason
