"""Support vector machines, for classification and regression."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from .. import checks
from ..kernels import Kernel
from ..progress import interruptible
from ..solvers.dual import Dual
from ..solvers.problem import Outcome, Problem, Settings, rows_of
from ..solvers.working_set import default_steps, solve_duals
from ..space import Function
from ..tracing import compiled
from .corners import Roles, on_corners
from .implicit import differentiable
from .request import Request, finish
from .solution import Solution, deliver


def svm(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    C: ArrayLike = 1.0,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    init: Solution | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> Solution:
    """Minimise ½‖f‖² + C Σᵢ weightsᵢ · max(0, 1 − yᵢ (f(xᵢ) + b)). The class is `predict`'s sign.

    Args:
        y: −1 or +1; (n,), or (n, k) for k separate machines.
        C: a scalar, or one for each column of y.
        weights: one for each row; 0 removes a row, and 2 doubles it.
        intercept: whether to fit an unpenalised b, as LIBSVM does. It needs both classes.
        init: an earlier `Solution` to start from.
        tol: on the duality gap over J; 1e-4 by default.
        max_steps: a step moves two coefficients. By default a million, and 500 more for each row.
        key: seeds the preconditioner of a derivative. The fit itself is not random.

    An eager call keeps only the support vectors as centres. Under a transformation all rows stay,
    the others with a coefficient of 0. Sharded inputs are gathered on each device.

    It is differentiable in the kernel and in every array, wherever a small change brings no row on
    or off the margin. Which rows are on it is only as certain as `tol` makes it.

    >>> fit = rk.svm(rk.Linear(), [0.0, 1.0, 3.0, 4.0], [-1, -1, 1, 1], intercept=True)
    >>> fit.function.centers.tolist(), round(float(fit.predict(5.0)), 3)
    ([1.0, 3.0], 3.0)
    """
    request = Request.of(kernel, x, y, weights)
    checks.require(request.y, "y", lambda v: (v == 1) | (v == -1), "-1 or +1")
    if intercept and checks.eager() and checks.known(request.y, request.weights):
        _require_both_classes(request)
    solution, advice = _fit(request, C, None, intercept, init, tol, max_steps, key, progress)
    return deliver(solution, "svm", advice)


def svr(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    C: ArrayLike = 1.0,
    epsilon: ArrayLike = 0.1,
    *,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    init: Solution | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> Solution:
    """Minimise ½‖f‖² + C Σᵢ weightsᵢ · max(0, |f(xᵢ) + b − yᵢ| − epsilon).

    Args:
        y: (n,), or (n, k) for k separate targets.
        epsilon: the error that costs nothing; a scalar, or one for each target.

    The other arguments, the result and its derivatives are as in `svm`.

    >>> fit = rk.svr(rk.Linear(), [0.0, 1.0, 2.0], [0.0, 1.0, 2.0], C=10.0, epsilon=0.5)
    >>> round(float(fit.predict(2.0)), 3)
    1.5
    """
    request = Request.of(kernel, x, y, weights)
    width = request.scalar(epsilon, "epsilon", each=True)
    checks.nonnegative(width, "epsilon")
    solution, advice = _fit(request, C, width, intercept, init, tol, max_steps, key, progress)
    return deliver(solution, "svr", advice)


def _fit(
    request: Request,
    C: Any,
    epsilon: Any,
    intercept: bool,
    init: Solution | None,
    tol: Any,
    max_steps: Any,
    key: Any,
    progress: bool,
) -> tuple[Solution, Any]:
    """The solution, and the advice for `deliver`. An `epsilon` of `None` stands for the hinge."""
    C = request.scalar(C, "C", each=True)
    checks.positive(C, "C")
    cap = default_steps(len(request.x)) if max_steps is None else max_steps
    label = "svm" if epsilon is None else "svr"
    problem = request.problem(np.ones(1, request.dtype), intercept)
    settings = request.settings(init, tol, cap, key, label if progress else None)
    outcome = interruptible(lambda: _solve(problem, C, epsilon, settings, request.shape), progress)
    return _support_only(request.solution(outcome)), lambda: _advice(request, outcome, cap)


@compiled(gather=True, static_argnums=4, rows=rows_of)
def _solve(
    problem: Problem, C: Array, epsilon: Array | None, settings: Settings, shape: tuple[int, ...]
) -> Outcome:
    y, bound, intercept = problem.y.T, C[:, None] * problem.weights[None], problem.intercept
    valid = problem.valid() & jnp.all((C > 0) & (C < jnp.inf))
    if epsilon is None:
        # max(0, 1 − y f) has its corner at f = 1 / y and the slope y, also for a derivative in y.
        lower, upper = jnp.where(y < 0, bound * y, 0), jnp.where(y > 0, bound * y, 0)
        duals = Dual(1 / y, lower, upper, jnp.zeros_like(y))
        valid &= jnp.all(jnp.abs(y) == 1)
        valid &= jnp.all(lower.any(axis=1) & upper.any(axis=1)) | (not intercept)
    else:
        duals = Dual(*jnp.broadcast_arrays(y, -bound, bound, epsilon[:, None]))
        valid &= jnp.all((epsilon >= 0) & (epsilon < jnp.inf))
    parameters = problem.kernel, problem.x, duals
    held, settings = lax.stop_gradient((parameters, settings))
    settings = dataclasses.replace(settings, max_steps=jnp.where(valid, settings.max_steps, 0))
    outcome, values = solve_duals(*held, settings, intercept=intercept)
    roles = Roles.of(held[2], outcome.point, values, intercept)
    outcome = differentiable(on_corners(intercept), outcome, parameters, (roles, settings.key))
    return finish(outcome, valid, shape)


def _support_only(solution: Solution) -> Solution:
    """Drop the rows with no coefficient. NumPy does it, as JAX would compile for every count."""
    f = solution.function
    if not (checks.eager() and checks.known(f.centers, f.coefficients)):
        return solution
    alpha = np.asarray(f.coefficients)
    rows = np.flatnonzero(alpha.reshape(len(alpha), -1).any(axis=1))
    function = Function.unchecked(
        f.kernel, np.asarray(f.centers)[rows], checks.on_device(alpha[rows])
    )
    return dataclasses.replace(solution, function=function)


def _require_both_classes(request: Request) -> None:
    present = np.asarray(request.y)[np.asarray(request.weights) > 0].reshape(-1, request.outputs)
    lonely = np.flatnonzero(np.ptp(present, axis=0) == 0)
    if len(lonely):
        name = f"y[:, {lonely[0]}]" if request.shape else "y"
        raise ValueError(
            f"{name} has only one class among the rows with weight, so any large enough intercept "
            "fits it. Give both classes, or use intercept=False."
        )


def _advice(request: Request, outcome: Outcome, cap: Any) -> str:
    if not math.isfinite(outcome.error):
        return f"The kernel's values, or C times them, are not finite in {request.dtype}."
    if outcome.steps >= cap:
        return "Lower C, scale the features to about 1, raise max_steps, or loosen tol."
    wider = checks.wider(request.dtype)
    return f"Rounding in {request.dtype} allows no better. Lower C{wider}, or loosen tol."
