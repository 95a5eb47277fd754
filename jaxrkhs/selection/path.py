"""Ridge regression for many values of `reg`, from one eigendecomposition."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..fitting.factor import refuse_breakdown, with_derivatives_of
from ..fitting.implicit import Memo, differentiable, smooth
from ..fitting.request import Request, finish
from ..fitting.solution import Solution, deliver
from ..kernels import Kernel
from ..kernels.base import hold
from ..linalg.inverse import widened
from ..linalg.lapack import eigenpairs
from ..pairwise import matrix
from ..solvers.exact import CG, Cholesky
from ..solvers.problem import Outcome, Point, Problem, Settings
from ..solvers.ridge import Targets, solve_ridge
from ..tracing import Device, compiled, deferred
from .criteria import (
    MATRICES,
    dense_request,
    in_own_type,
    leave_one_out,
    mean_square,
    require_rows_left,
)

_MOST_ROWS = 15_000  # From 16,000 rows a single call of OpenBLAS's LAPACK can kill the process.
_ROUNDING = 10  # An eigenvalue below this many eps of the largest is noise.
_REFINEMENTS = 20  # Steps of CG that may mend the rounding of a solution.


class _Spectrum(eqx.Module):
    """R K R = U diag(values) Uᵀ, with R the roots of the weights."""

    values: Float[Array, " n"]
    vectors: Float[Array, "n n"]


class Path(eqx.Module):
    """The `ridge` fits of one data set, from `ridge_path`. It is a pytree.

    Attributes:
        regs: the values that were tried.
        loo_mse: for each, and for each column of y, the weighted mean of the squared
            `loo_residuals`.
    """

    regs: Float[Array, " regs"]
    loo_mse: Float[Array, "regs ..."]
    kernel: Kernel
    x: Array
    problem: Problem
    spectrum: _Spectrum

    def solution(self, reg: ArrayLike) -> Solution:
        """The `ridge` fit in time n², for any `reg`: a scalar, or one for each column of y."""
        if self.regs.ndim > 1:
            raise ValueError(
                f"This is a batch of paths, of shape {self.regs.shape[:-1]}: use it under jax.vmap."
            )
        problem, shape = self.problem, self.loo_mse.shape[1:]
        y = jax.ShapeDtypeStruct((len(self.x), *shape), problem.kernel.dtype)
        request = Request(self.kernel, y.dtype, self.x, y, problem.weights, None, shape)
        regs = request.scalar(reg, "reg", each=True)
        checks.nonnegative(regs, "reg")
        settings = request.settings(None, None, _REFINEMENTS, None, None)
        outcome = _solution(dataclasses.replace(problem, reg=regs), self.spectrum, settings, shape)
        advice = f"K + reg·I is singular, or too nearly so for {y.dtype}. Raise reg."
        return deliver(request.solution(outcome), "Path.solution", lambda: advice)


def ridge_path(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    regs: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = False,
) -> Path:
    """The leave-one-out error of `ridge` at each of `regs`, and the fit at any value.

    One eigendecomposition in float64 takes about 10n³ and memory 4n², for up to 15,000 rows. Each
    value then takes n². A derivative of `loo_mse` costs what one of `loo_residuals` does, for each.
    Sharded inputs are gathered.

    >>> x = jnp.linspace(0, 3, 30)
    >>> path = rk.ridge_path(rk.RBF(), x, jnp.sin(x), [1e-3, 1.0, 1e3])
    >>> best = path.solution(path.regs[jnp.argmin(path.loo_mse)])
    >>> round(float(best.predict(jnp.pi / 2)), 2)
    1.0
    """
    request = dense_request("ridge_path", kernel, x, y, weights)
    if len(request.x) > _MOST_ROWS:
        raise ValueError(
            f"ridge_path takes at most {_MOST_ROWS:,} rows, and x has {len(request.x):,}. Use "
            "tune, or a validation set and ridge with solver=CG()."
        )
    require_rows_left(request, intercept)
    values = checks.floats(checks.array(regs, "regs"), request.dtype)
    checks.shape(values, "regs", (None,), "it lists the values to try")
    checks.nonnegative(values, "regs")
    problem = request.problem(np.ones(1, request.dtype), intercept)
    problem, points, values = jax.tree.map(checks.on_device, (problem, request.x, values))
    loo_mse, spectrum = _path(problem, values, request.shape)
    refuse_breakdown(loo_mse, np.dtype(np.float64))
    return Path(values, loo_mse, hold(kernel), points, problem, spectrum)


@compiled(gather=True, static_argnums=2)
def _path(problem: Problem, regs: Array, shape: tuple[int, ...]) -> tuple[Array, _Spectrum]:
    def formula(reg: Array) -> Array:
        return in_own_type(dataclasses.replace(problem, reg=reg[None]), measure=_loo_mse)

    loo_mse, spectrum = _decompose(*lax.stop_gradient((problem, regs)))
    loo_mse = with_derivatives_of(lax.map(formula, regs), loo_mse)
    return loo_mse.reshape(len(regs), *shape), spectrum


def _loo_mse(problem: Problem) -> Array:
    return mean_square(leave_one_out(problem), problem.weights)


@deferred(lambda problem, regs: MATRICES * problem.footprint)
def _decompose(device: Device, problem: Problem, regs: Array) -> tuple[Array, _Spectrum]:
    wide = widened(device, problem)
    roots, absent = jnp.sqrt(wide.weights)[:, None], wide.weights == 0
    scaled = roots * matrix(wide.kernel, wide.x, precise=True) * roots.T
    # A row of weight 0 stands apart, and must not make the matrix singular.
    scaled += jnp.diag(absent * jnp.max(jnp.diagonal(scaled)))
    values, vectors = eigenpairs(scaled)
    spectrum, targets = _Spectrum(values, vectors), Targets.of(wide, device.wide)

    inverse = _inverse_values(spectrum, regs.astype(device.wide))
    diagonal, (projected, ones) = vectors**2 @ inverse, _project(wide, spectrum, targets)
    if problem.intercept:
        diagonal -= (vectors @ (inverse * ones)) ** 2 / jnp.sum(inverse * ones**2, 0, keepdims=True)

    def column(one: Array) -> Array:  # β over the diagonal is the residual times its root.
        beta = _dual(wide, spectrum, inverse, one[:, None], ones)
        return jnp.sum(jnp.where(absent[:, None], 0, beta / diagonal) ** 2, axis=0)

    loo_mse = lax.map(column, projected.T).T * targets.unit**2 / wide.weights.sum()
    valid = problem.valid() & (regs >= 0) & (jnp.sum(~absent) > problem.intercept)
    return checks.cast(
        (jnp.where(valid[:, None], loo_mse, jnp.nan), spectrum), problem.kernel.dtype
    )


def _inverse_values(spectrum: _Spectrum, regs: Array) -> Float[Array, "n regs"]:
    """1 / (eigenvalue + reg), or NaN where the smallest is lost in rounding."""
    shifted = spectrum.values[:, None] + regs[None]
    noise = _ROUNDING * jnp.finfo(shifted.dtype).eps * shifted.max(axis=0, keepdims=True)
    return jnp.where(shifted.min(axis=0, keepdims=True) > noise, 1 / shifted, jnp.nan)


def _project(problem: Problem, spectrum: _Spectrum, targets: Targets) -> tuple[Array, Array]:
    """Uᵀ R y and Uᵀ R 1."""
    roots = jnp.sqrt(problem.weights)[:, None]
    projected = (jnp.hstack([roots * targets.values, roots]).T @ spectrum.vectors).T
    return projected[:, :-1], projected[:, -1:]


def _dual(problem: Problem, spectrum: _Spectrum, inverse: Array, y: Array, ones: Array) -> Array:
    """β = (R K R + reg)⁻¹ R (y − b), from the projections; α is R β."""
    if problem.intercept:
        weighted = inverse * ones
        y = y - ones * (weighted * y).sum(0, keepdims=True) / (weighted * ones).sum(
            0, keepdims=True
        )
    return spectrum.vectors @ (inverse * y)


@compiled(gather=True, static_argnums=3)
def _solution(
    problem: Problem, spectrum: _Spectrum, settings: Settings, shape: tuple[int, ...]
) -> Outcome:
    held = lax.stop_gradient(problem)
    settings = dataclasses.replace(settings, start=_start(held, lax.stop_gradient(spectrum)))
    outcome, _ = solve_ridge(held, settings, method=CG(rank=0))  # It measures the error afresh.
    outcome = differentiable(smooth(Cholesky()), outcome, problem, Memo(settings.key))
    return finish(outcome, held.valid(), shape)


@deferred(lambda problem, spectrum: problem.footprint)
def _start(device: Device, problem: Problem, spectrum: Any) -> Point:
    wide, spectrum = widened(device, problem), checks.cast(spectrum, device.wide)
    targets = Targets.of(wide, device.wide)
    beta = _dual(
        wide, spectrum, _inverse_values(spectrum, wide.reg), *_project(wide, spectrum, targets)
    )
    alpha = (jnp.sqrt(wide.weights)[:, None] * beta * targets.unit).astype(problem.kernel.dtype)
    return Point(alpha, jnp.zeros_like(alpha[0]))
