"""The suite as pytest tests."""

from __future__ import annotations

import functools
from collections.abc import Callable

from xaccel.errors import BackendUnavailableError
from xaccel.testing import suite
from xaccel.testing.registry import all_checks


def conformance_tests(name: str, *, simulate: bool = False) -> Callable[..., None]:
    """A pytest test for each check on the backend `name`. Assign it to a name like `test_...`."""
    import pytest

    @functools.cache
    def outcomes() -> dict[tuple[str, int], suite.Outcome] | BackendUnavailableError:
        try:
            return {
                (each.check, each.processes): each for each in suite.run(name, simulate).outcomes
            }
        except BackendUnavailableError as error:
            return error

    cases = [(check.id, n) for n in sorted(suite.PROCESS_COUNTS) for check in all_checks(n)]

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
