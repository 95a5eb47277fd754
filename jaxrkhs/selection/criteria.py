"""The two measures of a kernel and a `reg` that have a closed form."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..fitting.factor import refuse_breakdown
from ..fitting.request import Request
from ..kernels import Kernel
from ..linalg import Curvature, System
from ..linalg.inverse import solve_and_diagonal, solve_and_logdet, widened
from ..solvers.problem import Problem
from ..tracing import Device, compiled, deferred

MATRICES = 4  # About so many n × n matrices of float64 are held at once.


def loo_residuals(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    reg: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = False,
) -> Float[Array, "n ..."]:
    """yᵢ minus the prediction at xᵢ of the `ridge` fit without row i, for all rows at once.

    With A = K + reg·I it is (A⁻¹ y)ᵢ / (A⁻¹)ᵢᵢ. The arguments are those of `ridge`, and a row is
    left out with all its weight. Time n³ and memory 4n², in float64 whatever the data's type.
    Sharded inputs are gathered.

    >>> rk.loo_residuals(rk.Constant(), [0.0, 1.0], [4.0, 6.0], 1.0)
    Array([1., 4.], dtype=float32)
    """
    request = dense_request("loo_residuals", kernel, x, y, weights)
    require_rows_left(request, intercept)
    problem = request.problem(_regs(request, reg), intercept)
    return refuse_breakdown(_loo_residuals(problem, request.shape), np.dtype(np.float64))


def log_marginal_likelihood(
    kernel: Kernel, x: ArrayLike, y: ArrayLike, reg: ArrayLike, *, weights: ArrayLike | None = None
) -> Float[Array, ""]:
    """log N(y; 0, K + reg·I), summed over the columns of `y`, which may have a `reg` each.

    With `weights` the noise variance of a row is reg / weight, so that the posterior mean is the
    `ridge` fit; rows of weight 0 are left out. Time n³/3, and n³ more for a derivative. Memory 4n²,
    in float64 whatever the data's type.
    Sharded inputs are gathered.

    >>> round(float(rk.log_marginal_likelihood(rk.RBF(), [0.0], [0.0], 0.0)), 4)
    -0.9189
    """
    request = dense_request("log_marginal_likelihood", kernel, x, y, weights)
    problem = request.problem(_regs(request, reg), False)
    return refuse_breakdown(_log_marginal_likelihood(problem), np.dtype(np.float64))


def dense_request(verb: str, kernel: Kernel, x: Any, y: Any, weights: Any) -> Request:
    request = Request.of(kernel, x, y, weights)
    n, alternative = len(request.x), "Use tune, or a validation set and ridge with solver=CG()."
    checks.fits_in_memory(MATRICES * n * n, np.float64, f"{verb} on {n:,} rows", alternative)
    return request


def require_rows_left(request: Request, intercept: bool) -> None:
    readable = checks.eager() and checks.known(request.weights)
    rows = np.count_nonzero(np.asarray(request.weights)) if readable else len(request.x)
    if intercept and rows < 2:
        raise ValueError("With an intercept, leaving one out needs two rows of positive weight.")


def _regs(request: Request, reg: Any) -> Any:
    regs = request.scalar(reg, "reg", each=True)
    checks.nonnegative(regs, "reg")
    return regs


@compiled(gather=True, static_argnums=1)
def _loo_residuals(problem: Problem, shape: tuple[int, ...]) -> Array:
    return in_own_type(problem, measure=leave_one_out).reshape(-1, *shape)


@compiled(gather=True)
def _log_marginal_likelihood(problem: Problem) -> Array:
    return in_own_type(problem, measure=log_likelihoods).sum()


@deferred(lambda problem: MATRICES * problem.footprint)
def in_own_type(device: Device, problem: Problem, measure: Callable[..., Array]) -> Array:
    """`measure`, computed in the widest float type and rounded back; NaN for bad values."""
    result = measure(widened(device, problem)) * jnp.where(problem.valid(), 1, jnp.nan)
    return result.astype(problem.kernel.dtype)


def leave_one_out(problem: Problem) -> Float[Array, "n k"]:
    """The fit leaves reg·Q y of y, with Q = (K W + reg)⁻¹, and reg·Qᵢᵢ of a change in yᵢ."""
    weights = problem.weights[:, None]

    def residuals(system: System, y: Array) -> Array:
        if not problem.intercept:
            solved, diagonal = solve_and_diagonal(system, y)
            return solved / diagonal[:, None]
        y = y - lax.stop_gradient(jnp.sum(weights * y, axis=0, keepdims=True) / weights.sum())
        solved, diagonal = solve_and_diagonal(system, jnp.hstack([y, jnp.ones_like(weights)]))
        # The intercept takes the rank-one part u (W u)ᵀ / Σ W u out of Q, where u = Q 1.
        solved, u = solved[:, :-1], solved[:, -1:]
        share = u / jnp.sum(weights * u)
        solved = solved - share * jnp.sum(weights * solved, axis=0, keepdims=True)
        share = jnp.where(jnp.sum(weights > 0) > 1, share, jnp.nan)
        return solved / (diagonal[:, None] - share * weights * u)

    return _for_each_reg(residuals, problem)


def log_likelihoods(problem: Problem) -> Float[Array, " k"]:
    """The log marginal likelihood of each column."""
    constant = jnp.sum(problem.weights > 0) * math.log(2 * math.pi)

    def likelihoods(system: System, y: Array) -> Array:
        alpha, logdet = solve_and_logdet(system, y)
        return -(jnp.sum(y * alpha, axis=0, keepdims=True) + logdet + constant) / 2

    return _for_each_reg(likelihoods, problem)[0]


def _for_each_reg(function: Callable[[System, Array], Array], problem: Problem) -> Array:
    """`function(system, y)`: once for all the columns, or for each with its own `reg`."""
    system = problem.system(Curvature(problem.weights[:, None]))
    if len(problem.reg) == 1:
        return function(system, problem.y)

    @jax.checkpoint
    def one(pair: tuple[Array, Array]) -> Array:
        return function(dataclasses.replace(system, reg=pair[0][None]), pair[1][:, None])[:, 0]

    return lax.map(one, (problem.reg, problem.y.T)).T


def mean_square(residuals: Float[Array, "... n k"], weights: Float[Array, " n"]) -> Array:
    """The weighted mean of the squares, for each column."""
    weights = weights.reshape(*(1,) * (residuals.ndim - 2), -1, 1)
    squares = residuals**2
    return (
        jnp.sum(weights * jnp.where(jnp.isinf(squares) & (weights == 0), 0, squares), -2)
        / weights.sum()
    )
