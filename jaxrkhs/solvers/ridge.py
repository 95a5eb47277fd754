"""Ridge regression on all the data: (K + reg·W⁻¹) α + b = y, and when to call it solved."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .. import checks
from ..linalg import Curvature, System, Triangle
from ..pairwise import matrix_diagonal
from ..tracing import Device, deferred
from .exact import Method, solve
from .problem import Outcome, Point, Problem, Settings, allowance, relative_gap, share

# By default the steps go on until the worst and the typical prediction on the training rows are
# this many times inside the allowance, which leaves room for rows that were not seen.
_WORST_MARGIN, _TYPICAL_MARGIN = 1.5, 6


class Targets(NamedTuple):
    """y = level + unit · values, with values of size 1 and, for an intercept, of mean 0."""

    values: Array
    level: Array
    unit: Array

    @classmethod
    def of(cls, problem: Problem, dtype: jnp.dtype) -> "Targets":
        weights = problem.weights.astype(dtype)[:, None]
        y = jnp.where(weights > 0, problem.y.astype(dtype), 0)
        level = jnp.zeros_like(y[:1])
        if problem.intercept:  # About one of the rows, so that a constant comes out exactly.
            heaviest = jnp.arange(len(y)) == jnp.argmax(problem.weights)  # An index would gather y.
            level = jnp.sum(y, axis=0, keepdims=True, where=heaviest[:, None])
            level += jnp.sum(weights * (y - level), axis=0, keepdims=True) / weights.sum()
        values = jnp.where(weights > 0, y - level, 0)
        unit = checks.magnitude(values)
        return cls(values / unit, level, unit)

    def outcome(
        self, problem: Problem, point: Point, report: "Report", steps: Array, broke: Array
    ) -> Outcome:
        """`point` is in the user's units. A breakdown that left no solution gives NaN."""
        dtype, converged = problem.kernel.dtype, jnp.all(report.shortfall <= 1)
        sound = jnp.where(
            broke & ~(jnp.fmin(report.shortfall, report.off) <= 1), jnp.nan, 1
        ).astype(dtype)
        point = Point(
            point.coefficients.astype(dtype) * sound[None], point.intercept.astype(dtype) * sound
        )
        objective = jnp.sum(report.objective * self.unit[0] ** 2 * sound).astype(dtype)
        return Outcome(point, objective, jnp.max(report.error).astype(dtype), converged, steps)


class Report(NamedTuple):
    """For each column: J, the gap over |J|, and shares that are 1 at a threshold."""

    objective: Array
    error: Array
    excess: Array  # Where the steps may stop.
    shortfall: Array  # Where the fit counts as converged.
    off: Array  # The same under default settings.

    def under(self, tol: Array) -> "Report":
        """The same, but judged by the user's tolerance if there is one."""
        given = jnp.sqrt(self.error / jnp.maximum(tol, 1e-30))  # Finite at tol = 0 too.
        excess, shortfall = (jnp.where(jnp.isnan(tol), own, given) for own in self[2:4])
        return self._replace(excess=excess, shortfall=shortfall)


def _report(
    tol: Array, typical: Array, system: System, rhs: Array, beta: Array, r: Array
) -> Report:
    """`typical` is the mean of k(x, x), and `r` is rhs − (R K R + reg) β."""
    weights, dtype = system.curvature.values, system.kernel.dtype
    # With the best b, J less the dual objective at α = R β is ½‖residual‖².
    residual = system.without_intercept(r)
    misfit = residual + system.shift * beta  # R (y − f − b)
    squared_norm = jnp.sum(beta * (rhs - r - system.shift * beta), axis=0)
    objective = (jnp.sum(misfit**2, axis=0) + system.reg * squared_norm) / 2
    gap, at_zero = jnp.sum(residual**2, axis=0) / 2, jnp.sum(rhs**2, axis=0) / 2
    error = relative_gap(gap, objective, at_zero, dtype)

    # The residual of a row is what its prediction is off by, times its root. A row whose weight
    # is below reg / k(x, x) moves the function less than that.
    least = jnp.minimum(system.reg[None] / typical, weights.sum() / jnp.sum(weights > 0))
    inverse = jnp.where(weights > 0, 1 / jnp.sqrt(jnp.maximum(weights, least)), 0)
    counts = jnp.sqrt(weights) * inverse
    rows = jnp.sum(counts**2, axis=0)
    predictions, off = (rhs - misfit) * inverse, residual * inverse
    mean = jnp.sum(counts * predictions, axis=0) / rows
    variance = jnp.sum((predictions - counts * mean[None]) ** 2, axis=0) / rows
    allowed = allowance(variance, jnp.sum((rhs * inverse) ** 2, axis=0) / rows, dtype)
    worst = share(jnp.max(jnp.abs(off), axis=0), allowed)
    usual = share(jnp.sqrt(jnp.sum(off**2, axis=0) / rows), allowed)
    excess = jnp.maximum(_WORST_MARGIN * worst, _TYPICAL_MARGIN * usual)
    return Report(objective, error, excess, worst, worst).under(tol)


@deferred(lambda problem, settings: problem.footprint)
def solve_ridge(
    device: Device, problem: Problem, settings: Settings, method: Method
) -> tuple[Outcome, Triangle | None]:
    """The fit, and the Cholesky factor if there is one for a derivative to reuse."""
    curvature = Curvature(problem.weights.astype(device.wide)[:, None])
    system, targets = problem.system(curvature), Targets.of(problem, device.wide)
    rhs = curvature.root(targets.values)
    start = None
    if settings.start is not None:
        inverse = jnp.where(curvature.values > 0, 1 / jnp.sqrt(curvature.values), 0)
        start = settings.start.coefficients * inverse / targets.unit
    typical = jnp.mean(matrix_diagonal(problem.kernel, problem.x))
    report = functools.partial(_report, settings.tol, typical)

    def judge(*state: Any) -> tuple[Array, Array]:
        found = report(*state)
        return found.excess, found.error

    (iterate, steps, broke), triangle = solve(
        device, system, method, rhs, judge, settings.max_steps, settings.key,
        start=start, label=settings.label,
    )  # fmt: skip
    b = targets.level[0] + targets.unit[0] * system.intercept_of(iterate.residual)
    point = Point(targets.unit * curvature.root(iterate.solution), b)
    final = report(system, rhs, iterate.solution, iterate.residual)
    return targets.outcome(problem, point, final, steps, broke), triangle
