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
from ..tracing import Device, deferred
from ..tracing.meshes import divided, whole
from .lapack import lower_factor, substitute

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

        chosen = whole(state.factor[:, :, rows].mT)

        def subtract(b: Array, rest: Array) -> Array:
            return rest - chosen[b] @ (state.factor[b] if everywhere else chosen[b].T)

        return lax.fori_loop(0, state.blocks, subtract, values)

    def extend(carry: tuple[LowRank, Array, Array]) -> tuple[LowRank, Array, Array]:
        state, key, _ = carry
        key, draw, thin = jax.random.split(key, 3)
        mass = (weights * state.leftover).astype(float)
        proposed = whole(jax.random.choice(draw, n, (_PROPOSALS * block,), p=mass / mass.sum()))
        among = matrix(kernel, take(x, proposed), take(x, proposed), precise=True)
        among = whole(unexplained(state, proposed, whole(among), everywhere=False))
        chance = jax.random.uniform(thin, proposed.shape, kernel.dtype)
        bar = jnp.maximum(chance * jnp.diagonal(among), floor[proposed])
        chosen, lower, accepted = _thin(among, bar, floor[proposed], rank - state.rank, block=block)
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
        divided(jnp.zeros((blocks, block, n), kernel.dtype), -1),
        jnp.zeros(blocks * block, jnp.int32),
        jnp.int32(0),
        jnp.maximum(diagonal, 0),
    )
    return lax.while_loop(unfinished, extend, (empty, key, jnp.array(jnp.inf, kernel.dtype)))[0]


@deferred(lambda among, *_: among.size)
def _thin(device: Device, among: Array, bar: Array, floor: Array, room: Array, block: int) -> Any:
    """The accepted proposals' places, their Cholesky factor, and their number, at most `room`."""
    if device.platform == "cpu":
        return _thin_in_turn(among, bar, block, room)
    return _thin_at_once(among.astype(device.wide), bar, floor, block, room)


def _thin_at_once(among: Array, bar: Array, floor: Array, block: int, room: Array) -> Any:
    """Accept each proposal of which all the earlier ones leave more than its `bar`.

    That takes two factorisations, where a step for each pivot would leave an accelerator idle.
    """

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        jitter = 4 * carry[1]
        return jnp.diagonal(lower_factor(among + jnp.diag(jitter))) ** 2, jitter

    def failed(carry: tuple[Array, Array]) -> Array:
        return jnp.isnan(carry[0]).any() & jnp.all(carry[1] < floor / jnp.finfo(bar.dtype).eps)

    floor = jnp.maximum(floor, jnp.finfo(bar.dtype).tiny).astype(among.dtype)
    left, jitter = lax.while_loop(failed, attempt, (floor * jnp.nan, floor / 4))
    good = left - jitter > bar
    chosen = jnp.argsort(~good)[:block].astype(jnp.int32)
    lower = lower_factor((among + jnp.diag(jitter))[chosen][:, chosen]).astype(bar.dtype)
    return chosen, lower, jnp.minimum(good.sum(dtype=jnp.int32), jnp.minimum(block, room))


def _thin_in_turn(among: Array, bar: Array, block: int, room: Array) -> Any:
    """Accept each proposal of which the accepted ones leave more than its `bar`.

    That gives exactly the distribution of pivots drawn one at a time.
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
    return substitute(lower, eye * live[:, None])
