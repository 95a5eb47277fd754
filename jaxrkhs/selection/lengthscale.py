"""A lengthscale to start from."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..kernels import Linear
from ..pairwise import admit
from ..tracing import compiled

_SAMPLE = 1000  # Rows, whose pairs give the median to about 1%.


def median_lengthscale(x: ArrayLike) -> Float[Array, ""]:
    """The median distance between rows of `x` that differ; 1 if none do.

    Beyond 1000 rows it is that of a fixed random sample of them. Sharded inputs are gathered.

    >>> rk.median_lengthscale([0.0, 0.0, 0.0, 0.0, 5.0])
    Array(5., dtype=float32)
    """
    _, points = admit(Linear(), x=x)
    if len(points) == 0:
        raise ValueError(f"x has shape {points.shape}: a median needs a row.")
    return _median(points)


@compiled(gather=True)
def _median(x: Array) -> Array:
    x = given = x.reshape(len(x), -1)
    if len(x) > _SAMPLE:  # With the farthest row, so that two differ if any do.
        sample = np.random.default_rng(0).choice(len(x), _SAMPLE - 2, replace=False)
        farthest = jnp.argmax(jnp.max(jnp.abs(x - x[:1]), axis=1))
        x = jnp.vstack([x[:1], x[sample], x[farthest][None]])

    def distances(row: Array) -> Array:
        differences = x.T - row[:, None]
        unit = checks.magnitude(differences)  # One for each pair, so that no square is lost.
        squares = jnp.sum((differences / unit) ** 2, axis=0)
        return jnp.where(squares > 0, unit[0] * jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)

    found = lax.map(jax.checkpoint(distances), x).ravel()  # Each pair twice: it moves no median.
    equal = jnp.sum(found == 0)
    middle = _ranked(found, (len(found) + equal) // 2 + jnp.array([-1, 0]))
    median = jnp.where(equal < len(found), jnp.sum(middle / 2), 1)
    return jnp.where(jnp.isfinite(given).all(), median, jnp.nan)


def _ranked(values: Float[Array, " n"], ranks: Array) -> Array:
    """`sort(values)[ranks]` for values that are not negative, found bit by bit with no sorting."""
    width = 8 * values.dtype.itemsize
    bits = lax.bitcast_convert_type(lax.stop_gradient(values), f"int{width}")[None]

    def refine(i: Array, known: Array) -> Array:
        trial = known | 1 << (width - 2 - i).astype(bits.dtype)
        return jnp.where(jnp.sum(bits < trial[:, None], 1, jnp.int32) <= ranks, trial, known)

    wanted = lax.fori_loop(0, width - 1, refine, jnp.zeros(len(ranks), bits.dtype))
    return values[jnp.argmax(bits == wanted[:, None], axis=1)]
