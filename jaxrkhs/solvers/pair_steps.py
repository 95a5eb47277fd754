"""Sequential minimal optimisation, on a block whose kernel matrix is at hand."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .dual import Dual, Vector


def pair_steps(
    gram: Float[Array, "q q"], dual: Dual, alpha: Vector, slack: Array, max_steps: Array
) -> tuple[Vector, Array]:
    """Move weight between two rows at a time, until no pair's slopes are `slack` out of order.

    `dual.y` is what K α still lacks at the start. The first row has the steepest slope, and the
    second gains the most with it (Fan, Chen and Lin, 2005). Returns α, and the number of steps.
    """
    diagonal, rows = jnp.diagonal(gram), jnp.arange(len(alpha), dtype=jnp.int32)
    flattest = jnp.finfo(gram.dtype).eps * diagonal.max() + jnp.finfo(gram.dtype).tiny ** 0.5
    unit = 1 / slack

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        alpha, residual, steps, _ = state
        above, below = dual._replace(y=jnp.zeros_like(alpha)).slopes(alpha, residual)
        i = _near_argmax(-above)
        drop = below - _at(above, i)
        bend = jnp.maximum(_at(diagonal, i) + diagonal - 2 * _at(gram, i), flattest)
        j = _near_argmax(jnp.where(drop > slack, (drop * unit) ** 2 / bend, -1))

        # A step ends at 0 too, where the slope changes.
        rising, falling, moving = _at(alpha, i), _at(alpha, j), _at(drop, j) > slack
        ceiling = jnp.where(rising < 0, 0, _at(dual.upper, i))
        floor = jnp.where(falling > 0, 0, _at(dual.lower, j))
        room = jnp.minimum(ceiling - rising, falling - floor)
        length = jnp.where(moving, jnp.minimum(_at(drop, j) / _at(bend, j), room), 0)
        rising = jnp.where(length >= ceiling - rising, ceiling, rising + length)
        falling = jnp.where(length >= falling - floor, floor, falling - length)
        alpha = jnp.where(rows == i, rising, jnp.where(rows == j, falling, alpha))
        return alpha, residual + length * (_at(gram, i) - _at(gram, j)), steps + moving, moving

    start = alpha, -dual.y, jnp.int32(0), jnp.bool_(True)
    alpha, _, steps, _ = lax.while_loop(lambda s: s[3] & (s[2] < max_steps), step, start)
    return alpha, steps


def _at(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _near_argmax(values: Vector) -> Array:
    """The place of the largest value, or of one equal to it in the first three digits.

    The place rides in the last bits of the value. A maximum of integers runs on vector registers,
    and makes a step four times as fast as `argmax` does.
    """
    mask = (1 << (len(values) - 1).bit_length()) - 1
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return jnp.max((ordered & ~mask) | jnp.arange(len(values), dtype=jnp.int32)) & mask
