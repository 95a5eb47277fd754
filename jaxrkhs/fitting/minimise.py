"""From a checked request to its solution, for the solvers that take any smooth loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..progress import interruptible
from ..solvers import newton
from ..solvers.exact import CG
from ..solvers.newton import Newton, solve_newton
from ..solvers.problem import Outcome, Problem, Settings
from ..solvers.quadratic import newton_rank
from ..solvers.risk import centred, is_shift_invariant
from .implicit import Memo, differentiable, smooth
from .request import Request, finish
from .solution import Solution


class Result(NamedTuple):
    """What `deliver` needs."""

    solution: Solution
    advice: Callable[[], str]
    silent: bool


def minimise(
    verb: str, request: Request, problem: Problem, solver: Newton,
    init: Solution | None, tol: Any, max_steps: Any, key: Any, progress: bool,
) -> Result:  # fmt: skip
    cap = newton.MAX_STEPS if max_steps is None else max_steps
    settings = request.settings(init, tol, cap, key, verb if progress else None)
    outcome = interruptible(lambda: _minimise(problem, settings, request.shape), progress)
    return Result(request.solution(outcome), lambda: _advice(problem, outcome, cap), False)


@jax.jit(static_argnums=2)
def _minimise(problem: Problem, settings: Settings, shape: tuple[int, ...]) -> Outcome:
    held, settings = lax.stop_gradient((problem, settings))
    outcome = solve_newton(held, settings)
    coupled = problem.loss is not None and problem.outputs > 1
    condition = smooth(CG(newton_rank(held) if coupled else None))
    outcome = differentiable(condition, outcome, problem, Memo(settings.key))
    if problem.intercept:
        # Outside the implicit rule, which then never meets the direction that J is flat in.
        b = centred(outcome.point.intercept, is_shift_invariant(held))
        outcome = outcome._replace(point=outcome.point._replace(intercept=b))
    return finish(outcome, _valid(held), shape)


def _valid(problem: Problem) -> Array:
    valid, y = problem.valid(), problem.y
    if problem.loss is not None:
        valid &= problem.reg.min() > 0
    if jnp.issubdtype(y.dtype, jnp.integer):
        valid &= (y.min() >= 0) & (y.max() < problem.outputs)
    return valid


def _advice(problem: Problem, outcome: Outcome, cap: Any) -> str:
    dtype = problem.kernel.dtype
    if not np.isfinite(outcome.objective):
        return (
            "The loss is not finite at the start, so the result is NaN. It must be finite at a "
            "prediction of 0, or at those of init."
        )
    wider = ", use float64" if dtype == np.float32 else ""
    advice = f"Rounding in {dtype} allows no better. Raise reg{wider}, or loosen tol."
    if outcome.steps >= cap:
        advice = "Raise max_steps or reg, or loosen tol."
    if problem.loss is None:
        return advice
    return (
        f"{advice} But first see that the loss is convex and has no corner: for the hinge use "
        "svm, and for an absolute error svr."
    )
