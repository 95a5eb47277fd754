"""Ridge regression in the span of centres: (Φᵀ W Φ + reg) u = Φᵀ W y, one pass a step."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import checks
from ..linalg import Curvature, conjugate_gradients
from ..pairwise import matrix_diagonal
from ..tracing import Device, deferred
from .exact import MAX_STEPS, derivative_residual
from .problem import Outcome, Point, Problem, Settings, allowance, relative_gap, share
from .ridge import Report, Targets
from .span import Span

# By default the steps go on until the typical prediction is this many times inside the allowance.
_MARGIN = 4
_FAR_SHARE = 1 / 16  # Of the points, that may lie beyond the centres' reach, where f + b is b.


def hessian(span: Span, curvature: Curvature, reg: Array) -> Callable[[Array, Any], Array]:
    """(u, careful) ↦ (Φᵀ W Φ + reg) u."""
    delicate = span.delicate(curvature.values.max(axis=1), reg)

    def apply(u: Array, careful: Any) -> Array:
        point = span.point(u)

        def image(precise: bool) -> Array:
            return span.sweep(point, lambda p, rows: rows.times(p), curvature, precise)[0]

        if span.always_precise:
            return image(True) + reg[None] * span.penalised(u)
        pulled = lax.cond(careful | delicate, lambda: image(True), lambda: image(False))
        return pulled + reg[None] * span.penalised(u)

    return apply


def preconditioner(span: Span, curvature: Curvature, reg: Array, key: Array) -> Callable:
    """u ↦ an estimate of the Hessian's inverse times u, for each output on its own."""
    weights = curvature.diagonals().T
    if len(weights) == len(reg) == 1:
        return span.preconditioner(weights[0], reg[0], key).solve
    k = max(len(weights), len(reg))
    triangles = lax.map(
        lambda c: span.preconditioner(weights[c % len(weights)], reg[c % len(reg)], key),
        jnp.arange(k),
    )
    return lambda u: lax.map(lambda pair: pair[0].solve(pair[1][:, None])[:, 0], (triangles, u.T)).T


@deferred(lambda problem, settings: problem.footprint)
def solve_ridge(device: Device, problem: Problem, settings: Settings) -> Outcome:
    span, targets = Span.of(device, problem), Targets.of(problem, device.wide)
    dtype, weights = problem.kernel.dtype, problem.weights.astype(device.wide)[:, None]
    curvature, mass = Curvature(weights), weights.sum()
    nothing = span.point(jnp.zeros((span.size, 1), device.wide))
    sums, _ = span.sweep(
        nothing, lambda _, rows: rows, jnp.hstack([weights * targets.values, weights]), True
    )
    rhs, mean_feature = sums[:, :-1], sums[:, -1:] / mass
    # The mass as the light rows have it, which heavy ones must not hide. A row below `least` moves
    # the function less than its weight says.
    rows, peak = jnp.sum(weights > 0), matrix_diagonal(problem.kernel, problem.centers).mean()
    least = jnp.minimum(problem.reg[None] / peak, mass / rows)
    light = rows**2 / jnp.sum(1 / jnp.maximum(weights, least), axis=0, where=weights > 0)
    squares = jnp.sum(weights * targets.values**2, axis=0)

    def report(
        u: Array, residual: Array, preconditioned: Array, sampled: Any = 0, ended: Any = False
    ) -> Report:
        """`sampled` is the predictions' mean square error on some rows, once the steps are over."""
        # J − J* is ½ residualᵀ H⁻¹ residual, and at least half the squared error of the
        # predictions. The preconditioner stands in for H, which makes it an estimate.
        gap = jnp.abs(jnp.sum(residual * preconditioned, axis=0)) / 2
        gap += light * sampled / 2
        objective = (squares - jnp.sum(u * (rhs + residual), axis=0)) / 2
        square = jnp.sum(u * (rhs - residual - problem.reg[None] * span.penalised(u)), axis=0)
        variance = square / mass - jnp.sum(mean_feature * u, axis=0) ** 2
        # Steps that `ended` of themselves may leave a gap in directions that no row sees, as
        # between repeated centres.
        wrong = jnp.where(ended, sampled, 2 * gap / light)
        # No steps take out the rounding of the targets' level, so it counts once they have ended.
        level = jnp.where(ended, targets.level[0] / targets.unit[0], 0)
        allowed = allowance(variance, squares / mass + level**2, dtype)
        off = share(jnp.sqrt(wrong), allowed)
        # f and b can be wrong in ways that cancel on the rows.
        far = share(_FAR_SHARE**0.5 * jnp.abs(preconditioned[-1]) * problem.intercept, allowed)
        error = relative_gap(gap, objective, squares / 2, dtype)
        return Report(objective, error, jnp.maximum(_MARGIN * off, far), off, off).under(
            settings.tol
        )

    def judge(*state: Array) -> tuple[Array, Array]:
        found = report(*state)
        return found.excess, found.error

    start = settings.start
    if start is not None:
        b = (start.intercept - targets.level[0]) / targets.unit[0]
        start = span.weights(Point(start.coefficients / targets.unit, b))
    precondition = preconditioner(span, curvature, problem.reg, checks.wrap_key(settings.key))
    (u, residual, _), steps, broke = conjugate_gradients(
        hessian(span, curvature, problem.reg), precondition, rhs, judge, settings.max_steps,
        start=start, verify=~span.delicate(weights, problem.reg), label=settings.label,
    )  # fmt: skip
    # Rounding comes after the change of units, which would otherwise round again.
    b = jnp.zeros_like(u).at[-1].set(targets.level[0] * problem.intercept)
    point, off = span.settle(
        problem, u * targets.unit + b, _MARGIN * residual * targets.unit, precondition
    )
    sampled, ended = off / targets.unit[0] ** 2, steps < settings.max_steps
    final = report(u, residual, precondition(residual), sampled, ended)
    return targets.outcome(problem, point, final, steps, broke)


@deferred(lambda problem, *_: problem.footprint)
def solve_hessian(
    device: Device, problem: Problem, curvature: Curvature, rhs: Point, key: Array
) -> Point:
    """J's Hessian in (α, b), inverted on `rhs` as accurately as a derivative needs; or NaN."""
    span, dtype = Span.of(device, problem, derivative=True), problem.kernel.dtype
    coupled, (aim, usable) = curvature.vectors is not None, derivative_residual(dtype)
    pulled = span.pull(*rhs)
    unit = checks.magnitude(pulled.reshape(-1, 1) if coupled else pulled)
    precondition = preconditioner(span, curvature, problem.reg, checks.wrap_key(key))

    def size(u: Array, preconditioned: Array) -> Array:
        return jnp.abs(jnp.sum(u * preconditioned, axis=None if coupled else 0)).reshape(-1) ** 0.5

    whole = size(pulled / unit, precondition(pulled / unit))

    def judge(_: Array, residual: Array, preconditioned: Array) -> tuple[Array, Array]:
        error = share(size(residual, preconditioned), whole)
        return error / aim, error

    (u, _, excess), _, _ = conjugate_gradients(
        hessian(span, curvature, problem.reg), precondition, pulled / unit, judge, MAX_STEPS,
        coupled=coupled,
    )  # fmt: skip
    point = span.point(u * jnp.where(excess[None] <= usable, unit, jnp.nan))
    return Point(*(x.astype(dtype) for x in point))
