import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import jaxrkhs as rk
from tests import oracles
from tests.helpers import (
    N,
    assert_close,
    assert_gradient,
    assert_predictions,
    normal,
    regression,
    uneven_weights,
)
from tests.selection import exact

REGS = 4.0 ** np.arange(-8, 3, 2)


@pytest.mark.parametrize(
    ("dtype", "columns", "intercept"),
    [("float32", (), False), ("float64", (2,), True)],
    indirect=["dtype"],
)
def test_the_path_matches_refits(dtype, columns, intercept):
    (x, _, z), y = regression(), normal(5, N, *columns) + 3
    options = dict(weights=uneven_weights(), intercept=intercept)
    path = rk.ridge_path(rk.RBF(), x, y, REGS, **options)
    assert path.loo_mse.dtype == dtype
    expected = [exact.refitted_mse(1.0, x, y, reg, **options) for reg in REGS]
    assert_close(path.loo_mse, expected)
    reg = np.array([0.03, 0.7]) if columns else 0.03
    fit = path.solution(reg)
    assert fit.converged and fit.steps == 0
    assert_predictions(
        fit.predict(z), oracles.ridge_predictions(oracles.rbf, x, y, reg, z, **options)
    )


def test_a_solution_is_differentiable(x64):
    def total(inputs):
        lengthscale, reg, x, y, z = inputs
        return rk.ridge_path(rk.RBF(lengthscale), x, y, REGS).solution(reg).predict(z).sum()

    def expected(inputs):
        lengthscale, reg, x, y, z = inputs
        kernel = lambda a, b: oracles.rbf(a, b, lengthscale)  # noqa: E731
        return oracles.ridge_predictions(kernel, x, y, reg, z).sum()

    inputs = (0.8, 0.3, *regression())
    assert_gradient(jax.jit(jax.grad(total))(inputs), expected, inputs, 1e-5)


def test_too_many_rows_for_one_eigendecomposition():
    x = np.zeros(15_001, np.float32)
    with pytest.raises(ValueError, match="CG"):
        rk.ridge_path(rk.RBF(), x, x, REGS)


def test_the_median_lengthscale_scales_with_the_data():
    x = np.asarray(regression()[0])
    for scale in (1.0, 1e3, 1e-30, 1e30):
        assert_close(rk.median_lengthscale(np.float32(scale) * x), scale * np.median(pdist(x)))


def test_the_median_lengthscale_is_positive_with_repeated_rows():
    many = np.zeros((3000, 1), np.float32)
    assert rk.median_lengthscale(many) == 1
    many[1234] = 7
    assert rk.median_lengthscale(many) == 7
    assert rk.median_lengthscale([[3.0, 4.0]]) == 1
    sorted_rows = np.linspace(0, 1, 3000, dtype=np.float32)[:, None]
    assert_close(rk.median_lengthscale(sorted_rows), np.median(pdist(sorted_rows)), 0.05)


@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_the_median_lengthscale_of_odd_and_even_counts_and_its_derivative(n, x64):
    x = normal(n, n, 3)
    assert_close(rk.median_lengthscale(x), np.median(pdist(x)))
    assert_gradient(jax.grad(rk.median_lengthscale)(x), lambda x: np.median(pdist(x)), x)
