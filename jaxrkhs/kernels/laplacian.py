"""The kernel of the L1 distance."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .base import Kernel, float_pair
from .parameters import parameter

_UNROLLED = 16  # Features whose differences fuse into one loop.


class Laplacian(Kernel):
    """k(x, z) = exp(−‖x − z‖₁ / lengthscale): scikit-learn's "laplacian", of gamma 1 / lengthscale.

    `Matern(0.5)` is the same with the Euclidean distance.
    """

    lengthscale: Float[Array, ""]
    positive = ("lengthscale",)
    block_size = 1024  # A tile holds no number for each feature, so it may be large.

    def __init__(self, lengthscale: ArrayLike = 1.0):
        self.lengthscale = parameter(lengthscale, "lengthscale")

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        return Kernel.__call__(self, *float_pair(x, z))

    def pairwise(self, x: Array, z: Array) -> Float[Array, "n m"]:
        def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
            for xs, zs in zip(*group, strict=True):
                total += jnp.abs(xs[:, None] - zs[None, :])
            return total, None

        def grouped(points: Array) -> Array:
            features = points.reshape(len(points), -1).T
            size = min(len(features), _UNROLLED)
            features = jnp.pad(features, ((0, -len(features) % size), (0, 0)))
            return features.reshape(-1, size, len(points))

        zeros = jnp.zeros((len(x), len(z)), x.dtype)
        distance, _ = lax.scan(jax.checkpoint(add), zeros, (grouped(x), grouped(z)))
        return jnp.exp(distance * (-1 / jnp.abs(self.lengthscale)).astype(x.dtype))
