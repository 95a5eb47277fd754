"""The inputs that break kernel libraries, on every way to fit and in both float types.

All cases have ten rows, so each way compiles once. A shorter example is filled up with rows of
weight 0. The faults of kernel values alone are tested beside `gram`.
"""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxrkhs as rk
from jaxrkhs import estimators
from tests import oracles
from tests.helpers import assert_close, assert_predictions, compilations

X = np.array([0.0, 1, 2, 2, 4, 5, 7, 8, 9, 11])[:, None]
Y = np.array([1.0, -1, 2, 3, -2, 1, 1, -3, 2, -1])
QUERIES = np.array([0.0, 1, 2, 3, 6, 10])[:, None]


def by_verb(verb, on_centers=False, **options):
    def fit(kernel, x, y, weights, reg):
        centers = {"centers": x} if on_centers else {}
        found = verb(kernel, x, y, reg=reg, weights=weights, intercept=True, **centers, **options)
        return found.predict

    return fit


def by_margin(kernel, x, y, weights, reg, classify=False):
    size = np.abs(y).max()
    verb = partial(rk.svm, C=1 / reg) if classify else partial(rk.svr, C=size / reg, epsilon=0)
    y = np.sign(y) if classify else y
    found = verb(kernel, x, y, weights=weights, intercept=True, tol=1e-6)
    f = found.function  # With all ten centres again, as each number of them compiles.
    padding = (0, len(X) - len(f.centers))
    centers = np.pad(np.asarray(f.centers), (padding, (0, 0)), mode="edge")
    whole = rk.Function(kernel, centers, np.pad(np.asarray(f.coefficients), padding))
    return lambda z: whole(z) + found.intercept


def by_path(kernel, x, y, weights, reg):
    return rk.ridge_path(kernel, x, y, [1.0], weights=weights, intercept=True).solution(reg).predict


def by_descend(kernel, x, y, weights, reg):
    def functional(f):
        return jnp.sum(weights * (f.at_centers() - y) ** 2) + reg * rk.squared_norm(f)

    return rk.descend(functional, rk.Function(kernel, x, np.zeros(len(y)))).predict


def by_estimator(name, kernel, x, y, weights, reg):
    options = {"alpha": reg} if name == "KernelRidge" else {"C": 1 / reg, "tol": 1e-5}
    model = getattr(estimators, name)(kernel=kernel, **options)
    if name in ("KernelRidge", "SVR"):
        return model.fit(x, y, weights).predict
    return (
        model.set_params(tol=1e-5 if name == "SVC" else None)
        .fit(x, y > 0, weights)
        .decision_function
    )


squares = partial(rk.fit, loss=optax.l2_loss)
LEAST_SQUARES = {
    "cholesky": by_verb(rk.ridge),
    "cg": by_verb(rk.ridge, solver=rk.CG()),
    "descent": by_verb(rk.ridge, solver=rk.Descent()),
    "centers": by_verb(rk.ridge, True),
    "newton": by_verb(squares),
    "newton on centers": by_verb(squares, True),
    "path": by_path,
}
REGRESSION = LEAST_SQUARES | {"svr": by_margin, "descend": by_descend}
VERBS = REGRESSION | {"svm": partial(by_margin, classify=True)}
NAMES = "KernelRidge", "SVR", "SVC", "KernelLogisticRegression"
WAYS = VERBS | {name: partial(by_estimator, name) for name in NAMES}


class Way:
    """One way to fit, in one float type."""

    def __init__(self, name, dtype):
        self.name, self.dtype = name, np.dtype(dtype)
        self.tolerance = 5e-3 if dtype == "float32" or name.lower().startswith("sv") else 1e-5

    def needs(self, ways):
        if self.name not in ways:
            pytest.skip("This fault cannot reach it.")

    def floats(self, values):
        return np.asarray(values, self.dtype)

    def model(self, x=X, y=Y, weights=(1.0,) * 10, reg=0.5, lengthscale=1.0):
        x = self.floats(x) if isinstance(x, np.ndarray) and x.dtype == float else x
        kernel = rk.RBF(self.floats(lengthscale))
        return WAYS[self.name](kernel, x, self.floats(y), self.floats(weights), reg)

    def predictions(self, *args, queries=QUERIES, **options):
        return np.asarray(self.model(*args, **options)(self.floats(queries)))

    def short(self, x, y, **options):
        weights = np.arange(10) < len(x)
        return self.predictions(np.resize(x, (10, 1)), np.resize(y, 10), weights, **options)

    def assert_usual(self, predictions):
        assert_close(predictions, self.predictions(), self.tolerance)


@pytest.fixture(
    scope="module", params=[(n, t) for n in WAYS for t in ("float32", "float64")], ids="-".join
)
def setting(request):
    return Way(*request.param)


@pytest.fixture
def way(setting):
    with jax.enable_x64(setting.dtype == np.float64):
        yield setting


def test_distances_do_not_cancel_far_from_the_origin(way):
    way.assert_usual(way.predictions(X + 30000, queries=QUERIES + 30000))


def test_one_query_does_not_change_another(way):
    queries = np.vstack([QUERIES[:-1], [[1e6]]])
    assert_close(way.predictions(queries=queries)[:-1], way.predictions()[:-1], 1e-5)


def test_timestamps_are_right_or_refused(way):
    times = pd.DataFrame(1.8e9 + 10 * X)
    if way.dtype == np.float32 and way.name in VERBS:
        with pytest.raises(ValueError, match="Shift the data.*x64"):
            way.model(times, lengthscale=10)
    else:
        way.assert_usual(way.model(times.to_numpy().tolist(), lengthscale=10)(1.8e9 + 10 * QUERIES))


def test_integers_do_not_wrap_and_lists_and_frames_are_arrays(way):
    pixels, queries = (20 * X).astype(np.uint8), (20 * QUERIES).astype(np.uint8)
    for kind in (np.asarray, np.ndarray.tolist, pd.DataFrame):
        way.assert_usual(way.model(kind(pixels), lengthscale=20)(kind(queries)))


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_the_median_lengthscale_makes_the_units_of_x_irrelevant(way, unit):
    def predictions(unit):
        scale = rk.median_lengthscale(way.floats(unit * X))
        return way.predictions(unit * X, lengthscale=scale, queries=unit * QUERIES)

    assert_close(predictions(unit), predictions(1), way.tolerance)


def test_a_weight_of_zero_removes_a_row_and_of_two_doubles_it(way):
    weighted = way.predictions(weights=[2, 1, 1, 1, 1, 1, 1, 1, 1, 0])
    rows = [0, *range(9)]
    assert_close(weighted, way.predictions(X[rows], Y[rows]), way.tolerance)


def test_weights_that_are_all_zero_are_refused(way):
    way.needs(WAYS.keys() - {"descend"})
    with pytest.raises(ValueError, match="zero"):
        way.model(weights=np.zeros(10))


def test_a_query_of_another_width_is_refused(way):
    with pytest.raises(ValueError, match=r"\b3\b.*\b1\b"):
        way.predictions(queries=np.zeros((1, 3)))


def test_no_query_rows(way):
    way.needs(VERBS)
    assert way.predictions(queries=QUERIES[:0]).shape == (0,)


def test_new_values_compile_nothing(way):
    way.predictions()
    with compilations() as seen:
        for lengthscale in (0.7, 1.3):
            way.predictions(y=-Y, lengthscale=lengthscale, reg=lengthscale)
    assert seen == []


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_the_answer_scales_with_the_targets(way, size):
    way.needs([*REGRESSION, "KernelRidge"])
    way.assert_usual(way.predictions(y=size * Y) / size)


def test_repeated_rows_and_centers(way):
    way.needs(LEAST_SQUARES)
    expected = oracles.ridge_predictions(oracles.rbf, X, Y, 0.5, QUERIES, intercept=True)
    assert_predictions(way.predictions(), expected)


def test_the_intercept_is_not_penalised(way):
    way.needs(LEAST_SQUARES)
    expected = oracles.rbf(QUERIES, X[:3]) @ [-0.536289, 0, 0.536289]
    assert_close(way.short(X[:3], [100, 101, 102], reg=1.0) - 101, expected, 1e-3)


def test_contradictions_without_regularisation_are_averaged_or_reported(way):
    way.needs(LEAST_SQUARES)
    with warnings.catch_warnings():
        warnings.simplefilter("error", rk.ConvergenceWarning)
        try:
            fitted = way.short([0.0, 0.0, 1.0], [1, 3, 5], reg=1e-8)[:2]
        except (ValueError, rk.ConvergenceWarning) as error:
            assert "reg" in str(error)
        else:
            assert_close(fitted, [2, 5], 1e-3)
