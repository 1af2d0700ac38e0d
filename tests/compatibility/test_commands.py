"""The command lines that a release's docs show are still accepted. Nothing here runs them."""

import argparse
import importlib.util
import shlex
from pathlib import Path
from unittest import mock

import pytest

from xaccel.cli import main

LISTS = sorted(Path(__file__).parent.glob("fixtures/*/commands.txt"))
LINES = [line for path in LISTS for line in path.read_text().splitlines() if line[:1] != "#"]


class Parsed(BaseException):
    """Stops `main` before it runs the command."""


def accepts(line):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, arguments):
        raise Parsed(parse(parser, arguments))

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        try:
            main(shlex.split(line)[1:])
        except Parsed:
            return True
        except SystemExit:
            return False
    raise AssertionError(f"{line} was run")


@pytest.mark.parametrize("line", LINES)
def test_a_released_command_line_is_accepted(line):
    assert accepts(line)


@pytest.mark.parametrize(
    "line",
    ["xaccel run --gone 1 train.py", "xaccel gone", "xaccel export", "xaccel doctor --json yes"],
)
def test_an_unknown_flag_or_command_or_a_missing_argument_is_not(line):
    assert not accepts(line)


def test_the_module_that_checks_a_cluster_can_still_be_run():
    assert importlib.util.find_spec("xaccel.testing.__main__") is not None
