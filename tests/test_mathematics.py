"""The theory of reproducing kernel Hilbert spaces, one statement a test."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, M, N, assert_close, assert_predictions, normal, rbf_values, regression

pytestmark = pytest.mark.usefixtures("x64")
seeds = st.integers(0, 2**31)


def function(seed, m=N):
    return rk.Function(rk.RBF(), normal(seed, m, D), normal(seed + 1, m))


@given(seeds, st.floats(0.1, 10))
def test_a_kernel_is_symmetric_and_positive_definite(seed, scale):
    kernel = rk.Matern(1.5, scale) * rk.Periodic(scale) + rk.RationalQuadratic(scale)
    matrix = np.asarray(rk.gram(kernel, normal(seed, N, D)))
    assert_close(matrix, matrix.T)
    assert np.linalg.eigvalsh(matrix)[0] > -1e-10


@given(seeds)
def test_the_inner_product_and_its_norm(seed):
    f, g = function(seed), function(seed + 2, M)
    expected = np.vdot(f.coefficients, rbf_values(g, f.centers))
    assert float(rk.inner(f, g)) == pytest.approx(expected, abs=1e-9)
    assert float(rk.inner(g, f)) == pytest.approx(expected, abs=1e-9)
    assert_close(rk.squared_norm(f), rk.inner(f, f))
    assert abs(expected) <= rk.norm(f) * rk.norm(g)


@given(seeds)
def test_the_reproducing_property(seed):
    f, point = function(seed), normal(seed + 2, D)
    assert_close(rk.inner(f, rk.representer(f.kernel, point)), f(point), 1e-8)


def test_a_feature_map_gives_a_kernel():
    x = normal(0, N, D)
    kernel = rk.Mapped(rk.Linear(), lambda point: jnp.outer(point, point).ravel())
    assert_close(rk.gram(kernel, x), oracles.linear(x, x) ** 2)


@pytest.mark.parametrize("x", [-1.5, 0.0, 0.7])
def test_the_rbf_features(x):
    expected = [math.exp(-(x**2) / 2) * x**t / math.sqrt(math.factorial(t)) for t in range(61)]
    assert_close(rk.rbf_features(x, 60), expected)


def test_the_rbf_features_do_not_overflow():
    with jax.enable_x64(False):
        assert_close(rk.rbf_features(20.0, 800) @ rk.rbf_features(21.0, 800), np.exp(-0.5), 1e-3)


def test_the_rbf_expansion_and_the_norm_of_its_weights():
    f = rk.Function(rk.RBF(), normal(0, N), normal(1, N))
    features = jax.vmap(lambda point: rk.rbf_features(point, 60))(f.centers)
    assert_close(features @ features.T, oracles.rbf(f.centers, f.centers))
    w = f.coefficients @ features
    assert_close(f(0.7), w @ rk.rbf_features(0.7, 60))
    assert_close(rk.norm(f), np.linalg.norm(w))


@given(seeds)
def test_the_gradient_linearises_a_functional(seed):
    f, g, z = function(seed), function(seed + 2, M), normal(seed + 4, M, D)

    def functional(f):
        return jnp.sum(jnp.sin(f(z))) * jnp.log1p(rk.squared_norm(f))

    slope = oracles.directional_derivative(lambda e: functional(f + e * g), 0.0, 1.0, step=1e-6)
    assert float(rk.inner(rk.grad(functional)(f), g)) == pytest.approx(slope, rel=1e-6, abs=1e-6)


def test_the_gradient_of_the_squared_norm_is_twice_the_function():
    f = function(0)
    assert_close(rk.grad(rk.squared_norm)(f).coefficients, 2 * f.coefficients)


def test_the_gradient_of_an_evaluation_is_the_representer():
    point, z = normal(2, D), normal(3, M, D)
    gradient = rk.grad(lambda f: f(point))(function(0))
    assert_close(rbf_values(gradient, z), oracles.rbf(z, point[None])[:, 0])


def test_descent_on_the_squared_norm_shrinks_the_function():
    f, eta = function(0), 0.1
    solution = rk.descend(rk.squared_norm, f, optax.sgd(eta), tol=0, max_steps=3)
    assert_close(solution.function.coefficients, (1 - 2 * eta) ** 3 * f.coefficients)


def test_the_gradient_in_the_coefficients_has_a_factor_k_and_descends_more_slowly():
    x, y, _ = regression()
    matrix, start = oracles.rbf(x, x), rk.Function(rk.RBF(), x, jnp.zeros(N))

    def functional(f):
        return jnp.sum((f.at_centers() - y) ** 2) / 2 + rk.squared_norm(f) / 2

    ordinary = jax.jit(jax.grad(lambda a: functional(rk.Function(rk.RBF(), x, a))))
    coefficients = np.asarray(rk.grad(functional)(start).coefficients)
    assert_close(ordinary(start.coefficients), matrix @ coefficients)

    # Each descent steps by the inverse of its own largest curvature.
    top, a = np.linalg.eigvalsh(matrix)[-1], start.coefficients
    for _ in range(50):
        a = a - ordinary(a) / (top**2 + top)
    descended = rk.descend(functional, start, optax.sgd(1 / (top + 1)), tol=0, max_steps=50)
    best = oracles.ridge_objective(oracles.rbf, x, y, 1, x, *oracles.ridge(oracles.rbf, x, y, 1))
    slow = oracles.ridge_objective(oracles.rbf, x, y, 1, x, a)
    assert descended.objective - best < (slow - best) / 100


@given(seeds)
def test_a_function_splits_into_the_span_and_a_rest_that_vanishes_on_the_points(seed):
    f, x = function(seed), normal(seed + 2, M, D)
    spanned = rk.project(f, x)
    rest = f - spanned
    assert np.max(np.abs(rbf_values(rest, x))) < 1e-6
    assert abs(rk.inner(spanned, rest)) < 1e-6 * rk.squared_norm(f)
    assert_close(rk.squared_norm(spanned) + rk.squared_norm(rest), rk.squared_norm(f), 1e-6)


def test_the_representer_theorem_under_a_penalty_that_is_not_quadratic():
    x, y, _ = regression(M)

    def functional(f):
        return jnp.sum(jnp.log(jnp.cosh(f(x) - y))) + 2 * jnp.sqrt(1 + rk.squared_norm(f))

    def distance_from_span(f):
        return rk.norm(f - rk.project(f, x))

    start = function(7)
    assert distance_from_span(start) > 1
    assert functional(rk.project(start, x)) < functional(start)
    solution = rk.descend(functional, start, tol=1e-6)
    assert solution.converged
    assert distance_from_span(solution.function) < 1e-4 * rk.norm(solution.function)


def test_reg_is_the_alpha_of_scikit_learn_and_a_mean_loss_is_a_weight():
    x, y, z = regression()
    expected = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(x, y).predict(z)
    solution = rk.ridge(rk.RBF(), x, y, 0.1)
    assert_predictions(solution.predict(z), expected)
    assert solution.intercept == 0
    mean = rk.ridge(rk.RBF(), x, y, 0.1 / N, weights=jnp.full(N, 1 / N))
    assert_predictions(mean.predict(z), expected)


def test_the_textbook_functional_has_the_minimiser_of_ridge():
    x, y, _ = regression()
    lam = 0.5

    def functional(f):
        return jnp.sum((f(x) - y) ** 2) + lam / 2 * rk.squared_norm(f)

    descended = rk.descend(functional, rk.Function(rk.RBF(), x, jnp.zeros(N)))
    reference = rk.ridge(rk.RBF(), x, y, reg=lam / 2).function
    assert rk.norm(descended.function - reference) < 1e-4 * rk.norm(reference)
