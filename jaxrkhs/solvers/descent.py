"""Functional gradient descent, f ← f − η∇L, for a functional of f's values at its centres.

A function travels as its coefficients α and its values K α. The gradient's coefficients follow
from those with no further pass over K, so a step costs one pass, however many terms L has.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from ..iteration import iterate, select
from .line_search import line_search

_SETTLED = 0.7  # At this power of eps, an error is near rounding.
_LEAST_GAIN = 0.7  # A restart that gains less has met rounding.


class Vector(NamedTuple):
    """A function on fixed centres: its coefficients, and its values there."""

    coefficients: Array
    values: Array

    def plus(self, t: Any, other: "Vector") -> "Vector":
        return Vector(self.coefficients + t * other.coefficients, self.values + t * other.values)


type Gradient = Callable[[Vector], tuple[Array, Array]]
"""f ↦ L[f] and the coefficients of ∇L."""


def update(
    optimizer: Callable[..., Any], coefficients: Any, gradient: Any, state: Any, value: Array
) -> tuple[Any, Any]:
    """One optax update on coefficients. For `optax.sgd(η)` it is f ← f − η∇L."""
    updates, state = optimizer(gradient, state, coefficients, value)
    return optax.apply_updates(coefficients, updates), state


def as_update(optimizer: Any) -> Callable[..., Any]:
    """An optax optimizer as the function that `update` takes."""
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must come from optax, such as optax.sgd(0.1), not {optimizer!r}."
        )

    def apply(gradient: Any, state: Any, coefficients: Any, value: Array) -> Any:
        try:
            extended = optax.with_extra_args_support(optimizer)
            return extended.update(gradient, state, coefficients, value=value)
        except TypeError as error:
            if "value_fn" not in str(error):
                raise
            raise TypeError(
                "optax's L-BFGS and line searches measure slopes in the Euclidean inner product, "
                "which is wrong for a functional gradient. descend with no optimizer searches in "
                "the right one, and so does Newton()."
            ) from None

    return apply


class Run(NamedTuple):
    """The state of a descent."""

    f: Vector
    value: Array
    gradient: Array
    memory: Any
    history: Array
    steps: Array
    error: Array
    done: Array


def length(coefficients: Array, values: Array) -> Array:
    """‖g‖, in a unit in which its square cannot overflow."""
    unit = jnp.max(jnp.abs(coefficients), initial=jnp.finfo(values.dtype).tiny)
    return lax.stop_gradient(
        unit * jnp.sqrt(jnp.abs(jnp.sum(coefficients / unit * (values / unit))))
    )


class Descender(NamedTuple):
    """What both kinds of descent share. `scale` is the norm that `error` is relative to."""

    gradient: Gradient
    times_kernel: Callable[[Array], Array]
    scale: Array
    tol: Any
    max_steps: int
    label: str | None = None
    reversible: bool = False

    def start(self, f: Vector, memory: Any) -> Run:
        value, gradient = self.gradient(f)
        history = jnp.full(self.max_steps + 1, jnp.nan, value.dtype).at[0].set(value)
        error, done = jnp.ones_like(value), jnp.array(False)
        return Run(f, value, gradient, memory, history, jnp.int32(0), error, done)

    def relative(self, gradient: Array, values: Array) -> Array:
        size = length(gradient, values)
        return jnp.where(size == 0, 0, size / self.scale)

    def moved(self, run: Run, f: Vector, memory: Any) -> Run:
        value, gradient = self.gradient(f)
        history = run.history.at[run.steps + 1].set(value, mode="drop")
        return Run(f, value, gradient, memory, history, run.steps + 1, run.error, run.done)

    def loop(self, step: Callable[[Run], Run], run: Run, calls: int) -> Run:
        reversible = calls if self.reversible else None
        return iterate(step, run, self.max_steps, self.label, reversible=reversible)

    def with_optimizer(self, f: Vector, optimizer: Any, state: Any, watch: bool) -> Run:
        """Steps of an optax optimizer. Unless told to `watch` the error, it takes them all."""

        def step(run: Run) -> Run:
            alpha, state = update(
                optimizer, run.f.coefficients, run.gradient, run.memory, run.value
            )
            if not watch:
                run = self.moved(run, Vector(alpha, self.times_kernel(alpha)), state)
                return run._replace(done=run.steps >= self.max_steps)
            # The pass for the next function also gives the norm of this one's gradient.
            both = self.times_kernel(jnp.stack([alpha, run.gradient], axis=-1))
            run = run._replace(error=self.relative(run.gradient, both[..., 1]))
            done = ~(run.error > self.tol) | jnp.isinf(run.error) | (run.steps >= self.max_steps)
            new = self.moved(run, Vector(alpha, both[..., 0]), state)
            return select(done, run, new)._replace(done=done)

        run = self.start(f, state)
        if watch:
            return self.loop(step, run, self.max_steps + 1)
        run = self.loop(step, run, self.max_steps) if self.max_steps else run
        return run._replace(error=self.relative(run.gradient, self.times_kernel(run.gradient)))

    def lowest(self, run: Run, way: Vector, last: Array) -> Array:
        """The t at which L[f + t · way] stops falling. The `last` one may serve as a guess."""

        def along(t: Array) -> tuple[Array, Array]:
            value, g = self.gradient(run.f.plus(t, way))
            return value, jnp.sum(g * way.values)

        def bend(t: Array) -> tuple[Array, Array, Array]:
            (value, slope), (_, curvature) = jax.jvp(along, (t,), (jnp.ones_like(t),))
            return value, slope, lax.stop_gradient(curvature)

        first = jnp.sum(run.gradient * way.values)
        level, _, curvature = bend(jnp.zeros_like(first))
        fallback = jnp.where(last > 0, last, 1 / _nonzero(length(*way)))
        guess = jnp.where((curvature > 0) & jnp.isfinite(curvature), -first / curvature, fallback)
        t = lax.stop_gradient(line_search(along, level, first, guess, level.dtype))
        if not self.reversible:
            return t
        # The search has no derivative. The root that it finds has, as one step of Newton's method.
        _, slope, curvature = bend(t)
        usable = (curvature > 0) & (t > 0) & jnp.isfinite(curvature)
        moved = jnp.where(usable, slope - lax.stop_gradient(slope), 0)
        return t - moved / jnp.where(usable, curvature, 1)

    def conjugate(self, f: Vector) -> Run:
        """Nonlinear conjugate gradients in the inner product of the space, with line searches.

        Along a direction whose values are known a search costs no pass. The values of f drift as
        steps add up, so they are recomputed before the run may end.
        """

        def step(run: Run) -> Run:
            was: _Search = run.memory
            image = self.times_kernel(jnp.where(was.refresh, run.f.coefficients, run.gradient))

            def refreshed() -> Run:
                f = run.f._replace(values=image)
                value, gradient = self.gradient(f)
                memory = was._replace(last=zero, stale=no, refresh=no)
                history = run.history.at[run.steps].set(value)
                return Run(f, value, gradient, memory, history, run.steps, run.error, run.done)

            def stepped() -> Run:
                error = self.relative(run.gradient, image)
                settled = was.settled | (error <= jnp.finfo(image.dtype).eps ** _SETTLED)

                def held(tree: Any) -> Any:
                    """Steps among rounding errors would add only noise to a derivative."""
                    return select(settled, lax.stop_gradient(tree), tree)

                unit = _nonzero(self.scale)
                g, last, direction = held((Vector(run.gradient / unit, image / unit), *was[:2]))
                # Polak and Ribière's turn, and none at all where it would not lead downhill.
                before = jnp.sum(last.coefficients * last.values)
                turn = jnp.sum((g.coefficients - last.coefficients) * g.values) / _nonzero(before)
                turn = jnp.where(before > 0, jnp.maximum(turn, 0), 0)
                along = turn * jnp.sum(g.coefficients * direction.values)
                turn = jnp.where(along < 0.9 * jnp.sum(g.coefficients * g.values), turn, 0)
                way = Vector(-g.coefficients, -g.values).plus(turn, direction)
                size = held(self.lowest(run, way, was.size))

                reached = error <= jnp.where(was.stale, 0.5, 1) * self.tol
                stuck = (size == 0) | (~was.stale & (error > _LEAST_GAIN * was.best))
                over = (self.tol > 0) & (reached | stuck) | ~jnp.isfinite(error)
                over |= run.steps >= self.max_steps
                best = jnp.where(was.stale | (run.steps == 0), was.best, error)
                memory = _Search(
                    g, way, jnp.where(size > 0, size, was.size), best, ~no, no, settled
                )
                new = self.moved(run, run.f.plus(size, way), memory)
                kept = run._replace(memory=was._replace(refresh=~no))
                return select(over, kept, new)._replace(error=error, done=over & ~was.stale)

            return lax.cond(was.refresh, refreshed, stepped)

        zero, one, no = (
            jax.tree.map(jnp.zeros_like, f),
            jnp.ones((), f.values.dtype),
            jnp.array(False),
        )
        memory = _Search(zero, zero, 0 * one, jnp.inf * one, no, no, no)
        return self.loop(step, self.start(f, memory), self.max_steps + 3)


class _Search(NamedTuple):
    """What conjugate gradients remember."""

    last: Vector  # The last gradient,
    direction: Vector  # the last direction,
    size: Array  # and the step along it.
    best: Array  # The error at the last restart.
    stale: Array  # Whether the values of f have drifted since they were computed.
    refresh: Array  # Whether the next pass computes them again.
    settled: Array  # Whether the error has been near rounding.


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
