"""The arguments that all the verbs share: from the user's values to a solver's, and back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import checks
from ..kernels import Kernel
from ..linalg.centers import require_span_fits
from ..pairwise import admit, embed
from ..solvers.problem import Outcome, Point, Problem, Settings
from ..space import Function
from ..space.centers import unite
from ..tracing import Program
from .solution import Solution


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked data of one fit. `shape` is that of one prediction: () or (k,)."""

    kernel: Kernel
    dtype: np.dtype
    x: Any
    y: Any
    weights: Any
    centers: Any
    shape: tuple[int, ...]

    @classmethod
    def of(
        cls, kernel: Kernel, x: Any, y: Any, weights: Any, centers: Any = None, labels: bool = False
    ) -> "Request":
        """With `labels`, integer targets stay integers."""
        y = checks.array(y, "y")
        named = {"x": x} if centers is None else {"x": x, "centers": centers}
        dtype, *batches = admit(kernel, *(() if _float_points(x) else (y,)), **named)
        for name, batch in zip(named, batches, strict=True):
            if len(batch) == 0:
                raise ValueError(f"{name} has shape {batch.shape}: a fit needs a row.")
        if centers is not None:
            require_span_fits(len(batches[1]), 3)
        y = checks.columns(y, "y", batches[0], "x")
        if y.size == 0:
            raise ValueError(f"y has shape {y.shape}: a fit needs a column.")
        y = y if labels and not checks.is_float(y) else checks.floats(y, dtype)
        checks.finite(y, "y")
        weights = checks.weights(weights, batches[0], dtype)
        centers = None if centers is None else batches[1]
        return cls(kernel, dtype, batches[0], y, weights, centers, y.shape[1:])

    @property
    def outputs(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def support(self) -> Any:
        """The centres of the fitted function."""
        return self.x if self.centers is None else self.centers

    def scalar(self, value: Any, name: str, *, each: bool = False) -> Any:
        """A number as shape (1,); with `each`, it may also be one for each column of y."""
        value = checks.floats(checks.array(value, name), self.dtype)
        if value.ndim:
            allowed = (self.outputs,) if each and self.shape else ()
            because = f"y has shape {self.y.shape}" if each else "it is a scalar"
            checks.shape(value, name, allowed, because)
        return value.reshape(-1)

    def problem(self, reg: Any, intercept: bool, loss: Program | None = None) -> Problem:
        batches = (self.x,) if self.centers is None else (self.x, self.centers)
        kernel, x, *centers = embed(self.kernel, self.dtype, *batches)
        y = self.y if loss is not None or self.y.ndim == 2 else self.y[:, None]
        span = centers[0] if centers else None
        return Problem(kernel, x, y, self.weights, reg, span, loss, self.outputs, bool(intercept))

    def settings(
        self, init: Solution | None, tol: Any, max_steps: Any, key: Any, label: str | None
    ) -> Settings:
        start = None if init is None else self._start(init)
        return Settings(
            tolerance(tol, self.dtype), step_cap(max_steps), checks.key(key), start, label
        )

    def _start(self, init: Solution) -> Point:
        """`init` on this fit's centres: row by row if they are as many, or else by value."""
        if not isinstance(init, Solution):
            raise TypeError(f"init must be a Solution, not {type(init).__name__}.")
        f, support = init.function, self.support
        because = f"this fit has centers of shape {support.shape} and y of shape {self.y.shape}"
        checks.shape(f.centers, "init.function.centers", (None, *support.shape[1:]), because)
        checks.shape(f.coefficients, "init.function.coefficients", (None, *self.shape), because)
        alpha = jnp.asarray(f.coefficients, self.dtype).reshape(len(f.centers), self.outputs)
        if len(alpha) != len(support):
            if checks.known(support, f.centers):
                _, rows = unite(support, np.asarray(f.centers).astype(support.dtype))
            else:
                rows = _nearest(jnp.asarray(support), f.centers)
            alpha = (
                jnp.zeros((len(support), self.outputs), self.dtype).at[rows].add(alpha, mode="drop")
            )
        b = jnp.asarray(init.intercept, self.dtype).reshape(self.outputs)
        return Point(*jax.tree.map(lambda a: jnp.where(jnp.isfinite(a), a, 0), (alpha, b)))

    def solution(self, outcome: Outcome) -> Solution:
        """`outcome` has been through `finish`."""
        point, objective, error, converged, steps, history, state = outcome
        function = Function.unchecked(self.kernel, self.support, point.coefficients)
        return Solution(
            function, point.intercept, objective, converged, steps, error, history, state
        )


def _float_points(x: Any) -> bool:
    """Float features decide the float type alone: scikit-learn's targets are always float64."""
    return hasattr(x, "dtype") and checks.is_float(x)


def _nearest(support: Array, centers: Array) -> Array:
    """The row of `support` that equals each centre, or one past the end."""

    def find(center: Array) -> Array:
        equal = jnp.all((support == center[None]).reshape(len(support), -1), axis=1)
        return jnp.where(equal.any(), jnp.argmax(equal), len(support))

    return jax.lax.map(find, centers)


def tolerance(tol: Any, dtype: Any) -> Any:
    """`tol` as a scalar of the float type; NaN for the default."""
    if tol is None:
        return np.array(np.nan, dtype)
    tol = checks.floats(checks.array(tol, "tol"), dtype)
    checks.shape(tol, "tol", (), "it is a scalar")
    checks.nonnegative(tol, "tol")
    return tol


def step_cap(max_steps: Any) -> Any:
    if checks.known(max_steps):
        return np.array(min(checks.count(max_steps, "max_steps"), 2**31 - 1), np.int32)
    return jnp.asarray(max_steps, jnp.int32)


def finish(outcome: Outcome, valid: Array, shape: tuple[int, ...]) -> Outcome:
    """In the compiled program: predictions get their `shape`, and bad values give NaN."""
    (alpha, b), spoiled = outcome.point, jnp.where(valid, 1, jnp.nan).astype(outcome.error.dtype)
    point = Point((alpha * spoiled).reshape(len(alpha), *shape), (b * spoiled).reshape(shape))
    converged = outcome.converged & valid & jnp.isfinite(alpha).all() & jnp.isfinite(b).all()
    objective, error = outcome.objective * spoiled, outcome.error * spoiled
    return outcome._replace(point=point, objective=objective, error=error, converged=converged)
