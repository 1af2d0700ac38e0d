from xaccel import cli
from xaccel.testing import suite


def test_a_failed_check_is_shown_and_gives_a_non_zero_status(monkeypatch, capsys):
    outcomes = [
        suite.Outcome("scaler.skips", 2, "failed", "the weights moved"),
        suite.Outcome("scaler.grows", 1, "passed", ""),
    ]
    monkeypatch.setattr(suite, "run", lambda *_: suite.Report("a-npu", {}, ["A1"], outcomes))
    assert cli.main(["check", "a-npu"]) == 1
    shown = capsys.readouterr().out
    assert "FAILED scaler.skips, processes: 2\nthe weights moved" in shown
    assert shown.endswith("1 passed, 1 failed, 0 skipped\n")
