"""Kernels on other spaces: through a feature map, or through a table."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from .base import Kernel, hold, release


class Mapped(Kernel):
    """k(x, z) = kernel(φ(x), φ(z)), with φ run once a point and never once a pair.

    φ takes one point. It is a plain function, or a module whose weights train with the kernel.

    >>> second_column = rk.Mapped(rk.RBF(), lambda x: x[1])
    >>> second_column(jnp.array([0.0, 5.0]), jnp.array([9.0, 5.0]))
    Array(1., dtype=float32)
    """

    kernel: Kernel
    feature_map: Callable[[Any], Any]

    def __init__(self, kernel: Kernel, feature_map: Callable[[Any], Any]):
        if not isinstance(kernel, Kernel) or not callable(feature_map):
            raise TypeError("Mapped(kernel, feature_map) takes a Kernel, and then a callable.")
        self.kernel = kernel
        self.feature_map = hold(feature_map)

    def features(self, point: ArrayLike) -> Array:
        """φ(point)."""
        return jnp.asarray(release(self.feature_map)(jnp.asarray(point)))

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        return self.kernel(self.features(x), self.features(z))


class Precomputed(Kernel):
    """k(i, j) = matrix[i, j] on integer indices: strings, graphs, anything with a Gram matrix.

    >>> rk.gram(rk.Precomputed([[2.0, 1.0], [1.0, 3.0]]), [1], [0, 1])
    Array([[1., 3.]], dtype=float32)
    """

    matrix: Float[Array, "size size"]

    def __init__(self, matrix: ArrayLike):
        table = checks.array(matrix, "matrix")
        checks.shape(table, "matrix", (table.shape or (None,))[:1] * 2, "it is a Gram matrix")
        table = checks.floats(table, checks.float_type(table))
        checks.finite(table, "matrix")
        self.matrix = checks.on_device(table)

    def check_indices(self, indices: Any, name: str) -> None:
        """Require of a batch that each point is one integer that the matrix has."""
        if checks.is_float(indices) or indices.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"A Precomputed kernel takes one integer index a point, but {name} has type "
                f"{indices.dtype} and shape {indices.shape}."
            )
        size = len(self.matrix)
        what = f"indices into a matrix of shape {self.matrix.shape}"
        checks.require(indices, name, lambda i: (i >= 0) & (i < size), what)

    def pairwise(self, x: Array, z: Array) -> Float[Array, "n m"]:
        self.check_indices(x, "x")
        self.check_indices(z, "z")
        size, rows, columns = len(self.matrix), x.reshape(-1, 1), z.reshape(1, -1)
        rows, columns = (i.astype(jnp.int32) if i.itemsize < 4 else i for i in (rows, columns))
        inside = (rows >= 0) & (rows < size) & (columns >= 0) & (columns < size)
        rows, columns = (jnp.clip(i, 0, size - 1).astype(jnp.int32) for i in (rows, columns))
        if size * size < 2**31:  # A single index fuses with the look-up, where a pair is stored.
            entries = jnp.ravel(self.matrix).at[rows * size + columns]
        else:
            entries = jnp.asarray(self.matrix).at[rows, columns]
        found = entries.get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(inside, found, jnp.nan)


def rbf_features(x: ArrayLike, order: int) -> Float[Array, " order+1"]:
    """φₜ(x) = exp(−x²/2) xᵗ / √t! for t = 0 … order, at a scalar point.

    Their inner product tends to `RBF(1.0)`, so Σ wₜ φₜ has the norm ‖w‖.

    >>> round(float(rk.rbf_features(0.0, 20) @ rk.rbf_features(1.0, 20)), 4)
    0.6065
    """
    order, point = checks.count(order, "order"), checks.array(x, "x")
    if point.size != 1:
        raise ValueError(f"x has shape {point.shape}, but needs (): map with jax.vmap for a batch.")
    checks.finite(point, "x")
    point = jnp.asarray(point, checks.float_type(point)).reshape(())
    t = jnp.arange(order + 1, dtype=point.dtype)
    # Up to |x| = 1 a running product is safe, and smooth at 0. Beyond, the factors would overflow
    # on their own, so they meet as logarithms.
    near = jnp.abs(point) <= 1
    small, large = jnp.where(near, point, 0), jnp.where(near, 1, point)
    ratios = jnp.where(t == 0, jnp.exp(-(small**2) / 2), small / jnp.sqrt(jnp.maximum(t, 1)))
    logarithm = t * jnp.log(jnp.abs(large)) - large**2 / 2 - gammaln(t + 1) / 2
    sign = jnp.where(t % 2 == 1, jnp.sign(large), 1)
    return jnp.where(near, jnp.cumprod(ratios), sign * jnp.exp(logarithm))
