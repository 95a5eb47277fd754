"""The dual problem of `svm` and `svr`, and what its values say about a candidate.

    minimise  ½ αᵀ K α − yᵀ α + ε ‖α‖₁   for  lower ≤ α ≤ upper,  and Σ α = 0 with an intercept.

Its primal is J = ½‖f‖² + Σ upper · (y − f − b − ε)₊ − lower · (f + b − y − ε)₊. The hinge is the
case with ε = 0 and one of each row's bounds at 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

type Vector = Float[Array, " n"]


class Dual(NamedTuple):
    """One column's problem, with an entry for each row. Several stack along a first axis."""

    y: Vector
    lower: Vector
    upper: Vector
    epsilon: Vector

    def slopes(self, alpha: Vector, values: Vector) -> tuple[Vector, Vector]:
        """The derivative in each α from above and from below, where K α = `values`.

        It is infinite across a bound. At the minimum, below ≤ −b ≤ above in every row.
        """
        residual, epsilon = values - self.y, self.epsilon
        above = residual + jnp.where(alpha >= 0, epsilon, -epsilon)
        below = residual + jnp.where(alpha > 0, epsilon, -epsilon)
        return (
            jnp.where(alpha < self.upper, above, jnp.inf),
            jnp.where(alpha > self.lower, below, -jnp.inf),
        )

    def free(self, alpha: Vector) -> Bool[Array, " n"]:
        """The support vectors inside their bounds: they lie on the corner of the loss."""
        return (alpha != 0) & (alpha > self.lower) & (alpha < self.upper)

    def losses(self, predictions: Vector) -> Vector:
        residual = predictions - self.y
        short, over = (jnp.maximum(r - self.epsilon, 0) for r in (-residual, residual))
        return self.upper * short - self.lower * over

    def gaps(self, alpha: Vector, predictions: Vector) -> Vector:
        """Each row's part of the duality gap."""
        paid = alpha * (predictions - self.y) + self.epsilon * jnp.abs(alpha)
        return jnp.maximum(self.losses(predictions) + paid, 0)

    def bound(self, alpha: Vector, squared_norm: Array) -> Array:
        """The dual objective: J is nowhere below it."""
        return jnp.sum(self.y * alpha - self.epsilon * jnp.abs(alpha)) - squared_norm / 2

    def intercept(self, alpha: Vector, above: Vector, below: Vector) -> Array:
        """The mean of what the free rows ask of b; with none, the middle of what the rest allow."""
        free = self.free(alpha)
        mean = jnp.sum(jnp.where(free, above, 0)) / jnp.maximum(free.sum(), 1)
        return -jnp.where(free.any(), mean, (above.min() + below.max()) / 2)

    def feasible(self, alpha: Vector, intercept: bool) -> Vector:
        """`alpha` inside its bounds. For Σ α = 0 the heavier sign shrinks."""
        eps, alpha = jnp.finfo(alpha.dtype).eps, jnp.clip(alpha, self.lower, self.upper)
        if not intercept:
            return alpha
        excess, rounding = alpha.sum(), 4 * eps * jnp.abs(alpha).sum()
        heavy = jnp.where(alpha * jnp.sign(excess) > 0, alpha, 0)
        shrunk = alpha - heavy * jnp.minimum(excess / heavy.sum(), 1)
        return jnp.where(jnp.abs(excess) > rounding, shrunk, alpha)
