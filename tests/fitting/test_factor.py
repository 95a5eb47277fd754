import jax
import numpy as np
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import (
    PREDICTION_TOLERANCE,
    N,
    assert_close,
    assert_gradient,
    normal,
    regression,
)


def exact(lengthscale, reg, x, v, z):
    """The solve, the log determinant and the variances."""
    system = oracles.rbf(x, x, lengthscale) + float(reg) * np.eye(len(x))
    cross = oracles.rbf(x, z, lengthscale)
    variance = 1 - np.sum(cross * np.linalg.solve(system, cross), axis=0)
    return np.linalg.solve(system, v), np.linalg.slogdet(system)[1], variance


@pytest.mark.parametrize(("n", "columns"), [(N, ()), (2603, (2,))])
def test_solve_logdet_and_variance(n, columns, dtype):
    x, _, z = regression(n)
    v, factor = normal(3, n, *columns), rk.factor(rk.RBF(0.5), x, 0.5)
    results = factor.solve(v), factor.logdet, factor.variance(z)
    for actual, expected in zip(results, exact(0.5, 0.5, x, v, z), strict=True):
        assert_close(actual, expected, PREDICTION_TOLERANCE[dtype.name])


def test_a_variance_is_never_negative():
    x, _, _ = regression()
    variance = rk.factor(rk.RBF(2.0), x, 1e-5).variance(x)
    assert np.all((variance >= 0) & (variance < 1e-3))


@pytest.mark.parametrize("lengthscale", [1.0, 1e-3], ids=["distinct", "repeated eigenvalues"])
def test_derivatives(lengthscale, x64):
    def total(inputs):
        lengthscale, reg, x, v, z = inputs
        factor = rk.factor(rk.RBF(lengthscale), x, reg)
        return factor.solve(v).sum() + factor.logdet + factor.variance(z).sum()

    inputs = (lengthscale, 0.3, *regression())
    gradient = jax.jit(jax.grad(total))(inputs)
    assert_gradient(gradient, lambda inputs: sum(map(np.sum, exact(*inputs))), inputs, 1e-5)
