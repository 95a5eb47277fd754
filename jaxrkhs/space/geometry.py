"""Inner products, norms and distances."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..kernels import Kernel
from ..pairwise import Embedded, Points, admit, count, embed, matrix_diagonal, product
from ..tracing import compiled
from .centers import same
from .function import Function
from .probe import Probe


def inner(f: Function, g: Function) -> Float[Array, ""]:
    """⟨f, g⟩ = αᵀ K(x, z) β, summed over outputs. Time n·m, memory n + m.

    >>> rk.inner(rk.representer(rk.RBF(), 0.0), rk.representer(rk.RBF(), 1.0))
    Array(0.60653067, dtype=float32)
    """
    for name, value in (("f", f), ("g", g)):
        if not isinstance(value, Function | Probe):
            raise TypeError(f"{name} must be a Function, not {type(value).__name__}.")
    if isinstance(f, Probe) or isinstance(g, Probe):
        probe, other = (f, g) if isinstance(f, Probe) else (g, f)
        return probe.inner(other, inner)  # pyright: ignore[reportAttributeAccessIssue]
    valid, dtype = f.compatible(g), checks.float_type(f.coefficients, g.coefficients)
    if f.centers is g.centers or (checks.eager() and same(f.centers, g.centers)):
        parts = *embed(f.kernel, dtype, f.centers), None
    else:
        parts = embed(f.kernel, dtype, f.centers, g.centers)
    return _inner(*parts, f.coefficients, g.coefficients, valid)


@compiled
def _inner(kernel: Embedded, x: Points, z: Points, alpha: Array, beta: Array, valid: Any) -> Array:
    return valid * jnp.sum(alpha * product(kernel, x, z, beta))


def squared_norm(f: Function) -> Float[Array, ""]:
    """‖f‖² = ⟨f, f⟩, never negative.

    >>> rk.squared_norm(3 * rk.representer(rk.RBF(), 0.0))
    Array(9., dtype=float32)
    """
    return _not_negative(inner(f, f))


def norm(f: Function) -> Float[Array, ""]:
    """‖f‖. Its derivative at f = 0 is taken as 0.

    >>> rk.norm(3 * rk.representer(rk.RBF(), 0.0))
    Array(3., dtype=float32)
    """
    unit = _unit(f.coefficients) if isinstance(f, Function) else 1.0
    return _root(squared_norm(f / unit), unit)


@jax.jit
def _unit(coefficients: Array) -> Array:
    """In this unit no square overflows."""
    return checks.magnitude(coefficients.ravel())[0]


@jax.jit
def _root(square: Array, unit: Any) -> Array:
    return unit * jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


@jax.jit
def _not_negative(square: Array) -> Array:
    """Rounding is taken out of the value, and the derivatives stay those of the square."""
    return square - lax.stop_gradient(jnp.minimum(square, 0))


def mmd2(kernel: Kernel, x: ArrayLike, z: ArrayLike, *, unbiased: bool = True) -> Float[Array, ""]:
    """The squared maximum mean discrepancy ‖μₓ − μ_z‖² of two samples, without storing K.

    The unbiased estimate leaves out the pairs of a point with itself, and can be negative.

    >>> rk.mmd2(rk.Linear(), [0.0, 2.0], [3.0, 5.0], unbiased=False)
    Array(9., dtype=float32)
    """
    dtype, *samples = admit(kernel, x=x, z=z)
    for name, sample in zip("xz", samples, strict=True):
        if len(sample) < 1 + unbiased:
            raise ValueError(f"{name} has shape {sample.shape}, but needs {1 + unbiased} rows.")
    return _mmd2(*embed(kernel, dtype, *samples), unbiased)


@compiled(static_argnums=3)
def _mmd2(kernel: Embedded, x: Points, z: Points, unbiased: bool) -> Array:
    def row_sums(a: Points, b: Points | None) -> Array:
        return product(kernel, a, b, jnp.ones(count(a if b is None else b)), careful=False)

    def within(a: Points) -> Array:
        own = matrix_diagonal(kernel, a) if unbiased else 0
        return jnp.mean(row_sums(a, None) - own) / (count(a) - unbiased)

    total = within(x) + within(z) - 2 * jnp.mean(row_sums(x, z)) / count(z)
    return total if unbiased else _not_negative(total)
