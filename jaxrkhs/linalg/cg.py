"""Preconditioned conjugate gradients, which end on a residual that was recomputed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..iteration import iterate

type Vectors = Float[Array, "n k"]

# A restart that does not bring the true residual down by this factor has met rounding.
_LEAST_GAIN = 0.7


class Iterate(NamedTuple):
    """`residual` is rhs − A · solution. `excess` is what `judge` made of it."""

    solution: Vectors
    residual: Vectors
    excess: Float[Array, " k"]


class _State(NamedTuple):
    current: Iterate
    best: Iterate  # Among those whose residual was recomputed.
    direction: Vectors
    preconditioned: Vectors
    energy: Array
    verifying: Array
    broke: Array
    steps: Array
    error: Array
    done: Array


def conjugate_gradients(
    apply: Callable[[Vectors, Array], Vectors],
    precondition: Callable[[Vectors], Vectors],
    rhs: Vectors,
    judge: Callable[[Vectors, Vectors, Vectors], tuple[Array, Array]],
    max_steps: Any,
    *,
    start: Vectors | None = None,
    coupled: bool = False,
    verify: Any = True,
    label: str | None = None,
) -> tuple[Iterate, Array, Array]:
    """Solve A · solution = rhs. Returns the best iterate, the steps, and whether it broke down.

    The columns are separate systems that share each pass, unless they are `coupled` into one.
    `judge(solution, residual, preconditioned residual)` gives for each an excess, which is at
    most 1 once it is solved, and an error to show on the progress bar `label`.

    The residual that the steps carry along drifts from the true one. So when it says "solved",
    one pass `apply(solution, True)` recomputes it, and the steps restart from there if need be.
    Without `verify`, the carried residual is trusted.
    """
    verify = jnp.asarray(verify)

    def dot(a: Vectors, b: Vectors) -> Array:
        return jnp.sum(a * b, axis=None if coupled else 0).reshape(1, -1)

    def ratio(a: Array, b: Array, wanted: Array) -> Array:
        return jnp.where(wanted, a / jnp.where(wanted, b, 1), 0)

    def step(state: _State) -> _State:
        # Steps, verifications and the start share one body: a pass over K compiles slowly.
        (solution, residual, excess), verifying = state.current, state.verifying
        vector = jnp.where(verifying, solution, state.direction)
        image = jax.lax.cond(
            jnp.any(vector != 0), apply, lambda v, _: jnp.zeros_like(v), vector, verifying
        )
        bend = dot(state.direction, image)
        wanted = ~verifying & (excess[None] > 0.5)
        moving = wanted & (bend > 0) & (state.energy > 0)
        length = ratio(state.energy, bend, moving)
        solution = solution + length * state.direction
        residual = jnp.where(verifying, rhs - image, residual - length * image)

        preconditioned = precondition(residual)
        energy = dot(residual, preconditioned)
        # Polak and Ribière's form, which forgives a preconditioner its rounding.
        turn = ratio(energy - dot(residual, state.preconditioned), state.energy, moving)
        direction = preconditioned + jnp.maximum(turn, 0) * state.direction

        excess, error = judge(solution, residual, preconditioned)
        current, steps = Iterate(solution, residual, excess), state.steps + ~verifying
        better = verifying & ~(excess >= state.best.excess)
        better &= (excess == excess) | jnp.isinf(state.best.excess)
        best = jax.tree.map(lambda a, b: _by_column(better | ~verify, a, b), current, state.best)
        broke = state.broke | jnp.any(wanted & ~moving)
        # The steps go a little further than asked, to leave room for the drift.
        finished = ~jnp.any((excess > 0.9) & moving[0]) | (steps >= max_steps)
        gaining = (excess > 1) & (excess < _LEAST_GAIN * state.best.excess)
        ended = ~jnp.any(gaining) | (steps >= max_steps)
        done = jnp.where(verifying, ended, finished & ~verify)
        return _State(
            current, best, direction, preconditioned, energy,
            ~verifying & finished, broke, steps, jnp.max(error), done,
        )  # fmt: skip

    zeros, systems = jnp.zeros_like(rhs), 1 if coupled else rhs.shape[1]
    first = Iterate(zeros if start is None else start, rhs, jnp.full(systems, jnp.inf, rhs.dtype))
    state = _State(
        first, first, zeros, zeros, dot(zeros, zeros),
        *map(jnp.asarray, (True, False, jnp.int32(0), first.excess[0], False)),
    )  # fmt: skip
    state = iterate(step, state, max_steps, label)
    return state.best, state.steps, state.broke


def _by_column(mask: Array, new: Array, old: Array) -> Array:
    return jnp.where(mask.reshape((1,) * (new.ndim - 1) + mask.shape), new, old)
