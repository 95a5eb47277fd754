"""Making a function small: choosing centres, and projecting on their span."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Shaped

from .. import checks
from ..kernels import Kernel
from ..linalg import pivoted_cholesky
from ..linalg.centers import factorise_span, require_span_fits, round_coefficients
from ..pairwise import Embedded, Points, admit, count, embed, product, take
from ..tracing import Device, compiled, deferred
from .function import Function

# The least jitter, as a share of k(x, x), by the size of the float that must hold the
# coefficients. Directions of the span that are weaker still would need coefficients so large that
# their rounding outweighs what they add.
_JITTER = {4: 1e-9, 8: 1e-15}

# Centres are picked among a sample of this many rows a centre, or of this many numbers in all.
_ROWS_A_CENTER, _SAMPLE_NUMBERS = 8, 2**26


def project(f: Function, centers: ArrayLike) -> Function:
    """The orthogonal projection of f on the span of k(centersᵢ, ·).

    It agrees with f at those centres, and what it leaves out is zero there. For m of them and n of
    f's own it takes time n·m + m³ and memory n + m².

    >>> f = rk.Function(rk.Linear(), [[1.0, 2.0]], [1.0])
    >>> rk.project(f, [[1.0, 0.0]])(jnp.array([5.0, 5.0]))
    Array(5., dtype=float32)
    """
    if not hasattr(f, "require_one"):
        raise TypeError(f"f must be a Function, not {type(f).__name__}.")
    f.require_one()
    dtype, own, points = admit(
        f.kernel, f.coefficients, **{"f.centers": f.centers}, centers=centers
    )
    require_span_fits(len(points), 2)
    if len(points) == 0:
        return Function.unchecked(f.kernel, points, f.coefficients[:0])
    coefficients = _project(*embed(f.kernel, dtype, own, points), f.coefficients)
    return Function.unchecked(f.kernel, points, coefficients)


@compiled
@deferred(lambda kernel, own, centers, alpha: count(centers) * (count(centers) + len(alpha)))
def _project(device: Device, kernel: Embedded, own: Points, centers: Points, alpha: Array) -> Array:
    values = product(kernel.widened(device), centers, own, alpha)
    gram, triangle = factorise_span(device, kernel, centers, _JITTER[kernel.dtype.itemsize])
    coefficients = lax.custom_linear_solve(
        lambda v: gram @ v + triangle.jitter * jnp.diagonal(gram)[:, None] * v,
        values.reshape(len(values), -1),
        lambda _, v: triangle.solve(v),
        symmetric=True,
    )
    return round_coefficients(device, kernel, centers, coefficients).reshape(values.shape)


def select_centers(kernel: Kernel, x: ArrayLike, m: int, *, key: Array) -> Shaped[Array, "m ..."]:
    """m rows of `x` that span it well, by randomly pivoted Cholesky.

    Each is drawn in proportion to its squared distance from the span of those before it, so
    repeats come only when nothing else is left. A large `x` is sampled first: memory is n + m².
    A sharded `x` is gathered, so give it a sample of a very large one.

    >>> x = jnp.array([0.0, 0.0, 0.0, 5.0])
    >>> rk.select_centers(rk.RBF(), x, 2, key=jax.random.key(0)).sort()
    Array([0., 5.], dtype=float32)
    """
    (dtype, points), m = admit(kernel, x=x), checks.count(m, "m", 1)
    if m > len(points):
        raise ValueError(f"m is {m}, but x has shape {points.shape}: too few rows.")
    require_span_fits(m, min(len(points) / m, _ROWS_A_CENTER) * dtype.itemsize / 8)
    return _select(*embed(kernel, dtype, points), points, checks.key(key), m=m)


@compiled(static_argnames="m", gather=True)
@deferred(lambda kernel, x, *_: count(x) ** 2)
def _select(device: Device, kernel: Embedded, x: Points, rows: Array, key: Any, m: int) -> Array:
    shuffle, pivot = jax.random.split(checks.wrap_key(key))
    size = min(count(x), max(_ROWS_A_CENTER * m, _SAMPLE_NUMBERS // m))
    sample = jax.random.permutation(shuffle, count(x))[:size].astype(jnp.int32)
    points = take(x, sample)
    low = pivoted_cholesky(kernel, points, m, pivot)
    # If the pivots span everything before there are m, other rows fill up: new points first.
    order = jnp.where(_repeats(points), 2 * m, m).astype(jnp.int32)
    turns = jnp.arange(len(low.pivots), dtype=jnp.int32)
    order = order.at[jnp.where(turns < low.rank, low.pivots, size)].set(turns, mode="drop")
    return rows[sample[jnp.argsort(order)[:m]]]


def _repeats(points: Points) -> Array:
    """Whether each row equals an earlier one, going by one generic projection of it."""
    flat = jnp.hstack([x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(points)])
    signature = jnp.sum(flat * jnp.cos(jnp.arange(flat.shape[1]))[None], axis=1)
    order = jnp.argsort(signature)
    return jnp.zeros(len(flat), bool).at[order[1:]].set(jnp.diff(signature[order]) == 0)
