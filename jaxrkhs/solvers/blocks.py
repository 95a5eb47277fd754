"""Which rows the working-set solver takes next."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_SIZE = 1024
_CHEAP = 64  # Features. Beyond them, larger blocks pay: they need fewer columns of K in all.
_LANES = 32
_FAR = 0.5  # Of the duality gap over J.


def block_size(n: int, cost: int) -> int:
    """The places in a block. One more than the rows is needed to hold them all."""
    return min(_SIZE * min(max(round(math.sqrt(cost / _CHEAP)), 1), 3), n + _LANES - n % _LANES)


def in_block(vector: Array, block: Int[Array, " q"]) -> Array:
    """`vector[block]`, with 0 in the empty places, which hold n."""
    return vector.at[block].get(mode="fill", fill_value=0)


def next_block(
    urgencies: Float[Array, "2 n"],
    free: Bool[Array, " n"],
    last: Int[Array, " q"],
    error: Array,
    turn: Array,
) -> Int[Array, " q"]:
    """The next block, whose last place stays empty. `urgencies` are to rise, and to fall.

    A quarter of it goes to rows that should rise, and a quarter to rows that should fall. Then come
    the free rows of the `last` block, newest first, and then more of the first two kinds.
    """
    n, size = len(free), len(last)
    places = jnp.arange(size, dtype=jnp.int32)
    if n < size:
        return jnp.minimum(places, n)
    kept = jnp.where(in_block(free, last), last, n)
    rank = jnp.full(n, jnp.inf, jnp.float32)
    rank = rank.at[kept].set(size / 4 + places.astype(rank.dtype) / size, mode="drop")

    # Far from the minimum the worst rows are alike, and a few steps cure them all. So there only
    # the very worst is certain, and the others are drawn in proportion to their urgency.
    urgencies = urgencies.astype(rank.dtype)
    far = (urgencies > 0) & (error > _FAR)
    drawn = jnp.where(far, urgencies / _waits(n, turn)[None], urgencies)
    worst = urgencies.argmax(axis=1)
    top, rows = lax.top_k(drawn, size // 2)
    order = jnp.where(top > -jnp.inf, places[None, : size // 2].astype(rank.dtype), jnp.inf)
    top, rows = lax.top_k(-rank.at[rows].min(order).at[worst].set(-1), size)
    return jnp.where((top > -jnp.inf) & (places < size - 1), rows, n)


def _waits(n: int, turn: Array) -> Float[Array, " n"]:
    """Exponential variates from a hash of the row and the turn, which compiles at once."""
    bits = jnp.arange(1, n + 1, dtype=jnp.uint32) * (2 * turn.astype(jnp.uint32) + 1)
    for odd in (2654435761, 2246822519):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(odd)
    return -jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23)
