"""Standard data and assertions. Tests that share a shape share its compiled programs."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from tests import oracles

N, M, D = 40, 24, 3
PREDICTION_TOLERANCE = {"float32": 2e-3, "float64": 1e-6}
ROUNDING_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}


def normal(seed, *shape):
    """Values that float32 holds exactly, in JAX's current default float type."""
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(np.float32), float)


def regression(n=N, seed=0):
    """Points `(n, D)`, noisy targets `(n,)` and query points `(M, D)`."""
    x = normal(seed, n, D)
    points, noise = np.asarray(x), np.asarray(normal(seed + 1, n))
    y = np.sin(2 * points[:, 0]) + points[:, 1] / 2 + noise / 10
    return x, jnp.asarray(y), normal(seed + 2, M, D)


def uneven_weights(n=N):
    """Every fifth weight is zero."""
    return jnp.asarray(np.arange(n) % 5 / 2)


def rbf_values(f, points):
    """A function of `RBF(1.0)` at some points, computed by the oracle."""
    return oracles.rbf(points, f.centers) @ np.asarray(f.coefficients, np.float64)


def assert_close(actual, expected, tolerance=None):
    """Equal shapes, and errors within `tolerance` of the largest expected value."""
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    if tolerance is None:
        tolerance = ROUNDING_TOLERANCE[actual.dtype.name]
    bound = tolerance * np.max(np.abs(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)


def assert_predictions(actual, expected):
    """The promised accuracy: each column's RMS error against its standard deviation."""
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error = np.sqrt(np.mean((actual - expected) ** 2, axis=0))
    assert np.all(error <= PREDICTION_TOLERANCE[actual.dtype.name] * np.std(expected, axis=0))


def assert_gradient(gradient, function, tree, tolerance=1e-6):
    """Checks each leaf of `gradient` against a finite difference of the scalar `function`."""
    paths, structure = jax.tree.flatten_with_path(oracles.random_direction(tree))
    assert paths
    for path, _ in paths:
        direction = structure.unflatten([leaf * (other == path) for other, leaf in paths])
        np.testing.assert_allclose(
            oracles.tree_dot(gradient, direction),
            oracles.directional_derivative(function, tree, direction),
            rtol=tolerance,
            atol=tolerance / 10,
            equal_nan=False,
            err_msg=jax.tree_util.keystr(path),
        )


def placeholder(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def temporary_bytes(function, *args):
    """The working memory of the compiled function, which is never run."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program compiled inside the block."""
    seen = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
