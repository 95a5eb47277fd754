"""The solver of `svm` and `svr`: the dual, one block of rows at a time.

A round picks a block, improves it by pair steps, and updates f from the columns that changed.
Rows that are far from moving drop out, and their values go stale. When the rest seem solved, an
audit computes f afresh on all rows. Only an audit ends the solve.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..iteration import iterate
from ..pairwise import Embedded, Points, count, matrix, take
from ..pairwise.sparse import sparse_product
from ..progress import report
from ..tracing import Device, deferred
from .dual import Dual, Vector
from .pair_steps import LANES, pair_steps
from .problem import Outcome, Point, Settings, share

DEFAULT_TOL = 1e-4

_BLOCK = 1024
_REDUCTION = 0.1  # A round brings its block's violation down to this share.
_STEPS_A_ROW = 8  # Or it ends after so many steps for each row of the block.
_ROUNDS_AN_AUDIT = 300
_AIM = 0.8  # The rounds go to this share of the tolerance, which leaves room for their drift.
_PATIENCE = 3  # Audits in a row that may fail to confirm a gain, before rounding takes the blame.
_LEAST_GAIN = 0.7
_KEEP = 0.0
_FRESH = 4


def default_steps(n: int) -> int:
    """The cap on pair steps. Problems that are not ill-conditioned take under 30 a row."""
    return 1_000_000 + 500 * n


class _Rounds(NamedTuple):
    alpha: Vector
    values: Vector  # K α, in the active rows.
    squared_norm: Array
    active: Array
    block: Array  # The rows of the last round; n stands for none.
    rounds: Array
    steps: Array
    error: Array
    done: Array


class _Audit(NamedTuple):
    alpha: Vector
    values: Vector
    intercept: Array
    objective: Array
    least: Array  # The smallest error so far.
    failures: Array
    steps: Array
    error: Array
    done: Array


class _Solver(NamedTuple):
    device: Device
    kernel: Embedded
    x: Points
    dual: Dual  # In the wide type.
    intercept: bool
    settings: Settings

    def solve(self, start: Vector) -> _Audit:
        zeros, zero = jnp.zeros_like(self.dual.y), jnp.zeros((), self.device.wide)
        never, none = zero + jnp.inf, jnp.int32(0)
        state = _Audit(start, zeros, zero, zero, never, none, none, never, jnp.bool_(False))
        return iterate(self.epoch, state, self.settings.max_steps, self.settings.label)

    def epoch(self, state: _Audit) -> _Audit:
        """Rounds and then an audit. The first has only the audit, of the start."""
        n, first = len(state.alpha), jnp.isinf(state.least)
        size = min(_BLOCK, n + 1 + -(n + 1) % LANES)
        everyone, block = jnp.ones(n, bool), jnp.full(size, n, jnp.int32)
        rounds = _Rounds(
            state.alpha, state.values, jnp.sum(state.alpha * state.values), everyone, block,
            jnp.int32(0), state.steps, state.error, first,
        )  # fmt: skip
        rounds = iterate(self.round, rounds, self.settings.max_steps)

        alpha, dual = rounds.alpha, self.dual
        values = sparse_product(
            self.device, self.kernel, self.x, self.x, alpha, everyone, v=alpha[:, None]
        )
        b = self.best_intercept(alpha, *dual.slopes(alpha, values))
        b = b.astype(self.kernel.dtype).astype(b.dtype)
        objective = jnp.sum(dual.losses(values + b) + alpha * values / 2)
        error = share(dual.gaps(alpha, values + b).sum(), jnp.abs(objective))

        gained = (error < _LEAST_GAIN * state.least) | (rounds.rounds >= _ROUNDS_AN_AUDIT)
        failures = jnp.where(gained, 0, state.failures + 1)
        done = ~(error > self.settings.tol) | jnp.isinf(error) | (failures >= _PATIENCE)
        done |= rounds.steps >= self.settings.max_steps
        least = jnp.minimum(error, state.least)
        return _Audit(alpha, values, b, objective, least, failures, rounds.steps, error, done)

    def round(self, state: _Rounds) -> _Rounds:
        alpha, values, dual, settings = state.alpha, state.values, self.dual, self.settings
        aimed = self.with_margin(alpha, state.squared_norm)
        above, below = self.slopes(aimed, state)
        lowest, highest = above.min(), below.max()
        if not self.intercept:
            lowest, highest = jnp.minimum(lowest, 0), jnp.maximum(highest, 0)
        spread = highest - lowest
        active = state.active & (
            (above <= highest + _KEEP * spread) | (below >= lowest - _KEEP * spread)
        )
        level = (lowest + highest) / 2
        block = _choose(above - level, below - level, dual.free(alpha), state.block, spread)
        active = active.at[block].set(True, mode="drop")

        points = take(self.x, jnp.where(block < len(alpha), block, block[0]))
        lacking = aimed._replace(y=aimed.y - values + (level if self.intercept else 0))
        lacking, old = jax.tree.map(lambda a: _rows(a, block), (lacking, alpha))
        new, steps = self.improve(points, lacking, old, spread, settings.max_steps - state.steps)
        change = new - old
        moved = sparse_product(self.device, self.kernel, self.x, points, change, active)
        squared_norm = state.squared_norm + jnp.sum(change * _rows(2 * values + moved, block))
        state = state._replace(
            alpha=alpha.at[block].set(new, mode="drop"), values=values + moved,
            squared_norm=squared_norm, active=active, block=block,
            rounds=state.rounds + 1, steps=state.steps + steps,
        )  # fmt: skip

        b = self.best_intercept(state.alpha, *self.slopes(dual, state))
        gap = jnp.sum(jnp.where(active, dual.gaps(state.alpha, state.values + b), 0))
        error = share(gap, jnp.abs(dual.bound(state.alpha, squared_norm) + gap))
        done = ~(error > _AIM * settings.tol) | ~change.any() | (state.steps >= settings.max_steps)
        if settings.label is not None:
            done |= report(settings.label, state.steps, settings.max_steps, False, error=error)
        return state._replace(error=error, done=done | (state.rounds >= _ROUNDS_AN_AUDIT))

    def improve(
        self, points: Points, block: Dual, alpha: Vector, violation: Array, steps_left: Array
    ) -> tuple[Vector, Array]:
        """Pair steps on a block, whose last place is kept empty."""
        block, gram = (
            jax.tree.map(lambda a: a.astype(alpha.dtype), block),
            matrix(self.kernel, points),
        )
        if not self.intercept:
            # A spare row with a zero kernel and no bounds: a step with it moves one α alone.
            gram = gram.at[-1].set(0).at[:, -1].set(0)
            lower, upper = block.lower.at[-1].set(-jnp.inf), block.upper.at[-1].set(jnp.inf)
            block = block._replace(lower=lower, upper=upper)
        # Below this, a step is lost in the rounding of α.
        grain = jnp.max(jnp.where(block.free(alpha), jnp.abs(alpha) * jnp.diagonal(gram), 0))
        slack = jnp.maximum(_REDUCTION * violation, jnp.finfo(alpha.dtype).eps * grain)
        most = jnp.minimum(_STEPS_A_ROW * len(alpha), steps_left)
        new, steps = pair_steps(gram, block, alpha, slack.astype(alpha.dtype), most)
        return new.at[-1].set(0), steps

    def with_margin(self, alpha: Vector, squared_norm: Array) -> Dual:
        """The problem with its corners moved a little, at the price of a quarter of the tolerance.

        A row that misses its corner on the side of the loss adds C times the miss to the gap, and
        on the other side only α times. With a large C, rounding alone would keep the gap open.
        """
        dual, total = self.dual, jnp.abs(alpha).sum()
        margin = share(
            self.settings.tol / 4 * jnp.maximum(dual.bound(alpha, squared_norm), 0), total
        )
        one_sided = (dual.lower == 0) | (dual.upper == 0)
        epsilon = dual.epsilon - margin
        return dual._replace(epsilon=jnp.where(one_sided, epsilon, jnp.maximum(epsilon, 0)))

    def slopes(self, dual: Dual, state: _Rounds) -> tuple[Vector, Vector]:
        above, below = dual.slopes(state.alpha, state.values)
        return jnp.where(state.active, above, jnp.inf), jnp.where(state.active, below, -jnp.inf)

    def best_intercept(self, alpha: Vector, above: Vector, below: Vector) -> Array:
        return (
            self.dual.intercept(alpha, above, below) if self.intercept else jnp.zeros_like(above[0])
        )


def _rows(vector: Vector, block: Array) -> Vector:
    return vector.at[block].get(mode="fill", fill_value=0)


def _choose(above: Vector, below: Vector, free: Array, last: Array, unit: Array) -> Array:
    """The next block. In order: the worst rows that can rise and that can fall, a quarter of it
    each; the free rows of the `last` block, newest first; and then the next worst."""
    n, size = len(free), len(last)
    if n < size:
        places = jnp.arange(size, dtype=jnp.int32)
        return jnp.where(_rows((above < jnp.inf) | (below > -jnp.inf), places), places, n)
    places = jnp.arange(size, dtype=jnp.float32)
    rank = jnp.full(n, jnp.inf, jnp.float32)
    rank = rank.at[jnp.where(_rows(free, last), last, n)].set(
        size / _FRESH + places / size, mode="drop"
    )
    for urgency in (-above, below):
        top, rows = lax.top_k((urgency / jnp.abs(unit)).astype(jnp.float32), size // 2)
        rank = rank.at[rows].min(jnp.where(top > -jnp.inf, places[: size // 2], jnp.inf))
    top, rows = lax.top_k(-rank, size)
    return jnp.where((top > -jnp.inf) & (places < size - 1), rows, n)


@deferred(lambda kernel, x, *_: count(x) ** 2)
def solve_duals(
    device: Device, kernel: Embedded, x: Points, duals: Dual, settings: Settings, intercept: bool
) -> tuple[Outcome, Array]:
    """Solve each of the k stacked `duals` in turn. Also returns K α, of shape (k, n)."""
    tol = jnp.where(jnp.isnan(settings.tol), DEFAULT_TOL, settings.tol)
    start = jnp.zeros_like(duals.y) if settings.start is None else settings.start.coefficients.T
    settings = Settings(tol, settings.max_steps, settings.key, None, settings.label)

    def solve(column: tuple[Dual, Vector]) -> _Audit:
        dual, start = column
        wide = jax.tree.map(lambda a: a.astype(device.wide), dual)
        solver = _Solver(device, kernel, x, wide, intercept, settings)
        return solver.solve(dual.feasible(start, intercept))

    found, dtype = lax.map(solve, (duals, start)), kernel.dtype
    alpha = jnp.where(jnp.isfinite(found.error)[:, None], found.alpha, jnp.nan)
    point, error = Point(alpha.T, found.intercept.astype(dtype)), found.error.max().astype(dtype)
    objective = found.objective.sum().astype(dtype)
    return Outcome(point, objective, error, error <= tol, found.steps.max()), found.values.astype(
        dtype
    )
