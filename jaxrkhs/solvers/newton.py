"""Newton's method: inexact steps by conjugate gradients, each followed to its lowest point."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..iteration import iterate
from ..progress import pressed
from ..tracing import Device, deferred
from .problem import Outcome, Point, Problem, Settings
from .quadratic import OnCenters, model_of
from .risk import allowed, best_intercept, search, shortfall

MAX_STEPS = 200
# The share of a step that may be left unsolved: far from the minimum, and for the last one.
_LOOSEST, _LAST = 0.25, 0.1
_TYPICAL_MARGIN = 30  # A typical change this far inside the allowance brings the worst inside it.
_ROUNDING_SHARE = 0.5  # Of the allowance. The rest is for rows that were not seen.
_PATIENCE = 4  # Steps in a row that gain nothing have met rounding, or a corner.


@dataclasses.dataclass(frozen=True)
class Newton:
    """Matrix-free Newton's method, on the preconditioned conjugate gradients that `ridge` uses.

    It takes some ten steps of some ten passes over K each. Memory is n·rank, or n + k·m² with m
    `centers`, and n·k² for the curvature of k outputs.
    """


class _State(NamedTuple):
    point: Point
    values: Array  # Of f at the rows.
    memory: Any
    objective: Array
    decrement: Array  # Of the last step: √(2 · what the quadratic model promised).
    lowest: tuple[Array, Array]  # Of those two.
    idle: Array
    accurate: Array  # Whether the last step was already within the allowance.
    steps: Array
    error: Array
    done: Array


@deferred(lambda problem, settings: problem.footprint)
def solve_newton(device: Device, problem: Problem, settings: Settings) -> Outcome:
    model, dtype = model_of(device, problem), problem.kernel.dtype
    solve, memory = model.prepare(settings.key)
    invariant, softness = problem.is_shift_invariant(), model.diagonal.max() / problem.reg[0]

    def converged(state: _State) -> Array:
        return jnp.where(jnp.isnan(settings.tol), state.accurate, state.error <= settings.tol)

    def step(state: _State) -> _State:
        b = best_intercept(problem, state.values, state.point.intercept, invariant)
        point = state.point._replace(intercept=b)
        at = model.read(point)
        least, smallest = state.lowest
        # What the coefficients lost when they were rounded shows only now.
        allowances, present = allowed(problem, at.predictions), problem.weights[:, None] > 0
        lost = jnp.mean((at.predictions - state.values - b[None]) ** 2, axis=0, where=present)
        intact = jnp.all(lost <= (_ROUNDING_SHARE * allowances) ** 2)
        fell = at.objective < least - jnp.finfo(dtype).eps * jnp.abs(at.objective)
        state = state._replace(
            point=point, objective=at.objective, error=at.error,
            lowest=(jnp.minimum(least, at.objective), jnp.minimum(smallest, state.decrement)),
            idle=jnp.where(fell | (state.decrement < 0.7 * smallest), 0, state.idle + 1),
            accurate=state.accurate & intact | (at.error == 0),
        )  # fmt: skip
        over = converged(state) | (state.steps >= settings.max_steps) | (state.idle >= _PATIENCE)
        allowance = allowances.min()
        enough = allowance * jnp.sqrt(at.curvature.values.sum()) / _TYPICAL_MARGIN
        # So much of a step moves no prediction anywhere by more than a share of the allowance.
        harmless = jnp.where(jnp.isnan(settings.tol), _LOOSEST * allowance / softness**0.5, 0)

        def goal(decrement: Array) -> Array:
            # The faster the steps shrink, the more of the next is worth solving for.
            pace = jnp.where(state.steps > 0, decrement / state.decrement, 1)
            needed = jnp.maximum(jnp.minimum(_LAST * decrement, enough), harmless)
            needed = jnp.where(pressed(settings.label, decrement), jnp.inf, needed)
            return jnp.maximum(jnp.fmin(pace, _LOOSEST) * decrement, needed)

        def move() -> _State:
            (direction, line, solved), memory = solve(point, at, goal, state.memory)
            t = search(problem, at.predictions, line)
            # A small step that the search makes a long one was no measure of the distance.
            change = jnp.maximum(t, 1) * line.change
            off = shortfall(problem, at.predictions, at.curvature, change, softness)
            moved = jax.tree.map(lambda a, d: jnp.where(t > 0, a + t * d, a), point, direction)
            predictions = at.predictions + jnp.where(t > 0, t * line.change, 0)
            return state._replace(
                point=moved, values=predictions - moved.intercept[None], memory=memory,
                decrement=jnp.sqrt(jnp.abs(line.slope)), accurate=solved & (off <= 1),
                steps=state.steps + 1,
            )  # fmt: skip

        done = over | ~jnp.isfinite(at.objective)
        return lax.cond(done, lambda: state, move)._replace(done=done)

    values = jnp.zeros((len(problem.y), problem.outputs), device.wide)
    point = model.origin()
    if settings.start is not None:
        point = model.enter(settings.start)
        values = model.values(point) if problem.intercept else values
    inf, zero, no = jnp.array(jnp.inf, device.wide), jnp.int32(0), jnp.array(False)
    state = _State(point, values, memory, inf, inf, (inf, inf), zero, no, zero, inf, no)
    state = iterate(step, state, settings.max_steps, settings.label)
    sound = jnp.isfinite(state.objective)
    point = jax.tree.map(lambda a: jnp.where(sound, a, jnp.nan), model.leave(state.point))
    objective, error = state.objective.astype(dtype), state.error.astype(dtype)
    if isinstance(model, OnCenters):
        predictions = state.values + state.point.intercept[None]
        faithful = model.faithful(
            state.point, predictions, model.preconditioner(state.memory.triangles)
        )
        # Without a step there is no preconditioner, and only an exact start has converged.
        sound &= faithful | (state.steps == 0) | ~jnp.isnan(settings.tol)
    return Outcome(point, objective, error, converged(state) & sound, state.steps)
