"""The one loop behind every iterative method."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .progress import report


class State(Protocol):
    """What a method carries from step to step. It sets `done` itself, at its cap too."""

    @property
    def steps(self) -> Array: ...
    @property
    def error(self) -> Array: ...
    @property
    def done(self) -> Array: ...


def like(new: Any, old: Any) -> Any:
    """`new` in the types of `old`, as a loop needs its state."""
    return jax.tree.map(lambda a, b: jnp.asarray(a, jnp.result_type(b)), new, old)


def select(condition: Array, new: Any, old: Any) -> Any:
    """The state `new` if the condition holds, and else `old`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), like(new, old), old)


def iterate[S: State](
    step: Callable[[S], S],
    state: S,
    max_steps: Any,
    label: str | None = None,
    *,
    reversible: int | None = None,
) -> S:
    """Apply `step` until the state is done, on a progress bar if there is a `label`.

    With `reversible`, a bound on the number of calls, `jax.grad` can go back through the loop. It
    then keeps one state for each call.
    """

    def advance(carry: tuple[S, Array]) -> tuple[S, Array]:
        new = like(step(carry[0]), carry[0])
        stop = new.done
        if label is not None:
            stop |= report(label, new.steps, max_steps, new.done, error=jnp.max(new.error))
        return new, stop

    state = jax.tree.map(jnp.asarray, state)
    if reversible is None:
        return lax.while_loop(lambda carry: ~carry[1], advance, (state, state.done))[0]

    @jax.checkpoint
    def maybe(carry: tuple[S, Array], _: None) -> tuple[tuple[S, Array], None]:
        return lax.cond(carry[1], lambda same: same, advance, carry), None

    return lax.scan(maybe, (state, state.done), length=reversible)[0][0]
