"""What can be learnt about J from the predictions alone, with no pass over K."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..linalg import Curvature
from .line_search import line_search
from .problem import Problem, allowance, relative_gap, share

_INTERCEPT_STEPS = 30  # Newton's method with line searches needs a handful.
_DAMPING = 100  # In eps of the curvature: what keeps a softmax's Hessian from being singular.


def by_system(problem: Problem, values: Float[Array, "n k"]) -> Float[Array, " systems"]:
    """A sum over the rows: for each of ridge's separate columns, or else over all the outputs."""
    return values.sum(axis=0 if problem.loss is None else None).reshape(-1)


def objectives(problem: Problem, predictions: Array, squares: Array) -> Float[Array, " systems"]:
    """J, where the columns of `squares` add up to the squared norms."""
    if problem.loss is None:
        weights = problem.weights[:, None]
        losses = weights * jnp.where(weights > 0, predictions - problem.y, 0) ** 2 / 2
    else:
        losses = problem.losses(predictions)[:, None].astype(predictions.dtype)
    return by_system(problem, losses) + by_system(problem, problem.reg[None] * squares) / 2


def relative_error(problem: Problem, gap: Array, objective: Array) -> Array:
    """The `error` of a fit."""
    zeros = jnp.zeros((len(problem.y), problem.outputs), objective.dtype)
    at_zero = objectives(problem, zeros, zeros)
    at_zero = jnp.where(jnp.isfinite(at_zero), at_zero, 0)
    return jnp.max(relative_gap(gap, objective, at_zero, problem.kernel.dtype))


class Line(NamedTuple):
    """A direction from a point: what it adds to the predictions, J's slope, and reg · ‖it‖²."""

    change: Float[Array, "n k"]
    slope: Array
    bend: Array


def search(problem: Problem, predictions: Array, line: Line) -> Array:
    """How far along `line` J is lowest; 0 if it does not fall."""
    wide, dtype = predictions.dtype, problem.kernel.dtype
    losses, slopes = problem.losses(predictions).astype(wide), problem.slopes(predictions)
    # The penalty's slope follows from J's, which is known to more digits than its two parts.
    rest = line.slope - jnp.sum(slopes * line.change)
    level = jnp.abs(losses).sum()  # It tells the search what is mere rounding.

    def along(t: Array) -> tuple[Array, Array]:
        moved = predictions + t * line.change
        rise = jnp.sum(problem.losses(moved) - losses) + t * rest + t * t * line.bend / 2
        slope = line.slope + jnp.sum((problem.slopes(moved) - slopes) * line.change) + t * line.bend
        return level + rise, slope

    return line_search(along, level, line.slope, jnp.ones((), wide), dtype)


def centred(v: Array, invariant: Array) -> Array:
    """`v`, less its mean over the outputs if the loss is `invariant` to that."""
    return v - jnp.where(invariant, v.mean(axis=-1, keepdims=True), 0)


def best_intercept(problem: Problem, values: Array, b: Array, invariant: Array) -> Array:
    """The b that minimises J where f has these `values`, starting from the given one."""
    if not problem.intercept:
        return b
    eps = jnp.finfo(problem.kernel.dtype).eps

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, b, _ = carry
        predictions = values + b[None]

        def total(shift: Array) -> tuple[Array, Array]:
            slopes = problem.slopes(predictions + shift[None]).astype(b.dtype)
            return slopes.sum(axis=0), slopes

        hessian, slopes = jax.jacfwd(total, has_aux=True)(jnp.zeros_like(b))
        gradient, hessian = slopes.sum(axis=0), jnp.where(jnp.isfinite(hessian), hessian, 0)
        # An output with no curvature follows its gradient, and the search finds the distance.
        own = jnp.diagonal(hessian)
        damping = jnp.where(own > 0, _DAMPING * eps * own, problem.weights.sum())
        if len(b) == 1:
            way = -gradient / (own + damping)
        else:
            way = centred(-jnp.linalg.solve(hessian + jnp.diag(damping), gradient), invariant)
        line = Line(jnp.broadcast_to(way[None], values.shape), gradient @ way, 0 * way[0])
        move = jnp.nan_to_num(search(problem, predictions, line) * way)
        noise = 4 * eps * (jnp.abs(predictions).mean(axis=0) + share(jnp.abs(slopes).sum(0), own))
        return steps + 1, b + move, jnp.any(jnp.abs(move) > jnp.where(own > 0, noise, 0))

    start = jnp.int32(0), b, jnp.array(True)
    return lax.while_loop(lambda c: c[2] & (c[0] < _INTERCEPT_STEPS), step, start)[1]


def allowed(problem: Problem, predictions: Array) -> Float[Array, " k"]:
    """How far off each output may be under default settings."""
    present = problem.weights[:, None] > 0
    variance = jnp.var(predictions, axis=0, where=present)
    square = jnp.mean(predictions**2, axis=0, where=present)
    if problem.loss is None:
        square = jnp.mean(problem.y.astype(square.dtype) ** 2, axis=0, where=present)
    return allowance(variance, square, problem.kernel.dtype)


def shortfall(
    problem: Problem, predictions: Array, curvature: Curvature, change: Array, softness: Array
) -> Array:
    """The error of the predictions over what is allowed, if a quadratic model asks for `change`.

    The model is blind to two things, which count as well: rows whose curvature gives way within
    the change, as at a corner, and a pull on the intercept that no curvature answers. Such a
    force moves f by at most `softness`, which is k(x, x) / reg.
    """
    present = problem.weights[:, None] > 0
    # On a CPU the maximum of a large array passes over NaN.
    off = jnp.max(jnp.nan_to_num(jnp.abs(change), nan=jnp.inf), axis=0, where=present, initial=0)
    if problem.loss is not None:
        answer = curvature.times(change)
        expected = problem.slopes(predictions) + answer
        slopes, later = jax.jvp(problem.slopes, (predictions + change,), (change,))
        yielded = jnp.sum((later - answer / 2) * change, axis=1, keepdims=True) < 0
        off += softness * jnp.max(jnp.abs(slopes - expected), axis=0, where=yielded, initial=0)
        if problem.intercept:
            firmness = 1 / softness + curvature.diagonals().sum(axis=0)
            off += jnp.abs(expected.sum(axis=0)) / firmness
    return jnp.max(share(off, allowed(problem, predictions)))
