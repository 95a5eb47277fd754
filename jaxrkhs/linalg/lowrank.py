"""K ≈ F Fᵀ by randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber), in blocks.

A pivot is drawn in proportion to the part of k(x, x) that the earlier pivots leave unexplained, so
clusters, repeats and outliers each get their due.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..pairwise import Embedded, Points, count, even_size, matrix, matrix_diagonal, take

_BLOCK = 256  # Pivots a round: enough for a matrix product to run at full speed.
_PROPOSALS = 2  # Candidates a pivot, as those that explain each other are turned down.
_ROUNDING = 16  # A leftover below this many eps of k(x, x) is noise.


class LowRank(NamedTuple):
    """The rows of `factor`, block by block, are the columns of F; from `rank` on they are zero."""

    factor: Float[Array, "blocks block n"]
    pivots: Int[Array, " blocks*block"]
    rank: Array
    leftover: Float[Array, " n"]  # The diagonal of K − F Fᵀ.

    @property
    def blocks(self) -> Array:
        """How many blocks are in use."""
        return -(-self.rank // self.factor.shape[1])


def pivoted_cholesky(
    kernel: Embedded, x: Points, rank: int, key: Array, weights: Any = 1.0, negligible: Any = 0.0
) -> LowRank:
    """At most `rank` pivots. Time n·rank², memory n·rank.

    Rows count by their `weights`. It stops early when nothing is left, or when the pivots of a
    round each take less than `negligible` off the weighted trace.
    """
    n, block = count(x), even_size(rank, _BLOCK)
    blocks = -(-rank // block)
    diagonal = matrix_diagonal(kernel, x)
    floor = _ROUNDING * jnp.finfo(kernel.dtype).eps * diagonal

    def unexplained(state: LowRank, rows: Array, values: Array, everywhere: bool) -> Array:
        """`values`, of K at `rows` against themselves or against all, less F Fᵀ there."""

        chosen = state.factor[:, :, rows].mT

        def subtract(b: Array, rest: Array) -> Array:
            return rest - chosen[b] @ (state.factor[b] if everywhere else chosen[b].T)

        return lax.fori_loop(0, state.blocks, subtract, values)

    def extend(carry: tuple[LowRank, Array, Array]) -> tuple[LowRank, Array, Array]:
        state, key, _ = carry
        key, draw, thin = jax.random.split(key, 3)
        mass = (weights * state.leftover).astype(float)
        proposed = jax.random.choice(draw, n, (_PROPOSALS * block,), p=mass / mass.sum())
        among = matrix(kernel, take(x, proposed), take(x, proposed), precise=True)
        among = unexplained(state, proposed, among, everywhere=False)
        chance = jax.random.uniform(thin, proposed.shape, kernel.dtype)
        bar = jnp.maximum(chance * jnp.diagonal(among), floor[proposed])
        chosen, lower, accepted = _thin(among, bar, block, rank - state.rank)
        pivots, live = proposed[chosen], jnp.arange(block) < accepted

        rows = matrix(kernel, take(x, pivots), x, precise=True)
        rows = _inverse(lower, live) @ unexplained(state, pivots, rows, everywhere=True)
        leftover = state.leftover - jnp.sum(rows * rows, axis=0)
        # A proposal that rounding alone had kept alive must not come up again.
        spent = jnp.where(jnp.diagonal(among) > floor[proposed], n, proposed)
        spent = jnp.concatenate([spent, jnp.where(live, pivots, n)])
        leftover = jnp.where(leftover > floor, leftover, 0).at[spent].set(0, mode="drop")
        gain = jnp.sum(weights * (state.leftover - leftover)) / jnp.maximum(accepted, 1)

        places = state.rank + jnp.arange(block)
        factor = state.factor.reshape(-1, n).at[places].set(rows, mode="drop")
        pivots = state.pivots.at[places].set(pivots.astype(jnp.int32), mode="drop")
        state = LowRank(factor.reshape(state.factor.shape), pivots, state.rank + accepted, leftover)
        return state, key, gain.astype(kernel.dtype)

    def unfinished(carry: tuple[LowRank, Array, Array]) -> Array:
        state, _, gain = carry
        return (state.rank < rank) & (gain > negligible) & (jnp.sum(weights * state.leftover) > 0)

    empty = LowRank(
        jnp.zeros((blocks, block, n), kernel.dtype),
        jnp.zeros(blocks * block, jnp.int32),
        jnp.int32(0),
        jnp.maximum(diagonal, 0),
    )
    return lax.while_loop(unfinished, extend, (empty, key, jnp.array(jnp.inf, kernel.dtype)))[0]


def _thin(among: Array, bar: Array, block: int, room: Array) -> tuple[Array, Array, Array]:
    """Accept proposals in turn, each if what the accepted ones leave of it is above its `bar`.

    That gives the distribution of pivots drawn one at a time. Returns their places among the
    proposals, their Cholesky factor, and their number.
    """

    def candidates(carry: tuple[Array, ...]) -> Array:
        _, _, leftover, last, _ = carry
        return (leftover > bar) & (jnp.arange(len(bar)) > last)

    def accept(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        chosen, rows, leftover, _, accepted = carry
        j = jnp.argmax(candidates(carry)).astype(jnp.int32)
        row = (
            ((among[j] - rows[:, j] @ rows) * lax.rsqrt(leftover[j])).at[j].set(leftover[j] ** 0.5)
        )
        return (
            chosen.at[accepted].set(j),
            rows.at[accepted].set(row),
            leftover - row**2,
            j,
            accepted + 1,
        )

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return (carry[-1] < jnp.minimum(block, room)) & jnp.any(candidates(carry))

    chosen, rows = jnp.zeros(block, jnp.int32), jnp.zeros((block, len(bar)), among.dtype)
    start = chosen, rows, jnp.diagonal(among), jnp.int32(-1), jnp.int32(0)
    chosen, rows, _, _, accepted = lax.while_loop(unfinished, accept, start)
    return chosen, rows[:, chosen].T, accepted


def _inverse(lower: Array, live: Array) -> Array:
    """The inverse of the `live` corner of a lower triangle, with zeros around it."""
    eye = jnp.eye(len(lower), dtype=lower.dtype)
    lower = jnp.where(live[:, None], lower, eye)
    return lax.linalg.triangular_solve(lower, eye * live[:, None], left_side=True, lower=True)
