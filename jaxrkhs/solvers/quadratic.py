"""J around a point, to second order: on all the data, and in the span of centres.

Each model can `read` J and its gradient at a point, and `solve` for Newton's step from there.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..linalg import Curvature, Gram, LowRank, System, Triangle, conjugate_gradients
from ..linalg.centers import round_coefficients
from ..pairwise import count, matrix_diagonal, product, take
from ..tracing import Device
from .centers import hessian
from .exact import default_rank, low_rank
from .problem import Point, Problem, share
from .risk import Line, allowed, by_system, centred, objectives, relative_error
from .span import Span

_INNER_STEPS = 300  # Of conjugate gradients, for one step of Newton's method.
_LEAST_SIDE = 256  # An inner matrix of this size costs next to nothing.
_SAMPLED_ROWS = 16  # For each centre, in the preconditioner of one of several outputs.
# A preconditioner that overstates the curvature hides what is left to solve. So it is trusted while
# no row's log-curvature has moved by more than the first figure. It still serves for so many steps,
# unless they have moved by the second on average.
_TRUSTED, _STALE, _GRACE = 1.5, 1.0, 2

type Goal = Callable[[Array], Array]
"""Newton's decrement so far ↦ how much of it may be left unsolved."""


class Reading(NamedTuple):
    """J at a point, from the kernel itself."""

    predictions: Float[Array, "n k"]
    gradient: Array
    objective: Array
    error: Array
    curvature: Curvature
    images: Any = None


class Step(NamedTuple):
    direction: Point
    line: Line
    solved: Array


def newton_rank(problem: Problem) -> int:
    """Half of ridge's, as each step needs a new inner matrix; and that is rank · k a side."""
    n, k = count(problem.x), problem.outputs
    side = max(default_rank(n * k, problem.kernel.dtype) // 2, _LEAST_SIDE)
    return min(n, max(side // k, 1))


def _report(problem: Problem, predictions: Array, squares: Array, gap: Array) -> tuple[Array, ...]:
    objective = objectives(problem, predictions, squares)
    return objective.sum(), relative_error(problem, gap, objective)


def _verdict(left: Array, goal: Array) -> tuple[Array, Array]:
    """For `conjugate_gradients`. At their start the goal is 0, and the excess must be finite."""
    excess = jnp.minimum(share(left, goal), 1e9).reshape(1)
    return excess, excess


def _gap(problem: Problem, squares: Array, total: Array, peak: Array) -> Array:
    """‖∇J‖² / (2 reg), in which the intercept counts as a constant function."""
    squares = squares.sum(axis=0) + (peak * total**2 if problem.intercept else 0)
    return jnp.abs(by_system(problem, share(squares, 2 * problem.reg)[None]))


@dataclasses.dataclass(frozen=True)
class _Model:
    device: Device
    problem: Problem
    diagonal: Float[Array, " m"]  # k(z, z) at the centres of f.

    def stack(self, point: Point) -> Array:
        """A point as one array, with the intercept, if there is one, in the last row."""
        coefficients, b = point
        return jnp.vstack([coefficients, b[None]]) if self.problem.intercept else coefficients

    def unstack(self, v: Array) -> Point:
        b = v[-1] if self.problem.intercept else jnp.zeros_like(v[0])
        return Point(v[: len(self.diagonal)], b)

    def balanced(self, slopes: Array) -> Array:
        """A softmax's slopes add up to 0. Only reg would resist what rounding leaves of that."""
        return centred(slopes, self.problem.is_shift_invariant())

    def origin(self) -> Point:
        zeros = jnp.zeros((len(self.diagonal), self.problem.outputs), self.device.wide)
        return Point(zeros, zeros[0])


@dataclasses.dataclass(frozen=True)
class OnRows(_Model):
    """f = Σ αᵢ k(xᵢ, ·). The gradient has the coefficients r = slopes + reg · α."""

    gram: Gram

    @classmethod
    def of(cls, device: Device, problem: Problem, batches: int) -> "OnRows":
        diagonal = matrix_diagonal(problem.kernel, problem.x).astype(device.wide)
        return cls(device, problem, diagonal, Gram.of(device, problem.kernel, problem.x, batches))

    def enter(self, point: Point) -> Point:
        """A row of weight 0 has no part in the minimiser."""
        alpha = jnp.where(self.problem.weights[:, None] > 0, point.coefficients, 0)
        return self.unstack(self.stack(Point(alpha, point.intercept)).astype(self.device.wide))

    def leave(self, point: Point) -> Point:
        return checks.cast(point, self.problem.kernel.dtype)

    def values(self, point: Point) -> Array:
        return self.gram.times(point.coefficients)

    def read(self, point: Point) -> Reading:
        problem, trace = self.problem, self.diagonal.sum()
        alpha = self.leave(point).coefficients.astype(self.device.wide)
        values = self.gram.times(alpha)
        predictions = values + point.intercept[None]
        slopes = self.balanced(problem.slopes(predictions).astype(alpha.dtype))
        r, curvature = slopes + problem.reg[None] * alpha, problem.curvature(predictions)
        if problem.loss is None:
            # As from ridge's other solvers, which keep Σ α = 0; anything else adds what it costs.
            weights, reg = problem.weights[:, None], problem.reg
            gap = jnp.sum(r**2 / (2 * weights), axis=0, where=weights > 0)
            if problem.intercept:
                gap += reg * alpha.sum(axis=0) ** 2 * (self.diagonal.max() + reg / weights.sum())
            objective, error = _report(problem, predictions, alpha * values, gap)
            return Reading(predictions, r, objective, error, curvature)
        # The part of r on rows with next to no curvature, which Newton's method divides by reg.
        direct = curvature.times(r, 1 / (problem.reg[None] + trace * curvature.values))
        image, direct_image = jnp.split(self.gram.times(jnp.hstack([r, direct]), False), 2, 1)
        gap = _gap(problem, r * image, slopes.sum(axis=0), self.diagonal.max())
        objective, error = _report(problem, predictions, alpha * values, gap)
        return Reading(predictions, r, objective, error, curvature, (image, direct, direct_image))

    def prepare(
        self, key: Array, low: LowRank | None = None
    ) -> tuple[Callable[..., tuple[Step, Any]], Any]:
        """`solve(point, reading, goal, memory)`, and the memory to begin with.

        `low` is an approximation of K that the caller already has.
        """
        problem = self.problem
        if problem.small:
            inner = self._directly
        else:
            if low is None or problem.coupled:  # The inner matrix is rank · k a side.
                system = problem.system(Curvature(problem.weights[:, None]))
                low = low_rank(system, newton_rank(problem), key)
            inner = functools.partial(self._in_steps, low)
        return lambda *now: (self._solve(inner, *now[:-1]), None), None

    def _directly(self, system: System, rhs: Array, total: Array, _: Any) -> tuple[Array, ...]:
        beta = system.solve_directly(self.gram, rhs, total)
        return beta, rhs - system.apply(self.gram, beta), jnp.isfinite(beta).all()

    def _in_steps(
        self, low: LowRank, system: System, rhs: Array, total: Array, judge: Any
    ) -> tuple[Array, ...]:
        precondition, adjust = system.constrained(system.woodbury(self.device, low), rhs)
        (beta, residual, excess), _, _ = conjugate_gradients(
            lambda beta, _: system.apply(self.gram, beta), precondition, rhs, judge,
            _INNER_STEPS, start=adjust(jnp.zeros_like(rhs), total), coupled=True, verify=False,
        )  # fmt: skip
        return beta, residual, excess[0] <= 1

    def _solve(self, inner: Callable, point: Point, at: Reading, goal: Goal) -> Step:
        """(reg + W K) d + W db = −r, with d = −(direct + R β): nothing is divided by W."""
        (image, direct, direct_image), curvature = at.images, at.curvature
        system = self.problem.system(curvature)
        rhs = curvature.root(self.diagonal.sum() * direct - direct_image)

        def judge(beta: Array, residual: Array, _: Array) -> tuple[Array, Array]:
            # The step's quadratic model is within ½‖residual‖² of its minimum.
            decrement = jnp.sqrt(jnp.maximum(jnp.sum(image * (direct + curvature.root(beta))), 0))
            left = jnp.linalg.norm(system.without_intercept(residual))
            floor = jnp.finfo(system.kernel.dtype).eps * jnp.linalg.norm(rhs)
            return _verdict(left, jnp.maximum(goal(decrement), floor))

        total = jnp.sum(point.coefficients - direct, axis=0)
        beta, residual, solved = inner(system, rhs, total, judge)
        d, db = -direct - curvature.root(beta), -system.intercept_of(residual)
        values = self.gram.times(d)
        slopes = at.gradient - system.reg[None] * point.coefficients
        slope = jnp.sum(at.gradient * values) + slopes.sum(axis=0) @ db
        line = Line(values + db[None], slope, system.reg[0] * jnp.abs(jnp.sum(d * values)))
        return Step(Point(d, db), line, solved)


class _Factors(NamedTuple):
    """One preconditioner an output, the curvature that they were made for, and the steps since."""

    triangles: Triangle
    weights: Float[Array, "n k"]
    age: Array


@dataclasses.dataclass(frozen=True)
class OnCenters(_Model):
    """f = Φ u, in the orthonormal features of a `Span`. A point holds u for its coefficients."""

    span: Span

    @classmethod
    def of(cls, device: Device, problem: Problem) -> "OnCenters":
        diagonal = matrix_diagonal(problem.kernel, problem.centers).astype(device.wide)
        return cls(device, problem, diagonal, Span.of(device, problem))

    def enter(self, point: Point) -> Point:
        return self.unstack(self.span.weights(point))

    def leave(self, point: Point) -> Point:
        kernel, (alpha, b) = self.problem.kernel, self.span.point(self.stack(point))
        alpha = round_coefficients(self.device, kernel, self.problem.centers, alpha)
        return Point(alpha, b.astype(kernel.dtype))

    def faithful(self, point: Point, predictions: Array, precondition: Callable) -> Array:
        """Whether jitter and rounding leave a minimiser of this model one of the given problem."""
        problem, u = self.problem, self.stack(point)
        _, off = self.span.settle(problem, u, jnp.zeros_like(u), precondition)
        return jnp.all(off <= allowed(problem, predictions) ** 2)

    def values(self, point: Point) -> Array:
        problem, alpha = self.problem, self.span.point(self.stack(point)).coefficients
        return product(problem.kernel, problem.x, problem.centers, alpha).astype(self.device.wide)

    def read(self, point: Point) -> Reading:
        problem = self.problem
        pulled, predictions = self.span.sweep(
            self.leave(point)._replace(intercept=point.intercept),
            lambda predictions, rows: problem.with_targets(*rows).slopes(predictions),
            (problem.y, problem.weights),
            True,
        )
        gradient = self.balanced(pulled) + problem.reg[None] * self.span.penalised(
            self.stack(point)
        )
        g, total = self.unstack(gradient)
        gap = _gap(problem, g**2, total, self.diagonal.max())
        objective, error = _report(problem, predictions, point.coefficients**2, gap)
        return Reading(predictions, gradient, objective, error, problem.curvature(predictions))

    def prepare(self, key: Array) -> tuple[Callable[..., tuple[Step, Any]], Any]:
        """`solve(point, reading, goal, memory)`, and the memory to begin with."""
        problem, key = self.problem, checks.wrap_key(key)
        # Curvature below this is lost beside reg, even where all of a centre's rows have it.
        faint = problem.reg[0] * len(self.diagonal) / count(problem.x) / self.diagonal.max()

        def build(weights: Array) -> _Factors:
            return _Factors(self.factorise(weights, key), weights, jnp.zeros((), weights.dtype))

        def solve(_: Point, at: Reading, goal: Goal, old: _Factors) -> tuple[Step, _Factors]:
            weights = at.curvature.diagonals()
            moved = jnp.abs(jnp.log((weights + faint / 10) / (old.weights + faint / 10)))
            trusted = jnp.all(moved <= _TRUSTED)
            kept = trusted | jnp.all(moved.mean(axis=0) <= _STALE) & (old.age < _GRACE)
            factors = lax.cond(kept, lambda: old._replace(age=old.age + 1), lambda: build(weights))
            step = self._solve(factors.triangles, at, goal)
            return step._replace(solved=step.solved & (trusted | ~kept)), factors

        weights = jax.ShapeDtypeStruct((count(problem.x), problem.outputs), problem.kernel.dtype)
        shapes = jax.eval_shape(build, weights)
        return solve, jax.tree.map(lambda a: jnp.full(a.shape, jnp.nan, a.dtype), shapes)

    def factorise(self, weights: Float[Array, "n k"], key: Array) -> Triangle:
        """For each output, the Cholesky factor of an estimate of its own part of the Hessian."""
        return lax.map(lambda own: self._factorise(own, key), weights.T)

    def _factorise(self, weights: Array, key: Array) -> Triangle:
        """Several outputs would cost a pass each, so they sample rows by their curvature."""
        span, n, rows = self.span, len(weights), _SAMPLED_ROWS * max(len(self.diagonal), 256)
        weights = weights.astype(self.device.wide)
        if self.problem.outputs > 1 and n > 2 * rows:
            mass = jnp.cumsum(weights)
            chosen = jnp.searchsorted(mass, (jnp.arange(rows) + 0.5) * mass[-1] / rows)
            span = dataclasses.replace(span, x=take(span.x, jnp.minimum(chosen, n - 1)))
            weights = jnp.full(rows, mass[-1] / rows)
        return span.preconditioner(weights, self.problem.reg[0], key)

    def preconditioner(self, triangles: Triangle) -> Callable[[Array], Array]:
        reg, invariant = self.problem.reg, self.problem.is_shift_invariant()

        def precondition(u: Array) -> Array:
            # A softmax has reg alone for curvature where all classes move alike, and so, nearly,
            # where rival classes do. Without the first, each class on its own is a good model.
            common = u - centred(u, invariant)
            each = lax.map(lambda p: p[0].solve(p[1][:, None])[:, 0], (triangles, (u - common).T))
            return centred(each.T, invariant) + self.span.penalised(common) / reg[None]

        return precondition

    def _solve(self, triangles: Triangle, at: Reading, goal: Goal) -> Step:
        reg, precondition = self.problem.reg, self.preconditioner(triangles)

        def judge(u: Array, residual: Array, preconditioned: Array) -> tuple[Array, Array]:
            decrement = jnp.sqrt(jnp.maximum(-jnp.sum(at.gradient * u), 0))
            left = jnp.sqrt(jnp.abs(jnp.sum(residual * preconditioned)))
            return _verdict(left, goal(decrement))

        apply = hessian(self.span, at.curvature, reg)
        (u, _, excess), _, _ = conjugate_gradients(
            lambda u, _: apply(u, False), precondition, -at.gradient, judge, _INNER_STEPS,
            coupled=True, verify=False,
        )  # fmt: skip
        d = self.unstack(u)
        bend = reg[0] * jnp.sum(d.coefficients**2)
        line = Line(self.values(d) + d.intercept[None], jnp.sum(at.gradient * u), bend)
        return Step(d, line, excess[0] <= 1)


def model_of(device: Device, problem: Problem, batches: int = 1) -> OnRows | OnCenters:
    if problem.centers is None:
        return OnRows.of(device, problem, batches)
    return OnCenters.of(device, problem)
