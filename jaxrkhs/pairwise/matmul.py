"""Products of a tile with something thin, in the layouts that XLA's CPU back end runs fast.

It takes ten times as long where the left factor is transposed. So the thin factor is transposed in
memory instead, and barriers keep the compiler from folding that back in.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def _transposed(thin: Array) -> Array:
    return lax.optimization_barrier(thin.T)


def transposed_times(tile: Float[Array, "n m"], v: Float[Array, "n ..."]) -> Float[Array, "m ..."]:
    """tileᵀ v."""
    if v.size == len(v):
        return (v.T @ tile).T
    return lax.optimization_barrier(_transposed(v) @ tile).T


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def inner_products(
    x: Float[Array, "n d"], z: Float[Array, "m d"], precision: Any = None
) -> Float[Array, "n m"]:
    """x zᵀ, with a gradient in z that is laid out as in `transposed_times`."""
    return jnp.matmul(x, z.T, precision=precision)


@inner_products.defjvp
def _inner_products_jvp(precision: Any, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, z), (dx, dz) = primals, tangents
    from_z = jnp.matmul(_transposed(x).T, _transposed(dz), precision=precision)
    return inner_products(x, z, precision), jnp.matmul(dx, z.T, precision=precision) + from_z
