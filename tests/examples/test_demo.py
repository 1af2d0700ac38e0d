"""`xaccel demo`, on whichever backend the environment selects. Nothing here needs torch."""

import re
import sys

import pytest

import xaccel
from xaccel.cli import demo, main


@pytest.fixture
def selected():
    """In the demo's precision, since tf-npu allows only one in a process."""
    return xaccel.get_backend(precision="auto")


def test_the_last_line_is_an_accuracy_of_97_percent_on_a_fifth_of_the_digits(selected, capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert f"1,437 handwritten digits, with {selected.name}" in printed
    assert "On 360 digits" in printed
    accuracy = float(re.fullmatch(r"accuracy ([01]\.\d+)", printed.splitlines()[-1])[1])
    assert accuracy >= 0.97
    assert accuracy * 360 == pytest.approx(round(accuracy * 360), abs=0.02)


def test_an_unknown_backend_gets_the_near_match(capsys):
    assert main(["demo", "--backend", "torch-cpi"]) == 1
    assert "torch-cpu" in capsys.readouterr().err


def test_without_scikit_learn_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["demo"]) == 1
    assert "pip install scikit-learn" in capsys.readouterr().err


def test_a_framework_without_a_demo_model_is_named(selected, monkeypatch, capsys):
    monkeypatch.setattr(demo, "entry_points", lambda group: [])
    assert main(["demo"]) == 1
    assert f"demo model for {selected.framework}" in capsys.readouterr().err
