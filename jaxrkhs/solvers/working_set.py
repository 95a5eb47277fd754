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

from .. import checks
from ..iteration import iterate
from ..pairwise import Embedded, Points, cost, count, matrix, matrix_diagonal, sparse_product, take
from ..progress import report
from ..tracing import Device, deferred
from .admm import PAIR_STEPS, admm
from .blocks import block_size, in_block, next_block
from .dual import Dual, Vector
from .pair_steps import pair_steps
from .problem import Outcome, Point, Settings, share

DEFAULT_TOL = 1e-4

_REDUCTION = 0.1  # A round brings the violation in its block down to this share,
_FULL_REDUCTION = 0.01  # or to this one if the block holds all the active rows,
_STEPS_A_ROW = 8  # in at most so many steps for each of its places.
_ROUNDS_AN_AUDIT = 300  # At most. An audit also brings back rows that dropped out too soon.
_AIM = 0.7  # The rounds go to this share of the tolerance, which leaves room for their drift.
_CLOSE = 0.01  # Within this share of f's spread from a corner, the rounding of K shows in the gap.
_NOISE = 1e-5  # Or within this share of ‖k(x, x) α‖, where large coefficients cancel.
_PATIENCE = 3  # Audits in a row that may fail to confirm a gain, before rounding takes the blame.
_LEAST_GAIN = 0.7


def default_steps(n: int) -> int:
    """The cap on pair steps. A well-conditioned problem takes a few for each row."""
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
        """Rounds and then an audit. The first is only an audit, which makes the start feasible."""
        n, dual, settings = len(state.alpha), self.dual, self.settings
        block = jnp.full(block_size(n, cost(self.kernel, self.x)), n, jnp.int32)
        rounds = _Rounds(
            state.alpha, state.values, jnp.sum(state.alpha * state.values), jnp.ones(n, bool),
            block, jnp.int32(0), state.steps, state.error, jnp.isinf(state.least),
        )  # fmt: skip
        rounds = iterate(self.round, rounds, settings.max_steps)

        # Rounding can take one half of a pair step, and the gap is a bound only while Σ α = 0.
        alpha = dual.feasible(rounds.alpha, self.intercept).astype(rounds.alpha.dtype)
        values = self.afresh(alpha, n < len(block))
        b = self.best_intercept(alpha, *dual.slopes(alpha, values))
        b = b.astype(alpha.dtype).astype(b.dtype)
        objective = jnp.sum(dual.losses(values + b) + alpha * values / 2)
        error = share(dual.gaps(alpha, values + b).sum(), jnp.abs(objective))

        gained = (error < _LEAST_GAIN * state.least) | (rounds.rounds >= _ROUNDS_AN_AUDIT)
        failures = jnp.where(gained, 0, state.failures + 1)
        done = (error <= settings.tol) | ~jnp.isfinite(error) | (failures >= _PATIENCE)
        done |= rounds.steps >= settings.max_steps
        least = jnp.minimum(error, state.least)
        return _Audit(alpha, values, b, objective, least, failures, rounds.steps, error, done)

    def afresh(self, alpha: Vector, small: bool) -> Vector:
        """K α, in the widest type wherever a small change in it would change the gap."""
        wide = self.kernel.widened(self.device)

        def times(kernel: Embedded, wanted: Array) -> Vector:
            return sparse_product(self.device, kernel, self.x, self.x, alpha, wanted)

        if small or alpha.dtype == self.device.wide:
            return times(wide, jnp.ones(len(alpha), bool))
        values = times(self.kernel, jnp.ones(len(alpha), bool))
        above, below = self.dual.slopes(alpha, values)
        b = self.best_intercept(alpha, above, below)
        noise = _NOISE * jnp.linalg.norm(alpha * matrix_diagonal(self.kernel, self.x))
        close = jnp.minimum(above + b, -below - b) < jnp.maximum(_CLOSE * values.std(), noise)
        close |= self.dual.free(alpha)
        return jnp.where(close, times(wide, close), values)

    def round(self, state: _Rounds) -> _Rounds:
        alpha, values, dual, settings = state.alpha, state.values, self.dual, self.settings
        n, whole = len(alpha), len(alpha) < len(state.block)
        aimed = self.with_margin(alpha, state.squared_norm)
        above, below = self.slopes(aimed, state)
        b = self.best_intercept(alpha, above, below)
        urgencies = jnp.stack([-above - b, below + b])
        worst = urgencies.max(axis=1) if self.intercept else urgencies.max(axis=1, initial=0)
        violation = worst.sum()
        # A row stays while some other could pair with it.
        paired = jnp.any(urgencies >= -jnp.abs(worst[::-1, None]), axis=0)
        active = state.active & (paired | whole)
        urgencies /= jnp.abs(violation)
        block = next_block(urgencies, dual.free(alpha), state.block, state.error, state.steps)
        outside = active.at[block].set(False, mode="drop")

        # The gap falls about as the violation does, so the last round need not go all the way.
        reduction = jnp.where(outside.any(), _REDUCTION, _FULL_REDUCTION)
        slack = violation * jnp.clip(settings.tol / state.error / 4, reduction, 0.3)
        points = take(self.x, jnp.where(block < n, block, block[0]))
        lacking = aimed._replace(y=aimed.y - values - b)
        lacking, old = jax.tree.map(lambda a: in_block(a, block), (lacking, alpha))
        new, inside, steps = self.improve(points, lacking, old, slack, state.steps)
        change = new - old
        squared_norm = state.squared_norm + jnp.sum(change * (2 * in_block(values, block) + inside))
        if not whole:
            values += sparse_product(self.device, self.kernel, self.x, points, change, outside)
        state = state._replace(
            alpha=alpha.at[block].set(new, mode="drop"),
            values=values.at[block].add(inside, mode="drop"),
            squared_norm=squared_norm,
            active=outside.at[block].set(True, mode="drop"),
            block=block,
            rounds=state.rounds + 1,
            steps=state.steps + steps,
        )

        b = self.best_intercept(state.alpha, *self.slopes(dual, state))
        gap = jnp.sum(jnp.where(state.active, dual.gaps(state.alpha, state.values + b), 0))
        error = share(gap, jnp.abs(dual.bound(state.alpha, squared_norm) + gap))
        done = ~(error > _AIM * settings.tol) | ~change.any() | (state.steps >= settings.max_steps)
        if settings.label is not None:
            done |= report(
                settings.label, state.steps, settings.max_steps, done & False, error=error
            )
        return state._replace(error=error, done=done | (state.rounds >= _ROUNDS_AN_AUDIT))

    def improve(
        self, points: Points, block: Dual, alpha: Vector, slack: Array, steps: Array
    ) -> tuple[Vector, Vector, Array]:
        """Pair steps on a block. Returns its new α, the change in its values, and the steps."""
        block, slack = checks.cast((block, slack), alpha.dtype)
        gram = matrix(self.kernel, points)
        if not self.intercept:
            # In the last place, a spare row with a zero kernel and no bounds: a step with it moves
            # one α alone.
            gram = gram.at[-1].set(0).at[:, -1].set(0)
            lower, upper = block.lower.at[-1].set(-jnp.inf), block.upper.at[-1].set(jnp.inf)
            block = block._replace(lower=lower, upper=upper)
        # Below this, a step is lost in the rounding of α.
        grain = jnp.max(jnp.where(block.free(alpha), jnp.abs(alpha) * jnp.diagonal(gram), 0))
        slack = jnp.maximum(slack, jnp.finfo(alpha.dtype).eps * grain)
        most = jnp.minimum(_STEPS_A_ROW * len(alpha), self.settings.max_steps - steps)
        start = alpha
        if self.device.platform != "cpu":
            start, most = admm(gram, block, alpha, self.intercept), jnp.minimum(most, PAIR_STEPS)
            block = block._replace(y=block.y - gram @ (start - alpha))
        new, steps = pair_steps(gram, block, start, slack, most)
        steps += jnp.any(start != alpha) * len(alpha)  # ADMM counts as a step for each row.
        new = new.at[-1].set(0)
        return new, gram @ (new - alpha), steps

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
        return _Solver(device, kernel, x, wide, intercept, settings).solve(start)

    found, dtype = lax.map(solve, (duals, start)), kernel.dtype
    alpha = jnp.where(jnp.isfinite(found.error)[:, None], found.alpha, jnp.nan)
    point, error = Point(alpha.T, found.intercept.astype(dtype)), found.error.max().astype(dtype)
    objective = found.objective.sum().astype(dtype)
    return Outcome(point, objective, error, error <= tol, found.steps.max()), found.values.astype(
        dtype
    )
