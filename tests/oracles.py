"""Reference answers in NumPy float64, sharing no code with the package.

A kernel here is a function from two batches of points to their matrix.
"""

import jax
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv


def rows(x):
    x = np.asarray(x, np.float64)
    return x.reshape(len(x), -1)


def squared_distances(x, z, lengthscale=1.0):
    lengthscale = np.asarray(lengthscale, np.float64)
    return cdist(rows(x) / lengthscale, rows(z) / lengthscale, "sqeuclidean")


def rbf(x, z, lengthscale=1.0):
    return np.exp(-squared_distances(x, z, lengthscale) / 2)


def exponential(x, z, lengthscale=1.0):
    return np.exp(-np.sqrt(squared_distances(x, z, lengthscale)))


def matern(x, z, nu, lengthscale=1.0):
    """The general form, through the Bessel function."""
    s = np.maximum(np.sqrt(2 * nu * squared_distances(x, z, lengthscale)), 1e-20)
    return 2 ** (1 - nu) / gamma(nu) * s**nu * kv(nu, s)


def rational_quadratic(x, z, alpha=1.0, lengthscale=1.0):
    return np.exp(-alpha * np.log1p(squared_distances(x, z, lengthscale) / (2 * alpha)))


def periodic(x, z, period=1.0, lengthscale=1.0):
    sines = np.sin(np.pi * (rows(x)[:, None] - rows(z)[None]) / period)
    return np.exp(-2 * np.sum((sines / lengthscale) ** 2, axis=-1))


def linear(x, z):
    return rows(x) @ rows(z).T


def polynomial(x, z, degree, offset=1.0, lengthscale=1.0):
    return (linear(rows(x) / lengthscale, rows(z) / lengthscale) + offset) ** degree


def ridge(kernel, x, y, reg, *, weights=None, intercept=False, centers=None):
    """The coefficients and the intercept that minimise Σ wᵢ ½(f(xᵢ) + b − yᵢ)² + (reg/2)‖f‖²."""
    y, reg = np.asarray(y, np.float64), np.asarray(reg, np.float64)
    if y.ndim == 2:
        options = dict(weights=weights, intercept=intercept, centers=centers)
        columns = zip(y.T, np.broadcast_to(reg, y.shape[1:]), strict=True)
        fits = [ridge(kernel, x, column, its_reg, **options) for column, its_reg in columns]
        return np.stack([a for a, _ in fits], axis=1), np.array([b for _, b in fits])
    n = len(y)
    w = np.ones(n) if weights is None else np.asarray(weights, np.float64)
    if centers is None:
        # Stationarity: W(Kα + b − y) + reg·α = 0, and Σα = 0 where b is free.
        system = w[:, None] * kernel(x, x) + reg * np.eye(n)
        if not intercept:
            return np.linalg.solve(system, w * y), 0.0
        system = np.block([[system, w[:, None]], [np.ones((1, n)), np.zeros((1, 1))]])
        solved = np.linalg.solve(system, np.append(w * y, 0.0))
        return solved[:-1], solved[-1]
    # Linear least squares in an orthonormal basis of the centres' span.
    values, vectors = np.linalg.eigh(kernel(centers, centers))
    kept = values > 1e-14 * values[-1]
    basis = vectors[:, kept] / np.sqrt(values[kept])
    rank = basis.shape[1]
    features = np.column_stack([kernel(x, centers) @ basis, np.full(n, float(intercept))])
    design = np.vstack([np.sqrt(w)[:, None] * features, np.sqrt(reg) * np.eye(rank, rank + 1)])
    solved = np.linalg.lstsq(design, np.append(np.sqrt(w) * y, np.zeros(rank)))[0]
    return basis @ solved[:-1], solved[-1]


def ridge_predictions(kernel, x, y, reg, queries, *, centers=None, **options):
    coefficients, b = ridge(kernel, x, y, reg, centers=centers, **options)
    return kernel(queries, x if centers is None else centers) @ coefficients + b


def ridge_objective(kernel, x, y, reg, centers, coefficients, b=0.0, weights=1.0):
    """J at any function of one output."""
    coefficients = np.asarray(coefficients, np.float64)
    residuals = kernel(x, centers) @ coefficients + float(b) - np.asarray(y, np.float64)
    squared_norm = coefficients @ kernel(centers, centers) @ coefficients
    return np.sum(np.asarray(weights) * residuals**2) / 2 + reg / 2 * squared_norm


def random_direction(tree, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: np.asarray(rng.normal(size=np.shape(leaf))), tree)


def directional_derivative(function, tree, direction, step=1e-5):
    """The central difference of an array-valued function of a pytree."""

    def moved(t):
        point = jax.tree.map(lambda a, d: a + t * d, tree, direction)
        return np.asarray(function(point), np.float64)

    return (moved(step) - moved(-step)) / (2 * step)


def tree_dot(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return sum(np.vdot(np.asarray(u, np.float64), np.asarray(v, np.float64)) for u, v in pairs)
