"""scikit-learn's own checks."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxrkhs.estimators import SVC, SVR, KernelLogisticRegression, KernelRidge


def expected_failures(estimator):
    """Those that scikit-learn's `SVC` and `SVR` have too."""
    if not isinstance(estimator, SVC | SVR):
        return {}
    reason = 'gamma="scale" ignores weights, and the check asks for more than tol does'
    return {f"check_sample_weight_equivalence_on_{k}_data": reason for k in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore:Can't check dok sparse matrix")
@parametrize_with_checks(
    [KernelRidge(), KernelLogisticRegression(), SVC(), SVR()],
    expected_failed_checks=expected_failures,
)
def test_check(estimator, check):
    check(estimator)
