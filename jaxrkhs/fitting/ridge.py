"""Kernel ridge regression."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from .. import checks
from ..kernels import Kernel
from ..linalg import is_small
from ..progress import interruptible
from ..solvers import centers as on_centers
from ..solvers.exact import CG, MAX_STEPS, Cholesky, Method, Race, choose
from ..solvers.preconditioned import Descent
from ..solvers.problem import Outcome, Problem, Settings, rows_of
from ..solvers.ridge import solve_ridge
from ..space.centers import first_occurrences
from ..tracing import compiled
from ..tracing.meshes import mesh_of
from .implicit import Memo, differentiable, smooth
from .minimise import minimise
from .request import Request, finish
from .solution import Solution, deliver


def ridge(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    reg: ArrayLike,
    *,
    solver: Cholesky | CG | Descent | None = None,
    centers: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    init: Solution | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> Solution:
    """Minimise Σᵢ weightsᵢ · ½ (f(xᵢ) + b − yᵢ)² + (reg / 2) ‖f‖², so that (K + reg·I) α = y.

    Args:
        y: (n,), or (n, k) for k targets that share each pass over K.
        reg: scikit-learn's `alpha`; a scalar, or one for each target. 0 interpolates.
        solver: `Cholesky()`, `CG()` or `Descent()`. By default, the fastest for the size.
        centers: restricts f to their span, for time n·m a step and memory n + m². The `error` is
            then an estimate, and the solver is preconditioned conjugate gradients.
        weights: one for each row; 0 removes a row, and 2 doubles it.
        intercept: whether to fit an unpenalised b.
        init: an earlier `Solution` to start from.
        tol: on the duality gap over |J|. By default, whatever brings the predictions within 2e-3
            of their spread in float32, and 1e-6 in float64.
        key: seeds the preconditioner.

    It is differentiable in the kernel and in every array, at the cost of one more solve.

    >>> fit = rk.ridge(rk.RBF(), [0.0, 1.0, 2.0], [100.0, 101.0, 102.0], 1.0, intercept=True)
    >>> round(float(fit.predict(2.0)), 3)
    101.464
    """
    request = Request.of(kernel, x, y, weights, centers)
    regs = request.scalar(reg, "reg", each=True)
    checks.nonnegative(regs, "reg")
    if isinstance(solver, Descent):
        problem = request.problem(regs, intercept)
        result = minimise("ridge", request, problem, solver, init, tol, max_steps, key, progress)
        return deliver(result.solution, "ridge", result.advice, silent=result.silent)
    n, cap = len(request.x), MAX_STEPS if max_steps is None else max_steps
    if not isinstance(solver, Cholesky | CG | None):
        raise TypeError(f"ridge's solver must be Cholesky(), CG() or Descent(), not {solver!r}.")
    if isinstance(solver, Cholesky) and centers is None:
        alternative = "Use solver=CG(), which does not store K, or centers=."
        checks.fits_in_memory(0.6 * n * n, request.dtype, f"Cholesky() on {n:,} rows", alternative)
    method = solver or choose(
        n, request.outputs, len(regs), request.dtype, bool(mesh_of(request.x))
    )
    problem = request.problem(regs, intercept)
    settings = request.settings(init, tol, cap, key, "ridge" if progress else None)

    def run(method: Method) -> Outcome:
        return interruptible(lambda: _ridge(problem, settings, method, request.shape), progress)

    if isinstance(method, Race) and centers is None and checks.eager():
        outcome = run(dataclasses.replace(method, finish=False))
        stopped = outcome.steps >= method.steps or math.isnan(outcome.objective)
        if not outcome.converged and stopped and outcome.steps < cap:
            outcome = run(Cholesky())
    else:
        outcome = run(method)
        if solver is None and centers is None and checks.eager() and _needs_steps(outcome, n):
            second = run(CG())
            outcome = second if second.converged else outcome
    return deliver(request.solution(outcome), "ridge", lambda: _advice(request, outcome, cap))


def _needs_steps(outcome: Outcome, n: int) -> bool:
    """Whether a direct solve broke down. Steps still find a fit to a singular K that has one."""
    readable = is_small(n) and checks.known(outcome.objective)
    return readable and math.isnan(np.asarray(outcome.objective))


def _factorises(problem: Problem, settings: Settings, method: Method, shape: Any) -> bool:
    return isinstance(method, Cholesky) and problem.centers is None


@compiled(static_argnums=(2, 3), gather=_factorises, rows=rows_of)
def _ridge(problem: Problem, settings: Settings, method: Method, shape: tuple[int, ...]) -> Outcome:
    held, settings = lax.stop_gradient((problem, settings))
    if problem.centers is None:
        outcome, triangle = solve_ridge(held, settings, method=method)
    else:
        outcome, triangle = on_centers.solve_ridge(held, settings), None
    outcome = differentiable(smooth(method), outcome, problem, Memo(settings.key, triangle))
    return finish(outcome, held.valid(), shape)


def _advice(request: Request, outcome: Outcome, cap: Any) -> str:
    if math.isnan(outcome.objective):
        _refuse_contradictions(request)
    if outcome.steps >= cap:
        return "Raise max_steps or reg, or loosen tol."
    wider = checks.wider(request.dtype)
    if math.isnan(outcome.objective):
        return (
            f"K + reg·I is singular or not positive definite in {request.dtype}, so the result is "
            f"NaN. Raise reg{wider}, or see whether the kernel passes check_kernel."
        )
    return f"Rounding in {request.dtype} allows no better. Raise reg{wider}, or loosen tol."


def _refuse_contradictions(request: Request) -> None:
    """Name the commonest cause of a breakdown."""
    present = np.flatnonzero(np.asarray(request.weights))
    y = np.asarray(request.y)[present].reshape(len(present), -1)
    first = first_occurrences(np.asarray(request.x)[present])
    clashes = np.flatnonzero(np.any(y != y[first], axis=1))
    if len(clashes):
        raise ValueError(
            f"Rows {present[first[clashes[0]]]} and {present[clashes[0]]} of x are equal but have "
            f"different y, and reg is too small to weigh them in {request.dtype}. Raise reg, or "
            "average the repeated rows."
        )
