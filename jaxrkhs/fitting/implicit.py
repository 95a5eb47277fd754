"""The derivative of every fit, from its optimality condition.

A minimiser s satisfies F(s, θ) = 0, so ds = −(∂F/∂s)⁻¹ ∂F/∂θ dθ: one more linear solve, whatever
the solver did to find s. And J is stationary there, so dJ = ∂J/∂θ dθ needs none.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from ..linalg import System, Triangle
from ..pairwise import matrix_diagonal, product
from ..solvers import centers
from ..solvers.exact import Method, solve_system
from ..solvers.problem import Outcome, Point, Problem

type Solve = Callable[[Any], Any]


class Condition(NamedTuple):
    """An optimality condition, as two functions of (solution, parameters, memo).

    `evaluate` gives (F, J). `invert` gives the solves with ∂F/∂s and with its transpose. The memo
    is what the solver left for them, and has no derivative.
    """

    evaluate: Callable[[Any, Any, Any], tuple[Any, Array]]
    invert: Callable[[Any, Any, Any], tuple[Solve, Solve]]


def differentiable(condition: Condition, outcome: Outcome, parameters: Any, memo: Any) -> Outcome:
    """`outcome`, which was found for `stop_gradient(parameters)`, as a function of `parameters`."""
    found = outcome.point, outcome.objective
    point, objective = _minimiser(condition, found, parameters, memo)
    return outcome._replace(point=point, objective=objective)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimiser(condition: Condition, found: Any, parameters: Any, memo: Any) -> Any:
    return found


def _minimiser_jvp(condition: Condition, primals: tuple, tangents: tuple) -> Any:
    found, parameters, memo = primals
    solution, objective = _minimiser(condition, *primals)  # So that this rule has a derivative.
    leaves, structure = jax.tree.flatten(parameters)
    moving = {
        i: tangent
        for i, tangent in enumerate(structure.flatten_up_to(tangents[1]))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }

    def evaluate(moved: dict[int, Array]) -> tuple[Any, Array]:
        parameters = structure.unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)])
        return condition.evaluate(solution, parameters, memo)

    _, (push, rise) = jax.jvp(evaluate, ({i: leaves[i] for i in moving},), (moving,))
    _, jacobian = jax.linearize(lambda s: condition.evaluate(s, parameters, memo)[0], solution)
    # JAX transposes the solve only if each part of its right-hand side depends on the tangents.
    nothing = sum(jnp.sum(part.ravel()[:0]) for part in jax.tree.leaves(push))
    push = jax.tree.map(lambda part: part + nothing, push)
    solve, transposed = condition.invert(*lax.stop_gradient((found[0], parameters, memo)))
    shift = lax.custom_linear_solve(
        jacobian, push, lambda _, v: solve(v), lambda _, v: transposed(v)
    )
    return (solution, objective), (jax.tree.map(jnp.negative, shift), rise)


_minimiser.defjvp(_minimiser_jvp, symbolic_zeros=True)


def invert_system(
    system: System, method: Method, triangle: Triangle | None, key: Array
) -> tuple[Solve, Solve]:
    """The two solves for F = (shift · α + slope(K α + b), Σ α), through the symmetric `system`.

    Its Jacobian in α is shift + W K. Of a right-hand side, the part on rows with curvature goes
    through R, and the part on rows with little or none is divided by the shift. Without an
    intercept the second equation is b = 0.
    """
    curvature = system.curvature
    trace = jnp.sum(matrix_diagonal(system.kernel, system.x)) + jnp.finfo(system.kernel.dtype).tiny
    damping = 1 / (system.shift + trace * curvature.values)

    def times_kernel(v: Array) -> Array:
        return product(system.kernel, system.x, None, v)

    def symmetric(rhs: Array, total: Array) -> tuple[Array, Array]:
        return solve_system(system, rhs, total, triangle, key, method=method)

    def solve(rhs: Point) -> Point:
        direct = curvature.times(rhs.coefficients, damping)
        beta, b = symmetric(
            curvature.root(trace * direct - times_kernel(direct)),
            rhs.intercept - direct.sum(axis=0),
        )
        return Point(direct + curvature.root(beta), b if system.intercept else rhs.intercept)

    def transposed(rhs: Point) -> Point:
        beta, b = symmetric(curvature.root(rhs.coefficients), rhs.intercept)
        weighted = curvature.root(beta)
        rest = rhs.coefficients - times_kernel(weighted) - b[None] + trace * weighted
        return Point(curvature.times(rest, damping), b if system.intercept else rhs.intercept)

    return solve, transposed


class Memo(NamedTuple):
    key: Array
    triangle: Triangle | None = None


def smooth(method: Method) -> Condition:
    """The condition of `ridge` and `fit`: ∇J = 0."""
    return Condition(_gradient, functools.partial(_invert, method))


def _predictions(point: Point, problem: Problem) -> Array:
    values = product(problem.kernel, problem.x, problem.centers, point.coefficients)
    return values + point.intercept[None] if problem.intercept else values


def _gradient(point: Point, problem: Problem, _: Memo) -> tuple[Point, Array]:
    """On all the data, the coefficients of the functional gradient; on centres, ∂J/∂α."""
    (alpha, b), reg, kernel = point, problem.reg[None], problem.kernel
    predictions = _predictions(point, problem)
    slopes = problem.slopes(predictions)
    if problem.centers is None:
        own = predictions - b[None] if problem.intercept else predictions
        shift = jnp.where((reg > 0) | (problem.weights[:, None] > 0), reg, 1)
        gradient = Point(shift * alpha + slopes, alpha.sum(axis=0) if problem.intercept else b)
    else:
        own = product(kernel, problem.centers, None, alpha)
        pulled = product(kernel, problem.centers, problem.x, slopes)
        gradient = Point(reg * own + pulled, slopes.sum(axis=0) if problem.intercept else b)
    return gradient, problem.losses(predictions).sum() + jnp.sum(reg * alpha * own) / 2


def _invert(method: Method, point: Point, problem: Problem, memo: Memo) -> tuple[Solve, Solve]:
    curvature = problem.curvature(_predictions(point, problem))
    if problem.centers is None:
        return invert_system(problem.system(curvature), method, memo.triangle, memo.key)

    def solve(rhs: Point) -> Point:
        point = centers.solve_hessian(problem, curvature, rhs, memo.key)
        return point if problem.intercept else point._replace(intercept=rhs.intercept)

    return solve, solve
