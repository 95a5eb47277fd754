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
    uneven_weights,
)


def exact(lengthscale, reg, x, v, z):
    """The solve, the log determinant and the variances."""
    system = oracles.rbf(x, x, lengthscale) + np.diag(np.broadcast_to(reg, len(x)))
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


def test_weights_divide_reg_and_zero_removes_a_row():
    (x, v, z), weights = regression(), np.asarray(uneven_weights())
    factor, kept = rk.factor(rk.RBF(0.5), x, 0.5, weights=weights), weights > 0
    solved, logdet, variance = exact(0.5, 0.5 / weights[kept], x[kept], v[kept], z)
    assert_close(factor.solve(v)[kept], solved)
    assert not factor.solve(v)[~kept].any()
    assert_close(factor.logdet, logdet)
    assert_close(factor.variance(z), variance)
    assert_close(factor.variance(z[0]), variance[0])
    assert factor.variance(z[:0]).shape == (0,)


def test_second_derivatives_under_vmap(x64):
    (x, v, z), weights = regression(), np.asarray(uneven_weights()) + 0.5

    def total(t):
        factor = rk.factor(rk.RBF(t), x, 0.3 * t, weights=weights**t)
        return factor.solve(v).sum() + factor.logdet + factor.variance(z).sum()

    def expected(t):
        return sum(map(np.sum, exact(t, 0.3 * t / weights**t, x, v, z)))

    t, h = np.array([0.5, 1.0]), 1e-4
    bends = [(expected(s + h) - 2 * expected(s) + expected(s - h)) / h**2 for s in t]
    assert_close(jax.jit(jax.vmap(jax.hessian(total)))(t), bends, 1e-5)


def test_a_breakdown_is_loud():
    x = np.array([0, 0, 1], np.float32)

    @jax.jit
    def results(reg):
        factor = rk.factor(rk.RBF(), x, reg)
        return factor.solve(x), factor.logdet, factor.variance(x)

    for reg in (0.0, 1e-8, 2e-7):
        with pytest.raises(ValueError, match="Raise reg"):
            rk.factor(rk.RBF(), x, reg)
        assert all(np.isnan(result).all() for result in results(reg))
