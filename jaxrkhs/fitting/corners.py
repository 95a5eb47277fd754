"""The optimality condition of `svm` and `svr`, for as long as no row changes its role.

A free row lies on the corner of its loss. Any other has its α at 0 or at a bound.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..linalg import Curvature, System
from ..pairwise import Embedded, Points, count, product, take
from ..solvers.dual import Dual
from ..solvers.exact import CG, Cholesky, Method, solve_system
from ..solvers.problem import Point
from ..tracing import Device, deferred
from .implicit import Condition, Solve

_FACTORISED = 3072  # Up to this many free rows are solved by themselves, and more among all rows.

type Parameters = tuple[Embedded, Points, Dual]


class Roles(NamedTuple):
    """What each row does in each column, in arrays of shape (n, k)."""

    free: Array
    side: Array  # The sign of α: which corner a free row is on, or which bound another is at.
    # With an intercept and no free row, b lies midway between the corners of two rows.
    props: Array  # ½ in these rows.
    prop_sides: Array  # ±½ there, by the corner.

    @classmethod
    def of(cls, duals: Dual, point: Point, values: Array, intercept: bool) -> "Roles":
        def column(dual: Dual, alpha: Array, b: Array, values: Array) -> Roles:
            free, miss = dual.free(alpha), dual.y - values - b
            # A row of weight 0 is at the bound that it would follow if the weight rose.
            absent = (dual.lower == dual.upper) & (jnp.abs(miss) > dual.epsilon)
            above, below = dual.slopes(alpha, values)
            rows = jnp.stack([above.argmin(), below.argmax()])
            halves = jnp.full(2, 0.5, alpha.dtype) * (intercept & ~free.any())
            positive = jnp.stack([alpha[rows[0]] >= 0, alpha[rows[1]] > 0])
            props = jnp.zeros_like(alpha).at[rows]
            sides = props.add(jnp.where(positive, halves, -halves))
            return cls(free, jnp.sign(jnp.where(absent, miss, alpha)), props.add(halves), sides)

        return jax.vmap(column, (0, 1, 0, 0), 1)(duals, *point, values)


def on_corners(intercept: bool) -> Condition:
    """The condition for the `Parameters`, with the `Roles` and a key as its memo."""
    return Condition(functools.partial(_evaluate, intercept), functools.partial(_invert, intercept))


def _evaluate(
    intercept: bool, point: Point, parameters: Parameters, memo: tuple[Roles, Array]
) -> tuple[Point, Array]:
    (alpha, b), (kernel, x, duals), (roles, _) = point, parameters, memo
    y, lower, upper, epsilon = (part.T for part in duals)
    values = product(kernel, x, None, alpha)
    residual = values - y + b[None] if intercept else values - y
    off_corner = residual + epsilon * roles.side
    off_bound = alpha - jnp.where(roles.side > 0, upper, jnp.where(roles.side < 0, lower, 0))
    propped = jnp.sum(roles.props * residual + roles.prop_sides * epsilon, axis=0)
    balance = jnp.where(roles.free.any(axis=0), alpha.sum(axis=0), propped) if intercept else b
    # J has no derivative on its corners. The Lagrangian has its value, and is smooth.
    held = jnp.where(roles.free, 0, off_bound * off_corner)
    lagrangian = jnp.sum(alpha * (values / 2 - off_corner) + held)
    return Point(jnp.where(roles.free, off_corner, off_bound), balance), lagrangian


def _invert(
    intercept: bool, _: Point, parameters: Parameters, memo: tuple[Roles, Array]
) -> tuple[Solve, Solve]:
    (kernel, x, _duals), (roles, key) = parameters, memo
    free, some = roles.free, roles.free.any(axis=0)

    def on_free(rhs: Array, total: Array) -> tuple[Array, Array]:
        rhs, total = jnp.where(free, rhs, 0), jnp.where(some & intercept, total, 0)
        return _solve_free(kernel, x, free, rhs, total, key, intercept=intercept)

    def solve(rhs: Point) -> Point:
        direct = jnp.where(free, 0, rhs.coefficients)
        values = product(kernel, x, None, direct)
        beta, b = on_free(rhs.coefficients - values, rhs.intercept - direct.sum(axis=0))
        propped = rhs.intercept - jnp.sum(roles.props * values, axis=0)
        return Point(direct + beta, jnp.where(some & intercept, b, propped))

    def transposed(rhs: Point) -> Point:
        beta, b = on_free(*rhs)
        values = product(kernel, x, None, beta + roles.props * rhs.intercept[None])
        alpha = jnp.where(free, beta, rhs.coefficients - values - b[None])
        return Point(alpha, jnp.where(some & intercept, b, rhs.intercept))

    return solve, transposed


@deferred(lambda kernel, x, *_: count(x) ** 2)
def _solve_free(
    device: Device,
    kernel: Embedded,
    x: Points,
    free: Array,
    rhs: Array,
    total: Array,
    key: Array,
    intercept: bool,
) -> tuple[Array, Array]:
    """(β, b) with K β + b = rhs on each column's free rows, β = 0 elsewhere, and Σ β = total."""
    n = count(x)

    def column(own: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        free, rhs, total = own

        def among(rows: Array, method: Method) -> tuple[Array, Array]:
            curvature = Curvature(free[rows, None].astype(rhs.dtype))
            system = System(kernel, take(x, rows), curvature, jnp.zeros(1, rhs.dtype), intercept)
            beta, b = solve_system(system, rhs[rows, None], total[None], None, key, method=method)
            return jnp.zeros_like(rhs).at[rows].set(beta[:, 0]), b[0]

        if n <= _FACTORISED:
            return among(jnp.arange(n), Cholesky())
        return lax.cond(
            free.sum() <= _FACTORISED,
            lambda: among(jnp.argsort(~free)[:_FACTORISED], Cholesky()),
            lambda: among(jnp.arange(n), CG()),
        )

    beta, b = lax.map(column, (free.T, rhs.T, total))
    return beta.T, b
