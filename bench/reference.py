"""What answers and times are held against: float64 NumPy, and the `jax.numpy` a user writes."""

import numpy as np

from bench.lazy import jax, jnp

SAMPLE = 256  # The rows that an oracle checks.


def gamma(lengthscale):
    """scikit-learn's parameter of the RBF kernel."""
    return 0.5 / lengthscale**2


def squared_distances(x, z):
    r2 = x @ (-2 * z).T
    r2 += np.sum(x**2, 1)[:, None]
    r2 += np.sum(z**2, 1)
    return np.maximum(r2, 0, out=r2)


def rbf(x, z, lengthscale):
    r2 = squared_distances(x, z)
    r2 *= -gamma(lengthscale)
    return np.exp(r2, out=r2)


def evaluate(x, centers, coefficients, lengthscale):
    """Σ αᵢ k(centersᵢ, x) for the RBF kernel, a block of rows at a time."""
    blocks = np.split(x, range(512, len(x), 512))
    return np.concatenate([rbf(block, centers, lengthscale) @ coefficients for block in blocks])


def solve_ridge(x, y, lengthscale, reg):
    return np.linalg.solve(rbf(x, x, lengthscale) + reg * np.eye(len(x)), y)


def rmse(predictions, y):
    return np.sqrt(np.mean((predictions - y) ** 2))


def accuracy(scores, y):
    """Of one score a row against the labels -1 and +1, or of one score a class against indices."""
    return np.mean((np.sign(scores) if scores.ndim == 1 else scores.argmax(1)) == y)


def status(solution):
    return {"steps": solution.steps, "converged": solution.converged}


def dense_rbf(x, z, lengthscale):
    x, z = x / lengthscale, z / lengthscale
    products = jnp.dot(x, z.T, precision="highest")
    return jnp.exp(products - jnp.sum(x**2, 1)[:, None] / 2 - jnp.sum(z**2, 1) / 2)


def dense_ridge(lengthscale, x, y, reg, z):
    """The predictions at `z` of a ridge fit."""
    factor = jax.scipy.linalg.cho_factor(dense_rbf(x, x, lengthscale) + reg * jnp.eye(len(x)))
    coefficients = jax.scipy.linalg.cho_solve(factor, y)
    precision = None if jax.default_backend() == "cpu" else "highest"  # It would slow a CPU.
    return jnp.dot(dense_rbf(z, x, lengthscale), coefficients, precision=precision)
