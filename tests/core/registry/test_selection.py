import sys
import textwrap

import pytest

import xaccel
from xaccel.registry import discovery, selection

PLUGIN = """
import types, xaccel
from xaccel.plugin import Probe

def spec(name, priority, status="usable", api_version=2, **more):
    framework, device = name.split("-")
    def probe():
        if status == "raises":
            raise OSError("libvendor.so is missing")
        return Probe(status, f"{name} says {status}")
    def create(request):
        return types.SimpleNamespace(
            request=request, ranks=types.SimpleNamespace(notice=notices.append)
        )
    return xaccel.BackendSpec(name, framework, device, priority, api_version, probe, create, **more)

notices = []
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs plugins for real, as distributions on the path, and hides the bundled ones."""
    for name in ("XACCEL_BACKEND", "XACCEL_SIMULATE", "KERAS_BACKEND", "KERAS_TORCH_DEVICE"):
        monkeypatch.setenv(name, "")
    found = discovery.entry_points
    monkeypatch.setattr(
        discovery, "entry_points", lambda group: [e for e in found(group) if "fake" in e.name]
    )
    monkeypatch.setattr(selection, "_backends", {})
    discovery.discover.cache_clear()

    def install(name, *specs, source=None):
        hook = f"@xaccel.hookimpl\ndef xaccel_backends():\n    return [{', '.join(specs)}]"
        (tmp_path / f"{name}.py").write_text(PLUGIN + textwrap.dedent(source or hook))
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[xaccel]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    discovery.discover.cache_clear()
    for name in [name for name in sys.modules if name.startswith("fake")]:
        del sys.modules[name]


def chosen(*args, **kwargs):
    return xaccel.get_backend(*args, **kwargs).request.name


def test_the_best_usable_backend_wins_and_is_logged_once(install):
    install("fake", 'spec("a-cpu", 1)', 'spec("a-npu", 9, "absent")', 'spec("a-gpu", 5)')
    assert chosen() == chosen() == "a-gpu"
    assert sys.modules["fake"].notices == ["xaccel chose a-gpu, the best backend here."]


def test_a_device_means_its_best_framework_that_is_present(install):
    install("fake", 'spec("a-npu", 9, "absent")', 'spec("b-npu", 5)', 'spec("c-npu", 1)')
    assert (chosen("NPU"), chosen("npu", framework="c")) == ("b-npu", "c-npu")


@pytest.mark.parametrize(("status", "cause"), [("broken", "says broken"), ("raises", "libvendor")])
def test_a_broken_accelerator_never_yields_to_the_cpu(install, status, cause):
    install("fake", f'spec("a-npu", 9, "{status}")', 'spec("a-cpu", 1)')
    with pytest.raises(xaccel.BackendUnavailableError, match=cause):
        xaccel.get_backend()
    assert chosen("cpu") == "a-cpu"


def test_an_absent_device_gives_each_cause_and_mentions_the_simulator(install):
    install("fake", 'spec("a-npu", 9, "absent")', 'spec("b-npu", 5, "absent")', 'spec("a-cpu", 1)')
    with pytest.raises(xaccel.BackendUnavailableError, match=r"(?s)a-npu.*b-npu.*--simulate"):
        xaccel.get_backend("npu")


def test_the_environment_is_a_default_but_a_flag_is_binding(install, monkeypatch):
    install("fake", 'spec("a-npu", 9)', 'spec("a-cpu", 2)', 'spec("b-cpu", 1)')
    monkeypatch.setenv("XACCEL_BACKEND", "b-cpu")
    assert (chosen(), chosen("npu")) == ("b-cpu", "a-npu")
    monkeypatch.setenv("XACCEL_BACKEND_FORCED", "1")
    assert chosen("cpu") == "b-cpu"
    with pytest.raises(xaccel.ConfigError, match="--backend b-cpu"):
        xaccel.get_backend("npu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "a-cpuu"}, "Did you mean 'a-cpu'"),
        ({"framework": "jax"}, "choices are: a"),
        ({"precision": "fp8"}, "fp32, bf16, fp16, auto"),
        ({"options": ["fast"]}, "dict"),
    ],
)
def test_bad_arguments_list_the_choices(install, arguments, message):
    install("fake", 'spec("a-cpu", 1)')
    with pytest.raises(xaccel.ConfigError, match=message):
        xaccel.get_backend(**arguments)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_sdk", "a_missing_sdk"),
        ("raise SystemExit('no licence')", "no licence"),
        ("@xaccel.hookimpl\ndef xaccel_backend(): return []", "unknown hook 'xaccel_backend'"),
        ("def xaccel_backends(): return []", "@xaccel.hookimpl"),
        ("@xaccel.hookimpl\ndef xaccel_backends(config): return []", "config"),
        ("@xaccel.hookimpl\ndef xaccel_backends(): return ['b-npu']", "list of BackendSpec"),
        ("@xaccel.hookimpl\ndef xaccel_backends(): return 1 / 0", "ZeroDivisionError"),
        ("@xaccel.hookimpl\ndef xaccel_backends(): return [spec('a-cpu', 9)]", "duplicate name"),
    ],
)
def test_a_faulty_plugin_is_listed_as_broken_and_harms_no_other(install, source, cause):
    install("fake", 'spec("a-cpu", 1)')
    install("fake_faulty", source=source)
    good, broken = xaccel.list_backends()
    assert (good.name, good.available) == ("a-cpu", True)
    assert (broken.name, broken.available) == ("fake_faulty", False)
    assert cause in broken.reason
    assert chosen() == "a-cpu"
    assert broken.reason in sys.modules["fake"].notices
    with pytest.raises(xaccel.BackendUnavailableError, match="fake_faulty"):
        xaccel.get_backend("fake_faulty")


def test_a_plugin_for_another_api_version_says_so(install):
    install("fake", 'spec("a-cpu", 1)', 'spec("a-npu", 9, api_version=3)')
    with pytest.raises(
        xaccel.BackendUnavailableError, match=r"api_version 3.*1 for a device and 2"
    ):
        xaccel.get_backend("a-npu")


def test_a_device_for_version_1_works_on_a_framework_that_offers_the_device_api(install):
    install("fake_device", 'spec("a-npu", 9, api_version=1)')  # It loads first.
    install("fake_framework", 'spec("a-cpu", 1, offers_device_api=True)')
    assert chosen() == "a-npu"


@pytest.mark.parametrize(
    "others",
    [[], ['spec("b-gpu", 2)'], ['spec("b-gpu", 2, api_version=1, offers_device_api=True)']],
    ids=["alone", "beside version 2", "vouching for itself"],
)
def test_a_framework_for_version_1_is_listed_as_broken_with_the_upgrade_step(install, others):
    install("fake", 'spec("a-cpu", 3, offers_device_api=True)')
    install("fake_old", 'spec("b-cpu", 9, api_version=1)', *others)
    listed = {status.name: status for status in xaccel.list_backends()}
    assert not listed["b-cpu"].available
    assert all(step in listed["b-cpu"].reason for step in ("new-framework.md", "api_version=2"))
    assert chosen() == "a-cpu"
    with pytest.raises(xaccel.BackendUnavailableError, match="changelog"):
        xaccel.get_backend("b-cpu")


def test_both_bundled_frameworks_take_devices_for_version_1():
    offering = {spec.framework for spec in discovery.discover().specs if spec.offers_device_api}
    assert offering == {"torch", "tensorflow"}


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (xaccel.Capabilities(accelerator=False), "fp32"),
        (xaccel.Capabilities(accelerator=True), "bf16"),
        (xaccel.Capabilities(accelerator=True, precisions=("fp32", "fp16")), "fp16"),
    ],
)
def test_auto_precision(capabilities, expected):
    assert capabilities.resolve("auto") == expected


def test_a_precision_that_the_device_lacks_is_an_error():
    with pytest.raises(xaccel.ConfigError, match=r"no bf16.*fp32, fp16"):
        xaccel.Capabilities(accelerator=True, precisions=("fp32", "fp16")).resolve("bf16")
