import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import (
    N,
    assert_close,
    assert_gradient,
    compilations,
    normal,
    regression,
    uneven_weights,
)
from tests.selection import exact

SQUARE = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
DENSE = [
    rk.loo_residuals,
    rk.log_marginal_likelihood,
    lambda kernel, x, y, reg, **more: rk.ridge_path(kernel, x, y, [reg], **more).loo_mse,
]
NAMES = ["loo", "likelihood", "path"]


@pytest.mark.parametrize("intercept", [False, True])
def test_residuals_are_those_of_refits(intercept, dtype):
    (x, y, _), weights = regression(), uneven_weights()
    residuals = rk.loo_residuals(rk.RBF(), x, y + 5, 0.25, weights=weights, intercept=intercept)
    assert residuals.dtype == dtype
    assert_close(residuals, exact.refitted_residuals(1.0, x, y + 5, 0.25, weights, intercept))


def test_the_likelihood_is_that_of_a_normal_distribution(dtype):
    x, y, _ = regression()
    for weights in (None, uneven_weights()):
        value = rk.log_marginal_likelihood(rk.RBF(), x, y, 0.25, weights=weights)
        assert value.dtype == dtype
        assert_close(value, exact.likelihood(1.0, x, y, 0.25, weights))


def test_float32_data_keep_their_accuracy_when_reg_is_tiny_or_zero():
    x, y, _ = regression()
    for lengthscale, reg in [(4.0, 2.0**-22), (1.0, 0.0)]:
        arguments = rk.RBF(lengthscale), x, y, reg
        assert_close(rk.loo_residuals(*arguments), exact.refitted_residuals(lengthscale, x, y, reg))
        assert_close(
            rk.log_marginal_likelihood(*arguments), exact.likelihood(lengthscale, x, y, reg)
        )


def test_a_row_of_weight_zero_changes_nothing_whatever_its_target():
    (x, y, _), weights = regression(), uneven_weights()
    wild = jnp.where(weights > 0, y, 1e30)
    for reg in (0.0, 0.25):
        residuals = rk.loo_residuals(rk.RBF(), x, wild, reg, weights=weights)[weights > 0]
        rest = x[weights > 0], y[weights > 0], reg, weights[weights > 0]
        assert_close(residuals, exact.refitted_residuals(1.0, *rest))
        value = rk.log_marginal_likelihood(rk.RBF(), x, wild, reg, weights=weights)
        assert_close(value, exact.likelihood(1.0, *rest))


@pytest.mark.parametrize("reg", [0.5, np.arange(1, 10) / 8], ids=["one reg", "one each"])
def test_more_targets_than_rows(reg):
    y = normal(0, 4, 9)
    residuals = rk.loo_residuals(rk.RBF(), SQUARE, y, reg, intercept=True)
    assert_close(residuals, exact.refitted_residuals(1.0, SQUARE, y, reg, intercept=True))
    value = rk.log_marginal_likelihood(rk.RBF(), SQUARE, y, reg)
    assert_close(value, exact.likelihood(1.0, SQUARE, y, reg))


def test_a_matrix_of_several_tiles(x64):
    x, y, _ = regression(1001)
    weights = np.asarray(uneven_weights(1001)) + 0.5

    def dense(lengthscale):
        inverse = np.linalg.inv(oracles.rbf(x, x, lengthscale) + np.diag(0.1 / weights))
        return inverse @ y / np.diag(inverse)

    def residuals(lengthscale):
        return rk.loo_residuals(rk.RBF(lengthscale), x, y, 0.1, weights=weights)

    value, slope = jax.jvp(residuals, (0.7,), (1.0,))
    assert_close(value, dense(0.7))
    assert_close(slope, oracles.directional_derivative(dense, 0.7, 1.0), 1e-6)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in tree])


def all_criteria(inputs):
    lengthscale, x, y, reg, weights = inputs
    kernel, options = rk.RBF(lengthscale), dict(weights=weights, intercept=True)
    return (
        jnp.sin(rk.loo_residuals(kernel, x, y, reg, **options)).sum()
        + rk.log_marginal_likelihood(kernel, x, y, reg, weights=weights)
        + rk.ridge_path(kernel, x, y, reg * jnp.array([1.0, 2.0]), **options).loo_mse.sum()
    )


def all_exact(inputs):
    lengthscale, x, y, reg, weights = inputs
    return (
        np.sin(exact.refitted_residuals(*inputs, True)).sum()
        + exact.likelihood(*inputs)
        + sum(exact.refitted_mse(lengthscale, x, y, r, weights, True) for r in (reg, 2 * reg))
    )


def test_first_and_second_derivatives_also_at_repeated_eigenvalues(x64):
    y, gradient = np.array([1.0, -2, 0.5, 3]), jax.jit(jax.grad(all_criteria))
    second = jax.jit(lambda inputs, direction: jax.jvp(gradient, (inputs,), (direction,))[1])
    for lengthscale, x, weights in [
        (1.0, np.asarray(normal(0, 4, 2)), np.array([0.5, 1, 2, 3])),
        (1.0, SQUARE, np.ones(4)),
        (1e-2, SQUARE, np.ones(4)),
    ]:
        inputs = np.array(lengthscale), x, y, np.array(0.3), weights
        assert_gradient(gradient(inputs), all_exact, inputs, 1e-5)
        direction = oracles.random_direction(inputs)
        expected = oracles.directional_derivative(lambda i: flat(gradient(i)), inputs, direction)
        assert_close(flat(second(inputs, direction)), expected, 1e-6)


def test_a_second_derivative_with_a_reg_for_each_target(x64):
    y, regs = normal(0, 4, 2), np.array([0.1, 0.5])

    def total(t):
        arguments = rk.RBF(t), SQUARE, y, t * regs
        return rk.log_marginal_likelihood(*arguments) + rk.loo_residuals(*arguments).sum()

    def expected(t):
        arguments = t, SQUARE, y, t * regs
        return exact.likelihood(*arguments) + exact.refitted_residuals(*arguments).sum()

    bend = (expected(1 + 1e-4) - 2 * expected(1.0) + expected(1 - 1e-4)) / 1e-8
    assert_close(jax.jit(jax.grad(jax.grad(total)))(1.0), bend, 1e-5)


def test_the_derivative_in_a_weight_of_zero(x64):
    y, weights = np.array([1.0, -2, 0.5, 3]), np.array([0.0, 1, 2, 3])
    direction = np.eye(4)[0]
    residuals = lambda w: rk.loo_residuals(rk.RBF(), SQUARE, y, 0.3, weights=w)  # noqa: E731
    expected = oracles.directional_derivative(
        lambda w: exact.refitted_residuals(1.0, SQUARE, y, 0.3, w), weights, direction
    )
    assert_close(jax.jvp(residuals, (weights,), (direction,))[1], expected, 1e-6)


def test_vmap_of_a_float32_gradient():
    (x, y, _), lengthscales = regression(), np.array([0.5, 2.0], np.float32)
    gradient = jax.grad(lambda kernel: rk.log_marginal_likelihood(kernel, x, y, 2.0**-10))
    slopes = jax.jit(jax.vmap(gradient))(jax.vmap(rk.RBF)(lengthscales)).lengthscale
    reference = lambda lengthscale: exact.likelihood(lengthscale, x, y, 2.0**-10)  # noqa: E731
    expected = [oracles.directional_derivative(reference, float(s), 1.0) for s in lengthscales]
    np.testing.assert_allclose(slopes, expected, rtol=1e-4)


@pytest.mark.parametrize("call", DENSE, ids=NAMES)
def test_failure_is_loud(call):
    x, y = np.array([0, 0, 1], np.float32), np.array([1, 3, 5], np.float32)
    with pytest.raises(ValueError, match="Raise reg"):
        call(rk.RBF(), x, y, 0.0)
    with pytest.raises(ValueError, match="reg"):
        call(rk.RBF(), x, y, -1.0)
    with pytest.raises(ValueError, match="all zero"):
        call(rk.RBF(), x, y, 1.0, weights=np.zeros(3))
    compiled = jax.jit(lambda x, reg: call(rk.RBF(), x, y, reg))
    assert np.isfinite(compiled(x, 1.0)).all()
    assert np.isnan(compiled(x, 0.0)).all()
    assert np.isnan(compiled(9 * y, -0.5)).all()
    many = np.linspace(0, 1, 500_000, dtype=np.float32)
    with pytest.raises(ValueError, match=r"GB.*CG"):
        call(rk.RBF(), many, many, 0.1)


@pytest.mark.parametrize("call", DENSE[:2], ids=NAMES[:2])
def test_new_values_do_not_recompile(call):
    x, y, _ = regression(N)
    call(rk.RBF(1.0), x, y, 0.1)
    with compilations() as seen:
        call(rk.RBF(2.0), x, y, 0.2)
    assert not seen
