import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import (
    D,
    M,
    N,
    assert_close,
    assert_predictions,
    normal,
    placeholder,
    rbf_values,
    temporary_bytes,
)


def function(seed, m, *outputs):
    return rk.Function(rk.RBF(), normal(seed, m, D), normal(seed + 1, m, *outputs))


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_evaluation_and_inner_products(outputs):
    f, g = function(0, N, *outputs), function(2, M, *outputs)
    z, rows = g.centers, np.array([5, 0, 5])
    assert_close(f(z), rbf_values(f, z))
    assert_close(f(z[0]), rbf_values(f, z)[0])
    assert_close(f.at_centers(), rbf_values(f, f.centers))
    assert_close(f.at_centers(rows), rbf_values(f, f.centers)[rows])
    assert_close(rk.inner(f, g), np.vdot(g.coefficients, rbf_values(f, z)))
    assert_close(rk.norm(f), np.sqrt(np.vdot(f.coefficients, rbf_values(f, f.centers))))


def test_scalar_points():
    f = rk.Function(rk.RBF(), jnp.array([0.0, 1.0]), jnp.array([1.0, 2.0]))
    assert_close(f(0.5), 3 * 0.882497)
    assert_close(f(jnp.array([0.5])), [3 * 0.882497])


def test_arithmetic_is_pointwise():
    f, g, z = function(0, N), function(2, M), normal(4, M, D)
    a, b = rbf_values(f, z), rbf_values(g, z)
    assert_close(rbf_values(f + g, z), a + b, 1e-6)
    assert_close(rbf_values(-f / 4 - 3 * g, z), -a / 4 - 3 * b, 1e-6)
    assert_close(rbf_values(jnp.asarray(2.0) * f, z), 2 * a, 1e-6)


def test_sums_on_the_same_centers_do_not_grow():
    f = function(0, N)
    assert (f + 2 * f - function(0, N)).centers.shape == (N, D)


@pytest.mark.parametrize("build", [lambda: rk.RBF(2.0), lambda: rk.Matern(1.5)])
@pytest.mark.parametrize("combine", [lambda f, g: f + g, lambda f, g: rk.inner(f, g)])
def test_functions_of_different_kernels_do_not_mix(combine, build):
    f = function(0, N)
    with pytest.raises(ValueError, match="kernel"):
        combine(f, rk.Function(build(), f.centers, f.coefficients))


def test_mixing_gives_nan_where_only_traced_values_differ():
    mix = jax.jit(lambda f, g: jnp.stack([rk.inner(f, g), (f + g)(f.centers[0])]))
    f = function(0, N)
    assert np.all(np.isfinite(mix(f, f)))
    assert np.all(np.isnan(mix(f, rk.Function(rk.RBF(2.0), f.centers, f.coefficients))))


def test_mean_embedding():
    x, z, weights = normal(0, N, D), normal(1, M, D), np.arange(N) / np.arange(N).sum()
    matrix = oracles.rbf(z, x)
    assert_close(rk.mean_embedding(rk.RBF(), x)(z), matrix.mean(axis=1))
    assert_close(rk.mean_embedding(rk.RBF(), x, jnp.asarray(weights))(z), matrix @ weights)


@pytest.mark.parametrize("unbiased", [True, False])
def test_mmd2(unbiased):
    x, z = normal(0, N, D), normal(1, M, D) + 1

    def within(points):
        matrix = oracles.rbf(points, points)
        return matrix[~np.eye(len(points), dtype=bool)].mean() if unbiased else matrix.mean()

    expected = within(x) + within(z) - 2 * oracles.rbf(x, z).mean()
    assert_close(rk.mmd2(rk.RBF(), x, z, unbiased=unbiased), expected)


def test_mmd2_never_stores_the_matrix():
    points = placeholder(200_000, D)
    assert temporary_bytes(jax.grad(rk.mmd2, 1), rk.RBF(), points, points) < 5e8


def test_a_square_never_comes_out_negative():
    for seed in range(10):
        x = normal(seed, 30, D)
        shuffled = np.random.default_rng(seed).permutation(np.asarray(x))
        difference = rk.mean_embedding(rk.RBF(), x) - rk.mean_embedding(rk.RBF(), shuffled)
        assert 0 <= rk.norm(difference) < 1e-3
        assert 0 <= rk.squared_norm(difference) < 1e-6


def test_projection_is_the_interpolant_on_the_centers(dtype):
    f, centers = function(0, N), normal(2, M, D)
    projected = rk.project(f, centers)
    expected = oracles.ridge_predictions(oracles.rbf, centers, rbf_values(f, centers), 0, f.centers)
    assert projected.centers.shape == centers.shape
    assert_predictions(projected(f.centers), expected)


def test_projection_ignores_repeated_centers():
    f = rk.Function(rk.RBF(), jnp.array([[0.3], [2.0]]), jnp.array([1.0, -2.0]))
    centers, z = jnp.array([[0.0], [0.0], [1.0]]), normal(0, M, 1)
    expected = oracles.ridge_predictions(oracles.rbf, centers[1:], rbf_values(f, centers[1:]), 0, z)
    assert_predictions(rk.project(f, centers)(z), expected)


def test_selected_centers_are_rows_that_reach_every_cluster():
    # Uniform sampling would miss the clusters of a single point.
    cluster = np.maximum(np.arange(300) - 294, 0)
    x = np.asarray(normal(0, 300, D)) / 1000 + 10 * cluster[:, None].astype(np.float32)
    centers = rk.select_centers(rk.RBF(), x, 8, key=jax.random.key(0))
    assert centers.shape == (8, D)
    distances = oracles.squared_distances(centers, x)
    assert np.all(distances.min(axis=1) == 0)
    assert len(set(distances.argmin(axis=1))) == 8
    assert set(cluster[distances.argmin(axis=1)]) == set(range(6))
    assert np.array_equal(centers, rk.select_centers(rk.RBF(), x, 8, key=jax.random.key(0)))


def test_selecting_more_centers_than_the_rank_still_gives_rows():
    x = np.repeat(np.asarray(normal(0, 3, D)), 100, axis=0)
    centers = rk.select_centers(rk.RBF(), x, 8, key=jax.random.key(0))
    assert np.array_equal(np.unique(centers, axis=0), np.unique(x, axis=0))
