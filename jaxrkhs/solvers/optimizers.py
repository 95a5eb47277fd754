"""What turns `Descent`'s directions into steps: an optax optimizer, or its own momentum.

Both keep their state as a list of plain arrays, which can be saved with no template.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .. import checks
from ..tracing import Program, stage
from .descent import as_update, update

_PROMISE = 3  # Momentum is reviewed when the gradient should have shrunk by e to this power.


class Pace(NamedTuple):
    damping: Array  # The share of the full step that has proved safe.
    rate: Array  # The share of the error that a full plain step removes in the slowest direction.
    size: Array  # The least square of the gradient so far.
    batches: int


class Optimizer(NamedTuple):
    """An optax optimizer, traced."""

    init: Program
    apply: Program

    def step(
        self, coefficients: Array, direction: Array, state: Any, value: Array, pace: Pace
    ) -> tuple[Array, Any]:
        moved, state = update(self.apply, coefficients, direction, state, value)
        damped = coefficients + pace.damping * (moved - coefficients)
        return jnp.where(pace.damping == 1, moved, damped), state


class Momentum:
    """Nesterov's three sequences, as they are tuned for steps on one of several batches.

    The best momentum depends on the slowest direction, and a loss that is soft in places makes
    that slower than `rate` says. So where the gradient falls behind its promise, momentum grows.

    Steps in such a direction fall below the rounding of the coefficients long before it is solved.
    So the sequence ahead is kept as its lead over them, and what a step loses joins the next.
    """

    def init(self, coefficients: Array) -> list[Array]:
        one, zeros = jnp.ones((), coefficients.dtype), jnp.zeros_like(coefficients)
        return [zeros, zeros, jnp.int32(0), one, 0 * one, jnp.inf * one]

    def step(
        self, coefficients: Array, direction: Array, state: Any, value: Array, pace: Pace
    ) -> tuple[Array, Any]:
        def apply(direction: Array, state: Any, here: Array, _: Array) -> tuple[Array, Any]:
            (lead, lost, steps, trust, promised, mark), batches = state, pace.batches
            least = jnp.sqrt(jnp.minimum(trust * pace.damping * pace.rate * batches, 1)) / batches
            # The share of the momentum that a step forgets: all at first, and then less and less.
            friction = jnp.maximum(least, 2 / (steps + 2 * batches))[None].astype(here.dtype)
            direction = pace.damping * direction
            lead -= friction * lead + direction / (friction * batches)

            promised += friction.min()
            due = promised >= _PROMISE
            trust /= jnp.where(due & (pace.size > mark * jnp.exp(-promised)), 4, 1)
            promised, mark = jnp.where(due, 0, promised), jnp.where(due, pace.size, mark)
            updates = (friction * lead - direction) / (1 + friction)
            owed = updates + lost
            taken = (here + owed) - here
            return taken, [lead - updates, owed - taken, steps + 1, trust, promised, mark]

        return update(apply, coefficients, direction, state, value)


def staged(optimizer: Any, shape: tuple[int, ...], dtype: Any) -> Optimizer:
    """`optimizer`, for coefficients of this shape and type."""
    function, like = as_update(optimizer), jax.ShapeDtypeStruct(shape, dtype)
    kinds, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, like))
    keys = [jnp.issubdtype(kind.dtype, jax.dtypes.prng_key) for kind in kinds]

    def plain(state: Any) -> list[Array]:
        pairs = zip(jax.tree.leaves(state), keys, strict=True)
        return checks.cast([jax.random.key_data(a) if key else a for a, key in pairs], dtype)

    def apply(direction: Array, state: list[Array], coefficients: Array, value: Array) -> Any:
        pairs = zip(state, keys, strict=True)
        leaves = [jax.random.wrap_key_data(a) if key else a for a, key in pairs]
        updates, new = function(direction, structure.unflatten(leaves), coefficients, value)
        return updates, plain(new)

    def init(coefficients: Array) -> list[Array]:
        return plain(optimizer.init(coefficients))

    state = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in jax.eval_shape(init, like)]
    value = jax.ShapeDtypeStruct((), dtype)
    return Optimizer(stage(init, like), stage(apply, like, state, like, value))
