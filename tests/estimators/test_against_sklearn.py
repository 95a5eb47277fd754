"""The estimators beside scikit-learn's own, and what they add."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import exceptions, kernel_ridge, linear_model, svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV

import jaxrkhs as rk
from jaxrkhs.estimators import SVC, SVR, KernelLogisticRegression, KernelRidge, padding
from tests.helpers import compilations

rng = np.random.default_rng(0)
X, Z, W = rng.normal(size=(90, 4)), rng.normal(size=(50, 4)), rng.uniform(0.5, 2, 90)
Y = np.sin(X[:, 0]) + X[:, 1] / 2 + rng.normal(size=90) / 5
NAMES = np.array(["pear", "fig", "plum", "apple"])


def labels(k):
    return NAMES[np.digitize(Y, np.quantile(Y, np.arange(1, k) / (k + 1)))]


def points(kernel):
    return (rbf_kernel(X), rbf_kernel(Z, X)) if kernel == "precomputed" else (X, Z)


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "laplacian", "precomputed"])
def test_ridge(kernel):
    (x, z), kinds = points(kernel), (KernelRidge, kernel_ridge.KernelRidge)
    ours, theirs = (kind(0.3, kernel=kernel).fit(x, Y, W) for kind in kinds)
    assert_allclose(ours.predict(z), theirs.predict(z), atol=1e-7)
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=1e-7)
    assert_array_equal(ours.X_fit_, theirs.X_fit_)


@pytest.mark.parametrize(("k", "kernel"), [(2, "rbf"), (4, "rbf"), (3, "precomputed")])
def test_svc(k, kernel):
    (x, z), options = points(kernel), {"C": 3.0, "class_weight": "balanced", "tol": 1e-8}
    both = [kind(kernel=kernel, **options).fit(x, labels(k), W) for kind in (SVC, svm.SVC)]
    for name in ("classes_", "support_", "n_support_", "support_vectors_", "shape_fit_"):
        assert_array_equal(*(getattr(model, name) for model in both))
    for name in ("dual_coef_", "intercept_", "class_weight_"):
        assert_allclose(*(getattr(model, name) for model in both), atol=1e-3)
    for change in ({"break_ties": True}, {"break_ties": False}, {"decision_function_shape": "ovo"}):
        assert_array_equal(*(model.set_params(**change).predict(z) for model in both))
        assert_allclose(*(model.decision_function(z) for model in both), atol=1e-4)


@pytest.mark.parametrize("n", [90, 600], ids=["for each pair", "shared by the pairs"])
def test_many_features_take_a_stored_matrix(n):
    rng = np.random.default_rng(1)
    x, z, weights = np.tile(rng.normal(size=(n, 4)), 64), np.tile(Z, 64), rng.uniform(0.5, 2, n)
    y = np.digitize(x[:, 0] + rng.normal(size=n) / 3, [-0.4, 0.4])
    ours, theirs = (kind(tol=1e-8).fit(x, y, weights) for kind in (SVC, svm.SVC))
    assert_array_equal(ours.support_, theirs.support_)
    assert_allclose(ours.decision_function(z), theirs.decision_function(z), atol=1e-4)


def test_svr():
    ours, theirs = (kind(C=2.0, epsilon=0.2, tol=1e-8).fit(X, Y, W) for kind in (SVR, svm.SVR))
    assert_allclose(ours.predict(Z), theirs.predict(Z), atol=1e-4)
    assert_array_equal(ours.support_, theirs.support_)


def test_logistic_regression():
    """With K = L Lᵀ it is a linear model on the rows of L."""
    rows, y = np.linalg.cholesky(rbf_kernel(X, gamma=0.5)), labels(3)
    theirs = linear_model.LogisticRegression(tol=1e-10, max_iter=1000).fit(rows, y, 3 * W)
    ours = KernelLogisticRegression(C=3.0, gamma=0.5).fit(X, y, W)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(rows), atol=1e-5)
    assert_array_equal(ours.predict(X), theirs.predict(rows))


def test_a_class_without_weight_is_absent():
    y = labels(3)
    ours = SVC(gamma=0.5, tol=1e-8).fit(X, y, y != "fig")
    removed = SVC(gamma=0.5, tol=1e-8).fit(X[y != "fig"], y[y != "fig"])
    assert_allclose(ours.decision_function(Z), removed.decision_function(Z), atol=1e-4)


def test_our_kernels_centres_frames_and_pickles():
    model = KernelRidge(0.1, kernel=rk.Matern(1.5, 2.0), n_centers=20)
    model = pickle.loads(pickle.dumps(model.fit(pd.DataFrame(X), pd.Series(Y))))
    f, values = model.function_, model.predict(pd.DataFrame(Z))
    assert not jax.config.jax_enable_x64
    assert f.centers.shape == (20, 4) and values.dtype == f.coefficients.dtype == np.float64
    with jax.enable_x64(True):
        assert_allclose(f(Z), values, atol=1e-10)
        across, among = np.asarray(rk.gram(f.kernel, X, f.centers)), rk.gram(f.kernel, f.centers)
        exact = np.linalg.solve(across.T @ across + 0.1 * among, across.T @ Y)
    assert_allclose(model.dual_coef_, exact, atol=1e-4)


def test_float32_stays_float32():
    x = X.astype(np.float32)
    assert SVC().fit(x, labels(3)).decision_function(x).dtype == np.float32


def test_a_search_compiles_nothing_new():
    SVC().fit(X, labels(3)).predict(Z)
    with compilations() as seen:
        GridSearchCV(SVC(), {"C": [0.5, 5.0], "gamma": [0.1, "scale"]}, cv=4).fit(X, labels(3))
    assert not seen


def test_padding_is_slight_where_rows_are_costly():
    for n in range(4000, 100_000, 997):
        assert n <= padding.fit_size(n, 10) <= 1.032 * n
    assert len({padding.pair_size(n, 4000, 10) for n in range(2, 4001)}) <= 3


def test_a_short_fit_warns_in_scikit_learns_terms():
    for kind in (SVC, KernelLogisticRegression):
        with pytest.warns(exceptions.ConvergenceWarning, match="max_iter"):
            kind(C=100.0, max_iter=1).fit(X, labels(2))


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (SVC(probability=True), "probability"),
        (SVC(kernel="sigmoid"), "kernel"),
        (SVC(kernel=rbf_kernel), "kernel"),
        (SVC(kernel="precomputed"), "square"),
        (SVC(gamma="wide"), "gamma"),
        (SVR(kernel="poly", coef0=-1.0), "coef0"),
        (SVR(C=0), "C"),
        (KernelRidge(alpha=-1), "alpha"),
        (KernelRidge(kernel="poly", degree=2.5), "degree"),
        (KernelRidge(kernel_params={"gamma": 1}), "kernel_params"),
    ],
)
def test_what_we_lack_raises(model, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(X, np.sign(Y))


def test_the_core_does_not_load_scikit_learn():
    code = "import sys, jaxrkhs; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
