"""Most of a block's solution in a few large operations, for devices on which small ones are slow.

ADMM splits the dual into its quadratic, which one factorisation solves for good, and its bounds
and corners, which are solved row by row. An iteration is one product with a vector, and their
number is fixed, so the device never waits to hear whether to go on.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..linalg.lapack import lower_factor, substitute
from .dual import Dual, Vector

_ITERATIONS, _UNROLLED = 128, 8
_RELAXATION = 1.6
_PENALTIES = (1e-3, 1.0)  # The least and the most, as shares of k(x, x).

PAIR_STEPS = 32
"""How many pair steps may follow. They are what guarantees progress."""


def admm(gram: Float[Array, "q q"], dual: Dual, alpha: Vector, intercept: bool) -> Vector:
    """A feasible α that is no worse than `alpha`. `dual.y` is what K α still lacks at the start."""
    # The penalty is an exchange rate between the two: slopes over the widths of the bounds.
    width = dual.upper - dual.lower
    present, peak = (width > 0) & jnp.isfinite(width), jnp.diagonal(gram).max()
    above, below = dual.slopes(alpha, jnp.zeros_like(alpha))
    violation = jnp.maximum(jnp.maximum(-above, below), 0)
    rho = jnp.sum(violation, where=present) / jnp.sum(width, where=present & (violation > 0))
    rho = jnp.clip(jnp.nan_to_num(rho), *(share * peak for share in _PENALTIES))

    eye = jnp.diag(present.astype(gram.dtype))
    shifted = jnp.where(present[:, None] & present[None], gram, 0) + rho * jnp.eye(
        len(gram), dtype=gram.dtype
    )
    root = substitute(lower_factor(shifted), eye)
    inverse = root.T @ root
    if intercept:  # Then its results sum to 0.
        response = inverse.sum(axis=1)
        inverse -= response[:, None] * response[None] / response.sum()

    def iteration(_: Array, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        new, scaled = carry
        smooth = alpha + inverse @ (dual.y + rho * (new - alpha - scaled))
        wanted = _RELAXATION * smooth + (1 - _RELAXATION) * new + scaled
        new = jnp.clip(wanted - dual.epsilon / rho, 0, dual.upper)
        new += jnp.clip(wanted + dual.epsilon / rho, dual.lower, 0)
        return new, wanted - new

    new, _ = lax.fori_loop(0, _ITERATIONS, iteration, (alpha, dual.y / rho), unroll=_UNROLLED)
    new = jnp.where(present, new, alpha)
    if intercept:
        new = _balanced(dual, alpha, new)

    # On the way from the old α the objective is at most this parabola.
    change = new - alpha
    slope = dual.epsilon @ (jnp.abs(new) - jnp.abs(alpha)) - dual.y @ change
    bend = change @ gram @ change
    partial = jnp.clip(alpha - slope / bend * change, dual.lower, dual.upper)
    return jnp.where(slope < 0, jnp.where(bend < -1.5 * slope, new, partial), alpha)


def _balanced(dual: Dual, old: Vector, new: Vector) -> Vector:
    """`new` with the sum of `old`: by moving its free rows, or else by taking changes back."""
    excess = jnp.sum(new - old)
    limit = jnp.where(excess > 0, dual.lower, dual.upper)
    room = jnp.where(dual.free(new), jnp.where(new * excess > 0, new, new - limit), 0)
    back = jnp.where((new - old) * excess > 0, new - old, 0)
    room = jnp.where(jnp.abs(room.sum()) > jnp.abs(excess), room, back)
    return new - room * jnp.where(excess == 0, 0, excess / room.sum())
