"""What every solver is given, and what it gives back."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..linalg import Curvature, System, is_small
from ..linalg.lapack import eigenpairs
from ..pairwise import Embedded, Points, count
from ..tracing import Program

# With default settings a fit is converged when its predictions are this close to the exact
# minimiser's, as a share of their spread; by the size of the float type.
ACCURACY = {4: 2e-3, 8: 1e-6}
_ROUNDING = 100  # A sum below this many eps of its terms is zero.


# A plain dataclass, as every call builds one, and a module is slower to build and to read.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """J[f, b] = Σᵢ weightsᵢ · loss(f(xᵢ) + b, yᵢ) + (reg / 2) ‖f‖², for f with k outputs.

    `loss` takes a prediction of shape (k,) and a row of `y`; `None` is ½‖prediction − y‖².
    `reg` has one entry, or one for each output. With `centers`, f lies in their span.
    """

    kernel: Embedded
    x: Points
    y: Array
    weights: Float[Array, " n"]
    reg: Float[Array, " 1_or_k"]
    centers: Points | None
    loss: Program | None
    outputs: int = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)

    @property
    def footprint(self) -> int:
        return count(self.x) * count(self.x if self.centers is None else self.centers)

    @property
    def coupled(self) -> bool:
        """Whether the loss ties the outputs into one system."""
        return self.loss is not None and self.outputs > 1

    @property
    def small(self) -> bool:
        """Whether its systems on all the rows are solved outright."""
        return is_small(len(self.y) * (self.outputs if self.coupled else 1))

    def losses(self, predictions: Float[Array, "n k"]) -> Float[Array, " n"]:
        """The weighted loss of each row."""
        return self._weighted(jax.vmap(self._loss)(*self._rows(predictions)))

    def slopes(self, predictions: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """Its derivative in the prediction."""
        if self.loss is None:  # It is linear, so that its own derivative needs no predictions.
            return self.weights[:, None] * jnp.subtract(*self._rows(predictions))
        return self._weighted(jax.vmap(jax.grad(self._loss))(*self._rows(predictions)))

    def curvature(self, predictions: Float[Array, "n k"]) -> Curvature:
        """Its second derivative, less any negative part."""
        if self.loss is None:
            return Curvature(self.weights[:, None])
        hessians = self._hessians(predictions)
        if self.outputs == 1:
            return Curvature(jnp.maximum(hessians[:, 0], 0))
        # A softmax's flat direction must be exactly flat: the root of its rounding is not small.
        invariant = self.is_shift_invariant()
        for axis in (1, 2):
            hessians -= jnp.where(invariant, hessians.mean(axis, keepdims=True), 0)
        values, vectors = jax.vmap(eigenpairs)(hessians)
        rounding = self.outputs * jnp.finfo(values.dtype).eps * values[:, -1:]
        return Curvature(jnp.where(values > jnp.abs(rounding), values, 0), vectors)

    def is_shift_invariant(self) -> Array:
        """Whether adding one number to all the outputs changes nothing, as in a softmax."""
        if self.loss is None or self.outputs == 1:
            return jnp.array(False)
        levels = jnp.arange(2, dtype=self.kernel.dtype)
        slopes = jax.vmap(lambda c: self.slopes(jnp.full((len(self.y), self.outputs), c)))(levels)
        rounding = _ROUNDING * jnp.finfo(levels.dtype).eps * jnp.abs(slopes).sum()
        return jnp.abs(slopes.sum(axis=2)).sum() < rounding

    def stiffness(self, predictions: Float[Array, "n k"]) -> Array:
        """A bound on the second derivative of the unweighted loss at these predictions."""
        if self.loss is None:
            return jnp.ones((), self.kernel.dtype)
        bounds = jnp.abs(self._hessians(predictions)).sum(axis=2).max(axis=1)
        return jnp.max(share(bounds, self.weights))

    def with_targets(self, y: Array, weights: Array) -> "Problem":
        """The same loss, for some of the rows."""
        return dataclasses.replace(self, y=y, weights=weights)

    def system(self, curvature: Curvature) -> System:
        return System(self.kernel, self.x, curvature, self.reg, self.intercept)

    def valid(self) -> Array:
        """Whether the values pass the checks that an eager call would have raised on."""
        floats = jax.tree.leaves((self.x, self.y, self.centers, self.weights, self.reg))
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in floats]).all()
        return finite & (self.weights.min() >= 0) & (self.weights.max() > 0) & (self.reg.min() >= 0)

    def _loss(self, prediction: Array, target: Array) -> Array:
        if self.loss is None:
            return jnp.sum((prediction - target) ** 2) / 2
        return self.loss(prediction, target)

    def _hessians(self, predictions: Array) -> Float[Array, "n k k"]:
        hessians = self._weighted(jax.vmap(jax.hessian(self._loss))(*self._rows(predictions)))
        # A loss that is written without care for large predictions can overflow only there.
        return jnp.where(jnp.isfinite(hessians), hessians, 0)

    def _rows(self, predictions: Array) -> tuple[Array, Array]:
        return predictions.astype(self.kernel.dtype), self.y

    def _weighted(self, values: Array) -> Array:
        weights = self.weights.reshape(-1, *(1,) * (values.ndim - 1))
        # A row of weight 0 is absent, even if its loss is infinite.
        return weights * jnp.where((weights > 0) | jnp.isfinite(values), values, 0)


def rows_of(problem: Problem, *_: Any) -> int:
    """The size by which `compiled` tells a small problem."""
    return len(problem.y)


class Point(NamedTuple):
    """A candidate (f, b)."""

    coefficients: Float[Array, "m k"]
    intercept: Float[Array, " k"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """How to run a solver. A `tol` of NaN stands for the default: whatever `ACCURACY` needs."""

    tol: Float[Array, ""]
    max_steps: Array
    key: Array
    start: Point | None
    label: str | None = eqx.field(static=True)  # Of the progress bar, if there is one.


class Outcome(NamedTuple):
    point: Any  # A `Point`; from `descend`, the coefficients alone.
    objective: Array
    error: Array
    converged: Array
    steps: Array
    history: Array | None = None
    state: Any = None  # What `init=` needs to resume.


def relative_gap(gap: Array, objective: Array, at_zero: Array, dtype: Any) -> Array:
    """gap / |J|. An interpolant has J = 0, so J counts as at least the rounding of J[0]."""
    scale = jnp.maximum(jnp.abs(objective), 10 * jnp.finfo(dtype).eps * jnp.abs(at_zero))
    return jnp.where(gap == 0, 0, gap / scale)


def allowance(variance: Array, mean_square: Array, dtype: Any) -> Array:
    """How far off a prediction may be: a share of their spread, or else the targets' rounding."""
    floor = (4 * jnp.finfo(dtype).eps) ** 2 * mean_square
    return jnp.sqrt(ACCURACY[jnp.dtype(dtype).itemsize] ** 2 * jnp.maximum(variance, 0) + floor)


def share(amount: Array, limit: Array) -> Array:
    """amount / limit, where nothing of nothing is 0."""
    return jnp.where(amount == 0, 0, amount / limit)
