"""What a fit returns."""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .. import checks
from ..space import Function


class Solution(eqx.Module):
    """A fitted model, and how the fit went. It is a pytree.

    Attributes:
        function: the fitted f.
        intercept: b, a scalar or one for each output; 0 unless the fit had `intercept=True`.
        objective: J[f, b].
        converged: whether `error` is within `tol`; by default, whether the fit is as accurate as
            its verb promises.
        steps: how many steps the solver took.
        error: the duality gap over |J|, which bounds (J − J*) / |J|; the largest among separate
            columns. From `descend`, the relative norm of the gradient.
        history: from `descend` and `Descent`, the objective at the start and as it fell. Under a
            transformation it is padded with NaN.
        state: what `init=` needs to resume a `Descent`.
    """

    function: Function
    intercept: Float[Array, "..."]
    objective: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    error: Float[Array, ""]
    history: Float[Array, " steps"] | None = None
    state: Any = None

    def predict(self, x: ArrayLike) -> Float[Array, "..."]:
        """f(x) + b, at one point or a batch."""
        return _plus(self.function(x), self.intercept)


@jax.jit
def _plus(values: Array, intercept: Array) -> Array:
    return values + jax.numpy.broadcast_to(intercept, values.shape)


def deliver(solution: Solution, verb: str, advice: Any, *, silent: bool = False) -> Solution:
    """The last step of an eager fit: cut the padding, and warn with `advice()` if it fell short."""
    if not (checks.eager() and checks.known(solution.converged)):
        return solution
    if solution.history is not None:
        history = np.asarray(solution.history)
        filled = np.flatnonzero(~np.isnan(history))
        history = checks.on_device(history[: filled[-1] + 1 if len(filled) else 1])
        solution = dataclasses.replace(solution, history=history)
    if not (silent or np.asarray(solution.converged)):
        warnings.warn(
            f"{verb} did not converge: its error is {float(solution.error):.2g} after "
            f"{int(solution.steps)} steps. {advice()}",
            checks.ConvergenceWarning,
            stacklevel=3,
        )
    return solution
