"""The lowest point along a line, for descent and for Newton's method."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_TRIALS = 40  # The most points that a search tries.
_FLAT = 0.01  # It ends where the slope has fallen to this share.


def line_search(
    along: Callable[[Array], tuple[Array, Array]],
    level: Array,
    first: Array,
    guess: Array,
    precision: Any,
) -> Array:
    """The t at which a function stops falling, or 0 if it does not fall.

    `along(t)` gives its value and its slope, which at 0 are `level` and `first`. The search goes by
    slopes, which keep their digits near the minimum where values do not. `precision` is the float
    type whose rounding the values carry.
    """
    ceiling = level + float(jnp.finfo(precision).eps) ** 0.5 * jnp.abs(level)

    def attempt(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        trials, t, low, low_slope, high, high_slope, _ = carry
        value, slope = along(t)
        sound = value <= ceiling
        flat = sound & (jnp.abs(slope) <= -_FLAT * first)
        short = flat | (sound & (slope < 0))
        low, low_slope = jnp.where(short, t, low), jnp.where(short, slope, low_slope)
        high, high_slope = jnp.where(short, high, t), jnp.where(short, high_slope, slope)
        secant = jnp.where(high_slope > 0, low_slope / (low_slope - high_slope), 0.1)
        inside = low + jnp.clip(secant, 0.1, 0.9) * (high - low)
        t = jnp.where(jnp.isinf(high), 4 * t, inside)
        return trials + 1, t, low, low_slope, high, high_slope, flat

    zero = jnp.zeros_like(first)
    start = jnp.int32(0), guess, zero, first, zero + jnp.inf, first, ~(first < 0)
    return lax.while_loop(lambda c: ~c[-1] & (c[0] < _TRIALS), attempt, start)[2]
