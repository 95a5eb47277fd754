"""Kernels of the inner product ⟨x, z⟩."""

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from .base import Kernel, float_pair
from .parameters import parameter, per_feature


def _products(x: Array, z: Array) -> Array:
    return jnp.matmul(x.reshape(len(x), -1), z.reshape(len(z), -1).T, precision="highest")


class Linear(Kernel):
    """k(x, z) = ⟨x, z⟩: the linear functions. Under `Mapped`, the kernel of any feature map."""

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        x, z = float_pair(x, z)
        return jnp.sum(x * z)

    def pairwise(self, x: Array, z: Array) -> Float[Array, "n m"]:
        return _products(x, z)


class Polynomial(Kernel):
    """k(x, z) = (⟨x / lengthscale, z / lengthscale⟩ + offset)^degree."""

    degree: int = eqx.field(static=True)
    offset: Float[Array, ""]
    lengthscale: Float[Array, "..."]
    positive = ("offset", "lengthscale")

    def __init__(self, degree: int, offset: ArrayLike = 1.0, lengthscale: ArrayLike = 1.0):
        self.degree = checks.count(degree, "degree")
        self.offset = parameter(offset, "offset", zero=True)
        self.lengthscale = parameter(lengthscale, "lengthscale", scalar=False)

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        return Kernel.__call__(self, *float_pair(x, z))

    def pairwise(self, x: Array, z: Array) -> Float[Array, "n m"]:
        lengthscale = per_feature(self.lengthscale, "lengthscale", x[0]).reshape(1, -1)
        x, z = x.reshape(len(x), -1) / lengthscale, z.reshape(len(z), -1) / lengthscale
        offset = jnp.abs(self.offset).astype(x.dtype)
        return lax.integer_pow(_products(x, z) + offset, self.degree)
