"""The gradient of J on a batch of rows, with the top of the spectrum flattened.

A direction is scaled so that a step of 1 along it is the largest that is safe for a loss whose
second derivative is at most `stiffness`. At the minimiser it vanishes on every batch, so steps of
a constant size converge.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..iteration import select
from ..linalg import Curvature
from ..linalg.lapack import eigenpairs
from ..pairwise import count, matrix, take, transposed_times
from . import centers
from .descent import length
from .exact import default_rank, low_rank
from .problem import Point, Problem, share
from .quadratic import OnCenters, OnRows, Reading
from .risk import allowed, objectives, relative_error

_LARGEST_RANK = 1024  # Beyond this the eigenvectors cost more than the passes that they save.
_SAMPLE = 2048  # Rows on which the largest eigenvalue that is left is estimated.
_POWER_STEPS, _POWER_MARGIN = 8, 1.25  # So few steps come this close to an eigenvalue.
_FLOOR = 100  # Eigenvalues below this many eps of the largest are rounding.
# A sketch overstates no direction by more than the first, nor understates one by the second.
_SKETCH_MOST, _SKETCH_LEAST = 12, 0.3
_UNSEEN_MARGIN = 2  # A few points on the fringe have most of the error, which rows understate.
_UNSOLVED = 0.25  # Of the allowance: how far the unsolved part of Newton's step may move f.


class Batch(NamedTuple):
    """`rows` is None for all of them. A last batch that is not full ends in rows beyond n."""

    rows: Array | None
    batches: int
    careful: Array  # Whether the run is close enough to the end to notice where K α cancels.

    def of(self, tree: Any) -> Any:
        """The batch's rows of each array; zeros beyond n."""
        if self.rows is None:
            return tree
        return jax.tree.map(lambda a: a.at[self.rows].get(mode="fill", fill_value=0), tree)

    def problem(self, whole: Problem) -> Problem:
        if self.rows is None:
            return whole
        x, y = take((whole.x, whole.y), jnp.minimum(self.rows, len(whole.y) - 1))
        return dataclasses.replace(whole, x=x, y=y, weights=self.of(whole.weights))


class Direction(NamedTuple):
    vector: Array
    table: list[Array]
    objective: Array  # The batch's share of J.
    size: Float[Array, " k"]  # Its share of the gradient's square, in units of slopes² / weights.
    stiffness: Array  # On this batch.
    rate: Array  # See `Pace`.


class Estimate(NamedTuple):
    """How far a point is from the minimiser."""

    change: Float[Array, "n k"]  # What would make the predictions on the rows exact, roughly.
    error: Array
    unseen: Any = 0.0  # The typical such change off the rows, over what is allowed.
    faithful: Any = True  # See `OnCenters.faithful`.
    unsolved: Any = 0.0  # Where `change` is Newton's step: how far it may be off, in that unit.


def table(problem: Problem, batches: int) -> list[Array]:
    """What `Whitened` remembers of the batches, before it has seen one."""
    if problem.centers is None or batches == 1:
        return []
    sizes = len(problem.y), count(problem.centers) + problem.intercept
    return [jnp.zeros((size, problem.outputs), problem.kernel.dtype) for size in sizes]


def _top_eigenvector(apply: Any, start: Array) -> tuple[Array, Array]:
    def step(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        image = apply(pair[1]).astype(start.dtype)
        size = length(image, image)
        return size, share(image, size)

    return lax.fori_loop(0, _POWER_STEPS, step, (jnp.zeros((), start.dtype), start))


class Flattened:
    """On all the data: r ↦ (W F Fᵀ + μ)⁻¹ r, where K ≈ F Fᵀ and μ bounds the rest of K, plus reg.

    Here r = slopes + reg · α is the whole gradient, so the minimiser stays where it is. With an
    intercept the features F are centred, and the constant is one more.
    """

    def __init__(self, model: OnRows, batches: int, stiffness: Array, key: Array) -> None:
        problem, wide = model.problem, model.device.wide
        n, dtype, weights = count(problem.x), problem.kernel.dtype, problem.weights
        system = problem.system(Curvature(weights[:, None]))
        low = low_rank(system, min(default_rank(n, dtype), _LARGEST_RANK), key)
        factor = low.factor.reshape(-1, n)
        mean = factor @ weights / weights.sum() * problem.intercept
        inner = (factor - mean[:, None]) * weights[None] @ (factor - mean[:, None]).T
        values, vectors = eigenpairs(inner.astype(wide))
        self.model, self.low, self.key = model, low, key
        self.values = jnp.maximum(values, 0)[:, None]
        self.features = transposed_times(factor - mean[:, None], vectors.astype(dtype))
        self.mean = (vectors.T @ mean)[:, None]

        # On a sample, what lies off the diagonal of K − F Fᵀ adds up to less than on all rows.
        rows = jax.random.permutation(checks.wrap_key(key), n)[:_SAMPLE]
        roots, sample = jnp.sqrt(weights[rows])[:, None], factor[:, rows]
        rest = matrix(problem.kernel, take(problem.x, rows)) - transposed_times(sample, sample)
        rest = roots * rest * roots.T
        top, v = _top_eigenvector(lambda v: rest @ v, jnp.cos(rows.astype(dtype)))
        top += (n / len(rows) - 1) * jnp.maximum(top - jnp.diagonal(rest) @ v**2, 0)
        floor = _FLOOR * jnp.finfo(dtype).eps * (weights @ model.diagonal) + jnp.finfo(dtype).tiny
        self.tail = jnp.maximum(_POWER_MARGIN * top, jnp.max(weights * low.leftover)) + floor
        self.leftover = jnp.mean(weights * low.leftover) + floor / (_FLOOR * n)

        # The largest diagonal entry of the flattened K, which sets the noise of a batch.
        mu = self.tail + problem.reg / stiffness
        kept = self.features**2 @ (mu[None] / (self.values + mu[None])).astype(dtype)
        kept += (mu / weights.sum())[None] * problem.intercept + low.leftover[:, None]
        self.peak = jnp.max(weights[:, None] * kept, axis=0)

    def __call__(self, point: Point, table: list, batch: Batch, stiffness: Array) -> Direction:
        whole, wide = self.model.problem, self.model.device.wide
        part, (alpha, b), reg = batch.problem(whole), point, whole.reg[None]
        rows = None if batch.rows is None else jnp.minimum(batch.rows, len(alpha) - 1)
        values = self.model.gram.times(alpha.astype(wide), batch.careful, rows)
        own, features = batch.of((alpha, self.features))
        predictions = values + b[None]
        r = part.slopes(predictions) + reg * own
        size = jnp.sum(
            r.astype(wide) ** 2 / part.weights[:, None], 0, where=part.weights[:, None] > 0
        )

        seen = part.stiffness(predictions)
        stiffness = jnp.maximum(stiffness, seen)
        shift = whole.reg / stiffness
        mu, r = (self.tail + shift)[None], batch.batches * r
        drift = reg * alpha.astype(wide).sum(axis=0, keepdims=True) * whole.intercept
        level = (r.astype(wide).sum(axis=0) - drift[0]) / whole.weights.sum() * whole.intercept
        top = (transposed_times(features, r) + self.mean * drift) / (self.values + mu)
        spread = -whole.weights[:, None] * (self.features @ top.astype(r.dtype) + level[None])
        rest = spread + r if batch.rows is None else spread.at[batch.rows].add(r, mode="drop")
        vector = self.model.stack(Point(rest / mu, level - jnp.sum(self.mean * top, axis=0)))
        step = mu[0] / (mu[0] + (batch.batches - 1) * (self.peak + shift))
        objective = objectives(part, predictions, own * values).sum()
        rate = step * shift / mu[0]
        return Direction(vector * step[None] / stiffness, table, objective, size, seen, rate)

    def _unseen(self, change: Array, stiffness: Array) -> Float[Array, " k"]:
        """The RMS, off the rows, of the function that makes this `change` on them.

        Where reg is small it can be many times the change. Each row stands in for an unseen point:
        with H the hat matrix of ridge on F, the other rows give it ((H c)ᵢ − Hᵢᵢ cᵢ) / (1 − Hᵢᵢ).
        """
        problem, dtype = self.model.problem, self.features.dtype
        weights, change = problem.weights[:, None], change.astype(dtype)
        inverse = (1 / (self.values + (self.leftover + problem.reg / stiffness)[None])).astype(
            dtype
        )
        constant = problem.intercept / weights.sum()
        fitted = self.features @ (inverse * transposed_times(self.features, weights * change))
        fitted += constant * jnp.sum(weights * change, axis=0, keepdims=True)
        own = weights * (self.features**2 @ inverse + constant)
        others = (fitted - own * change) / jnp.maximum(1 - own, _FLOOR * jnp.finfo(dtype).eps)
        return jnp.sqrt(jnp.mean(others.astype(self.values.dtype) ** 2, axis=0, where=weights > 0))

    def _newton(self, point: Point, at: Reading, goal: Array) -> tuple[Array, Array, Array]:
        """What Newton's step adds to the predictions and to b, and whether it met the `goal`."""
        solve, memory = self.model.prepare(self.key, self.low)
        (direction, line, solved), _ = solve(point, at, lambda _: goal, memory)
        return line.change, direction.intercept, solved

    def estimate(self, point: Point, at: Reading, stiffness: Array, last: Array | None) -> Estimate:
        """Row by row; but from Newton's step if this is the `last` word on a run that has stalled.

        Row by row, the error of a coefficient counts in full where the loss has no curvature. Yet
        neighbours with curvature make up for it, and rounding keeps it wandering in just that way.
        """
        problem, reg = self.model.problem, self.model.problem.reg[None]
        allowances = allowed(problem, at.predictions)
        rise, solved = jnp.zeros_like(point.intercept), jnp.array(False)
        # A row's r over its curvature; but a row with less than reg / k(x, x) moves f less.
        faint = reg / self.model.diagonal.max()
        if problem.loss is None:
            change = -share(
                at.gradient,
                jnp.maximum(at.curvature.values, jnp.minimum(faint, problem.weights.max())),
            )
        else:
            change = -at.curvature.times(at.gradient, 1 / (at.curvature.values + faint))
            change -= at.images[2]
            if last is not None:
                # Under `vmap` both branches run, so a step that is not wanted must end at once.
                goal = jnp.where(last, _UNSOLVED * allowances.min() * faint.min() ** 0.5, jnp.inf)
                rough = change, rise, solved
                exact = lax.cond(last, lambda: self._newton(point, at, goal), lambda: rough)
                change, rise, solved = select(exact[2], exact, rough)
        # Far from all the rows, only b is left.
        unseen = jnp.maximum(_UNSEEN_MARGIN * self._unseen(change, stiffness), jnp.abs(rise))
        if problem.intercept and problem.loss is not None:  # reg holds f back, but not b.
            pull = problem.slopes(at.predictions) + at.curvature.times(change)
            firmness = at.curvature.diagonals().sum(axis=0)
            change -= jnp.where(firmness > 0, pull.sum(axis=0) / firmness, 0)[None]
        if problem.intercept:  # f and b can be wrong in ways that cancel on the rows.
            mu = (self.tail + problem.reg / stiffness)[None]
            give = jnp.sum(self.mean**2 * mu / (self.values + mu), axis=0, keepdims=True)
            hidden = (give + mu / problem.weights.sum()) * jnp.abs(point.coefficients.sum(0))[None]
            change += jnp.copysign(hidden, change)
        return Estimate(
            change, at.error, share(unseen, allowances).max(), unsolved=_UNSOLVED * solved
        )


class Whitened:
    """On centres: the gradient in u, over an estimate of the Hessian where the loss is stiffest.

    With batches, a table keeps each row's last slope and their pull on u (Defazio, Bach and
    Lacoste-Julien's SAGA), so that a batch brings only what has changed.
    """

    def __init__(self, model: OnCenters, batches: int, stiffness: Array, key: Array) -> None:
        problem, span = model.problem, model.span
        self.model, self.key = model, checks.wrap_key(key)
        curvature = Curvature(problem.weights.astype(model.device.wide)[:, None])
        shift = problem.reg / stiffness
        self.precondition = centers.preconditioner(span, curvature, shift, self.key)
        top = _SKETCH_MOST
        if batches < _SKETCH_MOST:  # With more, their noise limits the step.
            hessian = centers.hessian(span, curvature, shift)
            start = jax.random.normal(self.key, (span.size, len(shift)), model.device.wide)
            top, _ = _top_eigenvector(lambda u: self.precondition(hessian(u, False)), start)
            top = _POWER_MARGIN * jnp.maximum(top, 1)
        self.step = 1 / (top + batches - 1)

    def __call__(self, point: Point, table: list, batch: Batch, stiffness: Array) -> Direction:
        model, whole = self.model, self.model.problem
        part, u = batch.problem(whole), model.stack(point).astype(model.device.wide)
        known = batch.of(table[0]) if table else jnp.zeros((len(part.y), 1), part.weights.dtype)
        pulled, predictions = dataclasses.replace(model.span, x=part.x).sweep(
            model.span.point(u),
            lambda predictions, rows: part.with_targets(*rows[:2]).slopes(predictions) - rows[2],
            (part.y, part.weights, known),
            True,
        )
        gradient = batch.batches * pulled + whole.reg[None] * model.span.penalised(u)
        if table:
            gradient += table[1]
            table = [
                table[0].at[batch.rows].set(part.slopes(predictions), mode="drop"),
                table[1] + pulled,
            ]
        vector = self.precondition(gradient)
        seen = part.stiffness(predictions)
        stiffness = jnp.maximum(stiffness, seen)
        squares = model.unstack(u).coefficients ** 2 / batch.batches
        objective = objectives(part, predictions, squares).sum()
        size = jnp.abs(jnp.sum(gradient * vector, axis=0)) / batch.batches**2
        rate = jnp.full(1, self.step * _SKETCH_LEAST)
        return Direction(vector * self.step / stiffness, table, objective, size, seen, rate)

    def estimate(self, point: Point, at: Reading, stiffness: Array, last: Array | None) -> Estimate:
        model, problem = self.model, self.model.problem
        if problem.loss is None:  # As from conjugate gradients on centres.
            precondition = self.precondition
            u = precondition(at.gradient)
            gap = jnp.abs(jnp.sum(at.gradient * u, axis=0)) / 2
            each = objectives(problem, at.predictions, point.coefficients**2)
            error = relative_error(problem, gap, each)
        else:
            precondition = model.preconditioner(model.factorise(at.curvature.diagonals(), self.key))
            u, error = precondition(at.gradient), at.error
        d = model.unstack(-u)
        faithful = model.faithful(point, at.predictions, precondition)
        return Estimate(model.values(d) + d.intercept[None], error, faithful=faithful)
