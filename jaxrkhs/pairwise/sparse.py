"""K(x, z) v for a v that is mostly 0, in rows that are known only at run time."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..tracing import Device
from .choice import with_best_form
from .embedding import Embedded, Points, count, take
from .forms import Tiler
from .tiles import even_size

_TILE = {"cpu": (2048, 128), "gpu": (65536, 512), "tpu": (16384, 512)}


def sparse_product(
    device: Device,
    kernel: Embedded,
    x: Points,
    z: Points,
    v: Float[Array, " m"],
    wanted: Bool[Array, " n"],
) -> Float[Array, " n"]:
    """K(x, z) v in the `wanted` rows and 0 in the rest, in the wide type. It has no derivative.

    The time goes with the wanted rows times the entries of v that are not 0. Call it inside a
    deferred function.
    """
    n, m = count(x), count(z)

    def compute(tiler: Tiler) -> Array:
        largest = tiler.largest_tile(x)
        height, width = (min(side, largest or side) for side in _TILE[device.platform])
        rows, strips = _groups(wanted, even_size(n, height))
        columns, tiles = _groups(v != 0, even_size(m, width))
        weights = v.at[columns].get(mode="fill", fill_value=0)

        def strip(i: Array, result: Array) -> Array:
            points = tiler.rows(take(x, jnp.minimum(rows[i], n - 1)))

            def add(j: Array, total: Array) -> Array:
                tile = tiler.tile(points, tiler.columns(take(z, jnp.minimum(columns[j], m - 1))))
                return total + jnp.sum(tile * weights[j][None], axis=1)

            total = lax.fori_loop(0, tiles, add, jnp.zeros(rows.shape[1], device.wide))
            return result.at[rows[i]].set(total, mode="drop")

        return lax.fori_loop(0, strips, strip, jnp.zeros(n, device.wide))

    return lax.cond(
        v.any() & wanted.any(),
        lambda: with_best_form(device, kernel, n, z, compute),
        lambda: jnp.zeros(n, device.wide),
    )


def _groups(chosen: Array, size: int) -> tuple[Array, Array]:
    """The chosen places in groups of `size`, filled up with one past the end; and how many."""
    n = len(chosen)
    padded, ranks = n + -n % size, jnp.cumsum(chosen, dtype=jnp.int32)
    places = jnp.full(padded, n, jnp.int32)
    places = places.at[jnp.where(chosen, ranks - 1, padded)].set(
        jnp.arange(n, dtype=jnp.int32), mode="drop"
    )
    return places.reshape(-1, size), -(-ranks[-1] // size)
