"""A lengthscale to start from."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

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
    extents = jnp.max(jnp.abs(x - x[:1]), axis=1)
    unit = lax.stop_gradient(jnp.where(extents.max() == 0, 1, extents.max()))
    if len(x) > _SAMPLE:  # With the farthest row, so that two differ if any do.
        sample = np.random.default_rng(0).choice(len(x), _SAMPLE - 2, replace=False)
        x = jnp.vstack([x[:1], x[sample], x[jnp.argmax(extents)][None]])

    def squares(row: Array) -> Array:
        return jnp.sum(((x - row[None]) / unit) ** 2, axis=1)

    found = lax.map(jax.checkpoint(squares), x)[np.triu_indices(len(x))]
    distances = jnp.where(found > 0, jnp.sqrt(jnp.where(found > 0, found, 1)), jnp.nan)
    median = jnp.where(jnp.any(found > 0), jnp.nanmedian(distances), 1)
    return jnp.where(jnp.isfinite(given).all(), unit * median, jnp.nan)
