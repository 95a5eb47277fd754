"""A few hundred cases of the sweep."""

import pytest

from tests.sweep.draws import Setup
from tests.sweep.setups import F32, QUICK
from tests.sweep.verdicts import FAULTS, Verdict, judge

# Cases that only one of the solvers' safeguards gets right, by what makes them hard.
HARD = {
    "error off the rows": (Setup("descent", "rbf", 100, 3, F32, True), [170, 684, 771]),
    "intercept beside a large reg": (Setup("huber_descent", "rbf", 100, 3, F32, True), [168, 544]),
    "rounding on flat rows": (Setup("huber_descent", "rbf", 100, 3, F32, True), [64, 194, 511]),
    "gains that rounding hides": (Setup("huber_descent", "rbf", 100, 3, F32, True), [481, 560]),
    "a sum that drifts": (Setup("svm", "rbf", 100, 3, F32, True), [286]),
    "steps below rounding": (Setup("batches", "rbf", 120, 3, F32, True), [371]),
    "batches that see J fall": (Setup("batches", "rbf", 120, 3, F32, True), [513]),
    "jitter on flat rows": (Setup("logistic_centers", "matern32", 200, 4, F32, True), [37]),
    "jitter on close centres": (Setup("centers", "rational", 200, 4, F32, True), [1335, 1694]),
    "targets far from 0": (Setup("centers", "rational", 200, 4, F32, True), [366, 881]),
    "points far from the centres": (Setup("centers", "rational", 200, 4, F32, True), [1960]),
    "classes that move alike": (Setup("softmax_centers", "rbf", 100, 3, F32, True), [156, 488]),
}


@pytest.mark.parametrize("setup", QUICK, ids=str)
def test_no_result_is_wrong_and_no_easy_problem_is_given_up(setup):
    found = [judge(setup, seed) for seed in range(QUICK[setup])]
    assert [line for verdict, line in found if verdict in FAULTS] == []
    assert sum(verdict is Verdict.RIGHT for verdict, _ in found) > len(found) / 2


@pytest.mark.parametrize("setup, seeds", HARD.values(), ids=HARD)
def test_hard_cases_are_right_or_say_that_they_did_not_converge(setup, seeds):
    found = [judge(setup, seed) for seed in seeds]
    assert [line for verdict, line in found if verdict in (*FAULTS, Verdict.UNDECIDED)] == []
