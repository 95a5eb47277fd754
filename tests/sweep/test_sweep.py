"""A few hundred cases of the sweep."""

import pytest

from tests.sweep.setups import QUICK
from tests.sweep.verdicts import FAULTS, Verdict, judge


@pytest.mark.parametrize("setup", QUICK, ids=str)
def test_no_result_is_wrong_and_no_easy_problem_is_given_up(setup):
    found = [judge(setup, seed) for seed in range(QUICK[setup])]
    assert [line for verdict, line in found if verdict in FAULTS] == []
    assert sum(verdict is Verdict.RIGHT for verdict, _ in found) > len(found) / 2
