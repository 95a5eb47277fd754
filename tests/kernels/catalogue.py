"""Every kind of kernel, on points of three features, beside its oracle."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk
from tests import oracles

SCALES = np.array([0.75, 1.5, 2.0])


class Cauchy(rk.Radial):
    def profile(self, r2):
        return 1 / (1 + r2)


class ExponentialDot(rk.Kernel):
    def __call__(self, x, z):
        return jnp.exp(jnp.sum(x * z) / 4)


class BatchedSquare(rk.Kernel):
    def pairwise(self, x, z):
        return (x @ z.T) ** 2


# Kernels are built inside each test, where the float type is known.
KERNELS = {
    "rbf": (lambda: rk.RBF(1.0), oracles.rbf),
    "rbf per feature": (lambda: rk.RBF(SCALES), partial(oracles.rbf, lengthscale=SCALES)),
    "matern 1/2": (lambda: rk.Matern(0.5, 2.0), partial(oracles.matern, nu=0.5, lengthscale=2)),
    "matern 3/2": (lambda: rk.Matern(1.5), partial(oracles.matern, nu=1.5)),
    "matern 9/2": (lambda: rk.Matern(4.5), partial(oracles.matern, nu=4.5)),
    "rational quadratic": (
        lambda: rk.RationalQuadratic(2.5, 1.5),
        partial(oracles.rational_quadratic, alpha=2.5, lengthscale=1.5),
    ),
    "periodic": (
        lambda: rk.Periodic(2.5, 1.5),
        partial(oracles.periodic, period=2.5, lengthscale=1.5),
    ),
    "polynomial": (
        lambda: rk.Polynomial(3, 0.5, 2.0),
        partial(oracles.polynomial, degree=3, offset=0.5, lengthscale=2),
    ),
    "algebra": (
        lambda: 2.0 * rk.RBF(1.0) * rk.Linear() + rk.Constant(0.5),
        lambda x, z: 2 * oracles.rbf(x, z) * oracles.linear(x, z) + 0.5,
    ),
    "mapped": (
        lambda: rk.Mapped(rk.RBF(1.0), lambda point: jnp.tanh(point[:2])),
        lambda x, z: oracles.rbf(np.tanh(oracles.rows(x)[:, :2]), np.tanh(oracles.rows(z)[:, :2])),
    ),
    "own profile": (
        lambda: Cauchy(lengthscale=1.5),
        lambda x, z: 1 / (1 + oracles.squared_distances(x, z, 1.5)),
    ),
    "own call": (ExponentialDot, lambda x, z: np.exp(oracles.linear(x, z) / 4)),
    "own pairwise": (BatchedSquare, lambda x, z: oracles.linear(x, z) ** 2),
}
