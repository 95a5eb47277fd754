import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, M, N, assert_close, assert_gradient, normal
from tests.kernels.catalogue import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_gram_follows_the_formula(name, dtype):
    build, oracle = KERNELS[name]
    x, z = normal(0, N, D), normal(1, M, D)
    matrix = rk.gram(build(), x, z)
    assert matrix.dtype == dtype
    assert_close(matrix, oracle(x, z))


@pytest.mark.parametrize("name", KERNELS)
def test_every_route_through_a_kernel_agrees_under_plain_jit(name):
    build, oracle = KERNELS[name]
    x, z, v = normal(0, N, D), normal(1, M, D), normal(2, M)

    @jax.jit
    def routes(kernel, x, z, v):
        return kernel(x[0], z[0]), rk.diagonal(kernel, x), rk.matvec(kernel, x, z, v)

    assert all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(build()))
    value, diagonal, product = routes(build(), x, z, v)
    assert_close(value, oracle(x, z)[0, 0])
    assert_close(diagonal, np.diag(oracle(x, x)))
    assert_close(product, oracle(x, z) @ np.asarray(v))


@pytest.mark.parametrize(
    "name", ["rbf per feature", "matern 1/2", "rational quadratic", "periodic", "algebra"]
)
def test_gradient_in_the_parameters_and_points(name, x64):
    inputs = (KERNELS[name][0](), normal(0, N, D), normal(1, M, D))
    v = np.asarray(normal(2, M))
    gradient = jax.jit(jax.grad(lambda inputs: rk.matvec(*inputs, v).sum()))(inputs)
    assert_gradient(gradient, lambda inputs: np.sum(np.asarray(rk.gram(*inputs)) @ v), inputs)


def test_rational_quadratic_does_not_round_away_at_large_alpha():
    assert_close(rk.RationalQuadratic(alpha=1e8)(jnp.zeros(1), jnp.ones(1)), 0.606531)


def test_periodic_repeats_along_each_feature():
    assert_close(rk.gram(rk.Periodic(1.0), jnp.array([[0.0, 0], [1, 0], [0, 1]])), np.ones((3, 3)))


def test_polynomial_without_an_offset():
    x, z = normal(0, N, D), normal(1, M, D)
    assert_close(rk.gram(rk.Polynomial(3, offset=0.0), x, z), oracles.linear(x, z) ** 3)


def test_gradient_is_finite_at_zero_distance():
    x = jnp.array([[0.0, 0], [1, 0]])
    gradient = jax.jit(jax.grad(lambda kernel: rk.gram(kernel, x).sum()))(rk.Matern(1.5))
    assert_close(gradient.lengthscale, 1.06153)


@pytest.mark.parametrize("route", ["call", "matvec"])
@pytest.mark.parametrize(("nu", "expected"), [(None, 0.25), (1.5, 0.75), (2.5, 5 / 12)])
def test_second_derivative_at_equal_points(nu, expected, route):
    kernel = rk.RBF(2.0) if nu is None else rk.Matern(nu, 2.0)

    def value(x, z):
        if route == "call":
            return kernel(x, z)
        return rk.matvec(kernel, x[None], z[None], jnp.ones(1))[0]

    point = jnp.array([0.3, -1.0])
    assert_close(jax.jit(jax.jacfwd(jax.grad(value), 1))(point, point), expected * np.eye(2))


@pytest.mark.parametrize("nu", [1.0, 0.7, -0.5])
def test_matern_needs_a_half_integer(nu):
    with pytest.raises(ValueError, match="nu"):
        rk.Matern(nu)


def test_precomputed_looks_up_indices():
    x = normal(0, 6, D)
    matrix = oracles.rbf(x, x)
    kernel = rk.Precomputed(jnp.asarray(matrix))
    rows, columns = np.array([4, 0, 0, 5]), np.array([1, 4])
    assert_close(rk.gram(kernel, rows, columns), matrix[np.ix_(rows, columns)])
    assert_close(
        rk.ridge(kernel, rows, jnp.arange(4.0), 0.5).predict(columns),
        oracles.ridge_predictions(oracles.rbf, x[rows], np.arange(4), 0.5, x[columns]),
        2e-3,
    )
    with pytest.raises(ValueError, match="17"):
        rk.gram(kernel, rows, np.array([1, 17]))
