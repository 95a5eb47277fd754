"""From a checked request to its solution, for the solvers that take any smooth loss."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .. import checks
from ..progress import interruptible
from ..solvers import newton, preconditioned
from ..solvers.exact import CG, Cholesky
from ..solvers.newton import Newton, solve_newton
from ..solvers.optimizers import staged
from ..solvers.preconditioned import Descent, Plan, solve_descent
from ..solvers.problem import Outcome, Problem, Settings, rows_of
from ..solvers.quadratic import newton_rank
from ..solvers.risk import centred
from ..tracing import compiled
from .implicit import Memo, differentiable, smooth
from .request import Request, finish
from .solution import Solution


class Result(NamedTuple):
    """What `deliver` needs."""

    solution: Solution
    advice: Callable[[], str]
    silent: bool


def minimise(
    verb: str, request: Request, problem: Problem, solver: Newton | Descent,
    init: Solution | None, tol: Any, max_steps: Any, key: Any, progress: bool,
) -> Result:  # fmt: skip
    cap, plan = newton.MAX_STEPS if max_steps is None else max_steps, None
    if isinstance(solver, Descent):
        batches = preconditioned.batches(problem, solver.batch_size)
        cap = preconditioned.MAX_PASSES * batches if max_steps is None else max_steps
        shape = len(request.support) + problem.intercept, request.outputs
        optimizer = solver.optimizer and staged(solver.optimizer, shape, request.dtype)
        fixed = tol is not None and checks.known(tol) and not np.any(tol)
        state = init.state if isinstance(init, Solution) else None
        plan = Plan.of(optimizer, state, batches, checks.count(cap, "max_steps"), fixed)
    settings = request.settings(init, tol, cap, key, verb if progress else None)
    outcome, capped = interruptible(
        lambda: _minimise(problem, settings, plan, request.shape), progress
    )
    silent = plan is not None and plan.fixed
    return Result(request.solution(outcome), lambda: _advice(problem, outcome, capped), silent)


@compiled(static_argnums=3, rows=rows_of)
def _minimise(
    problem: Problem, settings: Settings, plan: Plan | None, shape: tuple[int, ...]
) -> tuple[Outcome, Array]:
    """The outcome, and whether it took all the steps that it had."""
    held, settings, plan = lax.stop_gradient((problem, settings, plan))
    if plan is None:
        outcome = solve_newton(held, settings)
        taken = outcome.steps
    else:
        outcome, taken = solve_descent(held, settings, plan)
    method = Cholesky() if held.small else CG(newton_rank(held) if held.coupled else None)
    outcome = differentiable(smooth(method), outcome, problem, Memo(settings.key))
    if problem.intercept:
        # Outside the implicit rule, which then never meets the direction that J is flat in.
        b = centred(outcome.point.intercept, held.is_shift_invariant())
        outcome = outcome._replace(point=outcome.point._replace(intercept=b))
    return finish(outcome, _valid(held), shape), taken >= settings.max_steps


def _valid(problem: Problem) -> Array:
    valid, y = problem.valid(), problem.y
    if problem.loss is not None:
        valid &= problem.reg.min() > 0
    if jnp.issubdtype(y.dtype, jnp.integer):
        valid &= (y.min() >= 0) & (y.max() < problem.outputs)
    return valid


def _advice(problem: Problem, outcome: Outcome, capped: Array) -> str:
    dtype = problem.kernel.dtype
    if not math.isfinite(outcome.objective):
        return (
            "J is not finite. The loss must be finite where the fit starts, at predictions of 0 "
            "or at those of init; and a Descent needs some passes to tame too large a step."
        )
    advice = f"Rounding in {dtype} allows no better. Raise reg{checks.wider(dtype)}, or loosen tol."
    if capped:
        advice = "Raise max_steps or reg, or loosen tol."
    if problem.loss is None:
        return advice
    return (
        f"{advice} But first see that the loss is convex and has no corner: for the hinge use "
        "svm, and for an absolute error svr."
    )
