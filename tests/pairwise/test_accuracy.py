"""Float32 kernel values are within 1e-4 of the exact ones, wherever the data lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import assert_close

ONE_TILE, RAGGED_TILES = (150, 110), (2603, 4211)


def hostile(kind, n, m, d):
    """Points x and z, where each of z lies near one of x and the ends of both are paired."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, d)) / np.sqrt(d)
    gap = 1.0
    if kind == "far clusters":
        x += rng.choice([-3e4, 0, 50, 1e3], size=(n, 1))
    elif kind == "outliers":
        x[[0, -1]] += [[1e5], [-300]]
    elif kind == "long series":
        x[:, 0] += np.linspace(0, 2 * n, n)
    elif kind == "twins":
        x, gap = x + 50, 1e-4
    z = x[np.linspace(0, n - 1, m).astype(int)] + gap * rng.normal(size=(m, d)) / np.sqrt(d)
    return x.astype(np.float32), z.astype(np.float32)


def assert_accurate(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


KINDS = pytest.mark.parametrize("kind", ["far clusters", "outliers", "long series", "twins"])
# The exponential kernel is the hardest: its root magnifies an error near zero distance. No
# lengthscale is a power of two, so that scaling before subtracting would round.
PROFILES = {
    "rbf": (lambda: rk.RBF(0.75), oracles.rbf),
    "exponential": (lambda: rk.Matern(0.5, 0.75), oracles.exponential),
}


@KINDS
@pytest.mark.parametrize("d", [1, 3, 10, 60])
@pytest.mark.parametrize(
    ("profile", "size"),
    [("exponential", ONE_TILE), ("exponential", RAGGED_TILES), ("rbf", RAGGED_TILES)],
    ids=["exponential-small", "exponential-large", "rbf-large"],
)
def test_gram(profile, size, d, kind):
    build, oracle = PROFILES[profile]
    x, z = hostile(kind, *size, d)
    rows = np.linspace(0, len(x) - 1, 150).astype(int)
    assert_accurate(np.asarray(rk.gram(build(), x, z))[rows], oracle(x[rows], z, 0.75))


@KINDS
@pytest.mark.parametrize(
    ("profile", "d"), [("rbf", 1), ("exponential", 3), ("rbf", 10), ("exponential", 60)]
)
def test_matvec(profile, d, kind):
    build, oracle = PROFILES[profile]
    x, z = hostile(kind, *RAGGED_TILES, d)
    # Few entries are non-zero, so that the bound on one kernel value stays a tight one.
    columns = [0, len(z) // 2, len(z) - 1]
    v = np.zeros(len(z), np.float32)
    v[columns] = [0.25, -0.25, 0.5]
    assert_accurate(rk.matvec(build(), x, z, v), oracle(x, z[columns], 0.75) @ v[columns])


def test_distances_do_not_cancel():
    assert_close(rk.gram(rk.RBF(), jnp.array([[30000.0], [30002.0]]))[0, 1], 0.135335)


def test_a_series_of_decades():
    years = np.linspace(1958, 2002, 528, dtype=np.float32)
    kernel = rk.RBF(0.1) + rk.Periodic(1.0, 0.5)
    expected = oracles.rbf(years, years, 0.1) + oracles.periodic(years, years, 1.0, 0.5)
    assert_close(rk.gram(kernel, years), expected)


@pytest.mark.parametrize("n", [20, 1300])
def test_twins_leave_no_negative_distance_under_the_root(n):
    x = np.concatenate(hostile("twins", n, n, 8))
    matrix = np.asarray(rk.gram(rk.Matern(0.5), x))
    assert np.all(np.diag(matrix) == 1)
    np.testing.assert_allclose(matrix, matrix.T, rtol=0, atol=1e-6)
    assert_accurate(matrix[::20], oracles.exponential(x[::20], x))


@pytest.mark.parametrize("other", [0.0, 1e6, np.nan])
@pytest.mark.parametrize(("n", "m", "d"), [(2, 2, 1), (*RAGGED_TILES, 60)])
def test_one_query_does_not_change_another(n, m, d, other):
    queries, centers = np.zeros((n, d), np.float32), np.zeros((m, d), np.float32)
    queries[:, 0], queries[-1], centers[1::2, 0] = 0.5, other, 1
    matrix = np.asarray(jax.jit(rk.gram)(rk.RBF(), queries, centers))
    assert np.max(np.abs(matrix[:-1] - 0.882497)) <= 1e-4
    assert np.all(np.isnan(matrix[-1]) == np.isnan(other))


def test_float64_timestamps_do_not_collapse_silently():
    try:
        matrix = rk.gram(rk.RBF(10.0), 1.8e9 + 10 * np.arange(5))
    except ValueError as error:
        assert "x64" in str(error)
        assert "shift" in str(error).lower() or "subtract" in str(error).lower()
    else:
        assert_close(np.diag(matrix, 1), np.full(4, 0.606531))


@pytest.mark.parametrize(
    ("x", "lengthscale"),
    [
        (np.array([[10], [42]], np.uint8), 32.0),
        ([[10], [42]], 32.0),
        (pd.DataFrame({"feature": [10, 42]}), 32.0),
        (np.array([[False], [True]]), 1.0),
    ],
    ids=["uint8", "list", "frame", "boolean"],
)
def test_any_features_count_as_floats(x, lengthscale):
    assert_close(rk.gram(rk.RBF(lengthscale), x), [[1, 0.606531], [0.606531, 1]])


def test_results_follow_the_float_type_of_the_points(x64):
    x = np.ones((2, 1), np.float32)
    assert rk.gram(2.0 * rk.RBF(np.float64(1.0)), x).dtype == np.float32
