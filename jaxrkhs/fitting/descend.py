"""Descent on any functional: `step` for one's own loop, and `descend` to the end."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from .. import checks
from ..linalg import Gram
from ..pairwise import Embedded, Points, embed, product
from ..progress import interruptible
from ..solvers.descent import Descender, Vector, as_update, length, update
from ..solvers.problem import Outcome
from ..space import Function, value_and_grad
from ..space.centers import unite
from ..space.function import add_at
from ..space.gradient import Functional, flatten
from ..space.probe import Readings
from ..tracing import Device, Program, call_afresh, deferred, stage
from .implicit import Condition, Solve, differentiable
from .request import tolerance
from .solution import Solution, deliver

# By the size of the float: the error to aim at, and the one to accept if the steps end before.
_TOLERANCE, _ACCEPTED = {4: 1e-6, 8: 1e-11}, {4: 3e-5, 8: 1e-9}
_MAX_STEPS = 10_000
_STEEPEST = 100  # The gradient at 0 counts for at most so many times that halfway there.


def step(
    functional: Callable[..., Any],
    f: Function,
    optimizer: optax.GradientTransformation,
    state: Any,
    *args: Any,
) -> tuple[Function, Any, Array]:
    """One optax update of f by the functional gradient: `(f, state, the value before it)`.

    The centres stay as they are, so this fits in `jit` and `scan`. There, evaluate f with
    `f.at_centers(rows)`. Start with `state = optimizer.init(f.coefficients)`.

    >>> f, sgd = rk.Function(rk.RBF(), [0.0], [1.0]), optax.sgd(0.25)
    >>> rk.step(rk.squared_norm, f, sgd, sgd.init(f.coefficients))[0].coefficients  # (1 − 2η) f
    Array([0.5], dtype=float32)
    """
    apply = as_update(optimizer)
    value, gradient = value_and_grad(functional)(f, *args)
    if len(gradient.centers) != len(f.centers):
        raise ValueError(
            f"The gradient leaves f's centers: it has {len(gradient.centers)}, and f has "
            f"{len(f.centers)}. Evaluate f with f.at_centers(rows), since tracing hides whether x "
            "is f.centers; or make those points centers of f, as descend does."
        )
    coefficients, state = call_afresh(
        lambda *now: update(apply, *now), f.coefficients, gradient.coefficients, state, value
    )
    return Function.unchecked(f.kernel, f.centers, coefficients), state, value


class _Landscape(eqx.Module):
    """A functional on fixed centres: f's own `size` first, and then `rows` for its sites."""

    functional: Functional
    kernel: Embedded
    points: Points
    centers: Array
    rows: Array | np.ndarray | None
    size: int = eqx.field(static=True)

    def times_kernel(self, v: Array) -> Array:
        return product(self.kernel, self.points, None, v)

    def vector(self, coefficients: Array) -> Vector:
        return Vector(coefficients, self.times_kernel(coefficients))

    def parts(self, values: Array, square: Array) -> tuple[Array, Array, Array, Array]:
        """L, w and ρ of ∇L = Σ wᵢ k(centersᵢ, ·) + ρ f; and whether the sites have stayed."""
        own, at_sites, start = values[: self.size], [], 0
        for _, site in self.functional.sites():
            assert self.rows is not None
            stop = start + site.size // math.prod(own.shape[1:])
            at_sites.append(values[self.rows[start:stop]].reshape(site.shape).astype(site.dtype))
            start = stop
        slope = self.functional.slope(own, Readings(own, square), at_sites)
        weights, fixed = slope.weights.values, jnp.array(True)
        if at_sites:
            weights = add_at(weights, flatten(slope.site_weights, own), self.rows, len(values))
            fixed = _same_points(flatten(slope.points, self.centers), self.centers[self.rows])
        return *checks.cast((slope.value, weights, slope.weights.inner), values.dtype), fixed

    def gradient(self, f: Vector) -> tuple[Array, Array]:
        value, weights, rho, fixed = self.parts(f.values, jnp.sum(f.coefficients * f.values))
        return jnp.where(fixed, value, jnp.nan), weights + rho * f.coefficients


def _same_points(a: Array, b: Array) -> Array:
    slack = 8 * jnp.finfo(b.dtype).eps * jnp.max(jnp.abs(b), initial=0) if checks.is_float(b) else 0
    return jnp.all(jnp.abs(a - b) <= slack)


def descend(
    functional: Callable[[Any], Any],
    f: Function,
    optimizer: optax.GradientTransformation | None = None,
    *,
    tol: float | None = None,
    max_steps: int | None = None,
    progress: bool = False,
) -> Solution:
    """Minimise `functional` by functional gradient descent from `f`, one pass over K a step.

    With `optax.sgd(eta)` each step is exactly f ← f − η∇L; momentum, schedules and clipping act on
    the gradient's coefficients. With no optimizer it takes conjugate directions, each to its
    lowest point. The points at which the functional evaluates f join the centres at the start.
    K is kept where its values are costly and it is small beside the memory.

    `error` is ‖∇L‖ over the larger of its values at the start and at 0. By default the steps go on
    to 1e-6 in float32 and 1e-11 in float64, or as far as rounding and 10,000 steps allow, and the
    tolerance is 3e-5 and 1e-9. `tol=0` takes exactly `max_steps` steps and never warns. Such a run,
    or an optimizer's with `max_steps`, is differentiated through its steps. Any other is
    differentiated at its minimum, which needs a norm of f in the functional. Sharded inputs are
    gathered.

    >>> x, y = jnp.array([0.0, 1.0]), jnp.array([1.0, -1.0])
    >>> def functional(f):
    ...     return jnp.sum((f(x) - y) ** 2) + 0.1 * rk.squared_norm(f)
    >>> descended = rk.descend(functional, rk.Function(rk.RBF(), x, jnp.zeros(2)))
    >>> bool(rk.norm(descended.function - rk.ridge(rk.RBF(), x, y, 0.1).function) < 1e-4)
    True
    """
    traced = Functional.trace(lambda f: (functional(f), None), f, cheap=True)
    dtype, centers, rows, alpha = f.coefficients.dtype, f.centers, None, f.coefficients
    if traced.sites():
        points = _sites(traced, *embed(f.kernel, dtype, centers), centers, alpha)
        checks.finite(points, "The x at which the functional evaluates f")
        centers, rows = unite(centers, points)
        rows = np.arange(len(points)) if rows is None else rows
        alpha = jnp.pad(alpha, [(0, len(centers) - len(alpha))] + [(0, 0)] * (alpha.ndim - 1))
    kernel, features = embed(f.kernel, dtype, centers)
    landscape = _Landscape(traced, kernel, features, centers, rows, len(f.centers))

    limit = tolerance(tol, dtype)
    fixed = checks.known(tol) and tol == 0
    apply, state = None, None
    if optimizer is not None:
        function, state = as_update(optimizer), optimizer.init(alpha)
        apply = stage(function, alpha, state, alpha, jax.ShapeDtypeStruct((), dtype))
    cap = _MAX_STEPS if max_steps is None else checks.count(max_steps, "max_steps")
    unrolled = bool(fixed) or (optimizer is not None and max_steps is not None)
    static = cap, bool(fixed), unrolled, "descend" if progress else None
    outcome, stayed = interruptible(
        lambda: _descend(landscape, alpha, apply, state, limit, *static), progress
    )
    if checks.eager() and not stayed and np.isfinite(np.asarray(outcome.point)).all():
        raise ValueError(
            "The points at which this functional evaluates f depend on f, so they cannot be fixed "
            "as centers. Take steps by hand: f - eta * grad(functional)(f)."
        )
    if checks.eager() and not np.isfinite(first := np.asarray(outcome.history)[0]):
        raise ValueError(f"The functional is {first} at the starting f. Look for NaN in its data.")
    solution = Solution(
        Function.unchecked(f.kernel, centers, outcome.point), jnp.zeros(alpha.shape[1:], dtype),
        outcome.objective, outcome.converged, outcome.steps, outcome.error, outcome.history,
    )  # fmt: skip

    def advice() -> str:
        if optimizer is None and not outcome.error < 0.5:
            return "See that the functional is bounded below, and has no corner, as norm has at 0."
        if not outcome.error <= 1:
            return "It diverged. Lower the learning rate, and see that L is bounded below."
        if outcome.steps >= cap:
            return (
                "Raise max_steps, or loosen tol. For a risk plus a norm, ridge and fit are faster."
            )
        return f"Rounding in {dtype}, or a corner in the functional, allows no better. Loosen tol."

    return deliver(solution, "descend", advice, silent=bool(fixed))


@jax.jit
def _sites(
    functional: Functional, kernel: Embedded, points: Points, centers: Array, alpha: Array
) -> Array:
    values = product(kernel, points, None, alpha)
    return flatten(
        functional.slope(alpha, Readings(values, jnp.sum(alpha * values))).points, centers
    )


@jax.jit(static_argnums=(5, 6, 7, 8))
def _descend(
    landscape: _Landscape, alpha: Array, optimizer: Program | None, state: Any, tol: Array,
    max_steps: int, fixed: bool, unrolled: bool, label: str | None,
) -> tuple[Outcome, Array]:  # fmt: skip
    inputs = landscape, alpha, optimizer, state, tol
    static = {"max_steps": max_steps, "fixed": fixed, "label": label}
    if unrolled:
        return _run(*inputs, **static)
    outcome, stayed = _run(*lax.stop_gradient(inputs), **static)
    return differentiable(_STATIONARY, outcome, landscape, outcome.converged), stayed


@deferred(lambda landscape, alpha, *_: len(alpha) ** 2)
def _run(
    device: Device, landscape: _Landscape, alpha: Array, optimizer: Program | None, state: Any,
    tol: Array, max_steps: int, fixed: bool, label: str | None,
) -> tuple[Outcome, Array]:  # fmt: skip
    size = alpha.dtype.itemsize
    aim, tol = (jnp.where(jnp.isnan(tol), own[size], tol) for own in (_TOLERANCE, _ACCEPTED))
    times_kernel = Gram.of(device, landscape.kernel, landscape.points).confirmed_times
    f = Vector(alpha, times_kernel(alpha))
    ends = jnp.stack([landscape.gradient(f.plus(-t, f))[1] for t in (0.0, 0.5, 1.0)], -1)
    ends = lax.stop_gradient(jnp.where(jnp.isfinite(ends), ends, 0))
    start, halfway, at_zero = jax.vmap(length, -1)(ends, times_kernel(ends))
    # A gradient that blows up only at 0, as a logarithm's does, is no measure of the others.
    scale = jnp.maximum(start, jnp.minimum(at_zero, _STEEPEST * jnp.maximum(start, halfway)))
    descender = Descender(
        landscape.gradient, times_kernel, scale, aim, max_steps, label, device.differentiated
    )
    if optimizer is None:
        run = descender.conjugate(f)
    else:
        run = descender.with_optimizer(f, optimizer, state, watch=not fixed)
    stayed = landscape.parts(run.f.values, jnp.sum(run.f.coefficients * run.f.values))[3]
    converged = (run.error <= tol) & jnp.isfinite(run.value)
    return Outcome(
        run.f.coefficients, run.value, run.error, converged, run.steps, run.history
    ), stayed


def _stationarity(alpha: Array, landscape: _Landscape, _: Array) -> tuple[Array, Array]:
    value, gradient = landscape.gradient(landscape.vector(alpha))
    return gradient, value


def _invert(alpha: Array, landscape: _Landscape, converged: Array) -> tuple[Solve, Solve]:
    def solver(transposed: bool) -> Solve:
        return lambda v: jnp.where(
            converged, _solve(landscape, alpha, v, transposed=transposed), jnp.nan
        )

    return solver(False), solver(True)


@deferred(lambda landscape, alpha, rhs: len(alpha) ** 2)
def _solve(
    device: Device, landscape: _Landscape, alpha: Array, rhs: Array, transposed: bool
) -> Array:
    """The Hessian of L is H = ρ + M K on coefficients, with M symmetric. Invert it by descent."""
    f = landscape.vector(alpha)
    square = jnp.sum(alpha * f.values)

    def at_fixed_alpha(values: Array, square: Array) -> Array:
        _, weights, rho, _ = landscape.parts(values, square)
        return weights + rho * alpha

    _, linear = jax.linearize(at_fixed_alpha, f.values, square)
    rho = landscape.parts(f.values, square)[2]

    def bend(v: Array) -> Array:
        return linear(v, 2 * jnp.sum(alpha * v))

    def invert(target: Array) -> Vector:
        def gradient(g: Vector) -> tuple[Array, Array]:
            slope = rho * g.coefficients + bend(g.values) - target
            return jnp.sum((slope - target) * g.values) / 2, slope

        scale, tol = length(*landscape.vector(target)), _TOLERANCE[rhs.dtype.itemsize]
        descender = Descender(gradient, landscape.times_kernel, scale, tol, _MAX_STEPS)
        run = descender.conjugate(jax.tree.map(jnp.zeros_like, f))
        return jax.tree.map(lambda v: jnp.where(run.error <= tol**0.5, v, jnp.nan), run.f)

    def refine(u: Array, _: None) -> tuple[Array, None]:
        # (ρ + K M)⁻¹ = (1 − K H⁻¹ M) / ρ. It cancels, so a second round mends the first.
        residual = rhs / unit - rho * u - landscape.times_kernel(bend(u))
        return u + (residual - invert(bend(residual)).values) / rho, None

    unit = jnp.max(jnp.abs(rhs), initial=jnp.finfo(rhs.dtype).tiny)
    if transposed:
        return unit * lax.scan(refine, jnp.zeros_like(rhs), length=2)[0]
    return unit * invert(rhs / unit).coefficients


_STATIONARY = Condition(_stationarity, _invert)
