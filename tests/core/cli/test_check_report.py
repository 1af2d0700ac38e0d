"""`xaccel check --report`. tests/package runs it on a real backend, from the wheel."""

import pytest

from xaccel import cli
from xaccel.cli.check_report import redact
from xaccel.testing import suite

DEVICE = {"name": "a-npu", "versions": {"acme": "1.2"}, "devices": ["A|1", "A|1"]}
OUTCOMES = [
    suite.Outcome("scaler.skips", 2, "failed", "\x1b[31m```\n# no heading: hunter2-token\n"),
    suite.Outcome("scaler.grows", 1, "passed", ""),
    suite.Outcome("fit.stops", 1, "passed", ""),
    suite.Outcome("precision.bf16", 1, "skipped", "The device has no bf16."),
]


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command on made-up outcomes. It returns the status, and the file at each moment."""
    path = tmp_path / "report.md"
    monkeypatch.delenv("XACCEL_SIMULATE", raising=False)
    monkeypatch.setenv("ANY_NAME", "hunter2-token")

    def check(outcomes=OUTCOMES, stop=None, file=path, **facts):
        texts = []

        def run(name, simulate, selection, on_outcome, on_open):
            on_open(suite.Description(**DEVICE, precisions=["fp32"], collectives=True, **facts))
            for outcome in outcomes:
                on_outcome(outcome)
                texts.append(path.read_text())
                if stop:
                    raise stop
            return suite.Report(name, {}, [], outcomes)

        monkeypatch.setattr(suite, "select", lambda *_: {1: outcomes})
        monkeypatch.setattr(suite, "run", run)
        status = cli.main(["check", "a-npu", "--report", str(file)])
        return status, [*texts, path.read_text()] if path.exists() else texts

    return check


def test_it_has_the_versions_the_device_each_area_and_the_failures(check):
    status, (*_, text) = check()
    assert status == 1
    for part in (
        "**Failed:** 2 passed, 1 failed, 1 skipped.",
        "- Device: `2 x A|1`\n",
        "- acme: `1.2`\n",
        "| scaler | failed | 1 | 1 | 0 |\n| fit | passed | 1 | 0 | 0 |\n| precision | skipped |",
        "### `scaler.skips`, in 2 processes\n\n````\n```\n# no heading: $ANY_NAME\n````\n",
        "1 x The device has no bf16.",
    ):
        assert part in text
    assert "simulated" not in text
    assert "hunter2" not in text


def test_it_says_what_limits_a_pass(check):
    status, (*_, text) = check(OUTCOMES[1:], simulated=True, float32_products=False)
    assert status == 0
    assert text.index("**The device was simulated") < text.index("**Passed:**")
    assert "only in float16" in text
    assert "**Nothing was checked:**" in check(OUTCOMES[3:])[1][-1]


def test_a_run_that_is_killed_or_interrupted_leaves_what_it_found(check):
    status, texts = check(stop=KeyboardInterrupt)
    assert (status, len(texts)) == (130, 2)
    for text in texts:
        assert "**Unfinished**, after 1 of 4 checks" in text
        assert "scaler.skips" in text


@pytest.mark.parametrize("name", ["missing/report.md", "."])
def test_a_file_that_cannot_be_written_is_an_error_before_any_check(check, tmp_path, capsys, name):
    assert check(file=tmp_path / name) == (1, [])
    assert "The report cannot be written to" in capsys.readouterr().err


def test_a_backend_that_does_not_open_is_reported(xaccel, install, environ, tmp_path):
    reason = "'no licence for ' + os.environ['LICENCE']"
    install("toy", {"toy-npu": f"return Probe('broken', {reason}, {{'toykit': '3.1'}})"})
    environ["LICENCE"] = "0123-4567-89"
    assert xaccel("check", "toy-npu", "--report", "out.md").returncode == 1
    text = (tmp_path / "out.md").read_text()
    assert "**The backend did not open" in text
    assert "no licence for $LICENCE" in text
    assert "- toykit: `3.1`" in text


@pytest.mark.parametrize(
    ("environ", "text", "expected"),
    [
        ({"DB_PASSWORD": "abc"}, "abc refused", "$DB_PASSWORD refused"),
        ({"RANK": "0", "USER": "root"}, "root of 0", "root of 0"),
        ({"HOME": "/home/someone"}, "/home/someone/a.py", "$HOME/a.py"),
        ({"A": "abcdefgh", "B": "abcdefgh-more"}, "abcdefgh-more", "$B"),
        ({"PEM": "first-line\nsecond-line"}, "second-line", "$PEM"),
        ({"A": "back\\slash"}, repr("back\\slash"), "'$A'"),
        ({"PROXY": "http://me:long-phrase@localhost"}, "bad long-phrase", "bad $PROXY"),
        ({}, "http://me:p@ss@localhost/x", "http://(hidden)@localhost/x"),
        ({"XACCEL_SIMULATE": "torch-npu"}, "torch-npu", "torch-npu"),
    ],
)
def test_the_environments_values_are_replaced_by_their_names(environ, text, expected):
    assert redact(text, environ) == expected
