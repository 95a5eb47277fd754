"""What a functional is handed in place of f, to learn how it depends on f.

The probe stands for f + t·h at t = 0, with h unknown. By the definition of the gradient,

    d/dt L[f + t·h] = ⟨∇L, h⟩ = Σⱼ wⱼ h(pⱼ) + ρ ⟨f, h⟩,

since L can reach h only through its values at points pⱼ and through ⟨f, h⟩. Then
∇L = Σⱼ wⱼ k(pⱼ, ·) + ρ f, and the weights are ordinary derivatives in those values.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .. import checks
from ..kernels import Kernel
from .centers import pick, same
from .function import Element, Function, at_rows, scalar
from .sites import mark

depth = contextvars.ContextVar("depth", default=0)
"""How many functionals are being traced, one inside another."""


class Readings(NamedTuple):
    """Of a function g: its values at f's centres, and ⟨f, g⟩."""

    values: Any
    inner: Any


class Probe(Element):
    """share · f + rest + nudge · h. It has the interface of a `Function`, without coefficients."""

    f: Function
    of_f: Readings
    moved: Readings  # Of nudge · h.
    share: Array
    nudge: Array
    rest: Function | None
    level: int = eqx.field(static=True)
    cheap: bool = eqx.field(static=True)  # Whether `of_f` is at hand, or costs a pass if used.

    @property
    def kernel(self) -> Kernel:
        return self.f.kernel

    @property
    def centers(self) -> Array:
        return self.f.centers if self.rest is None else (self.f + self.rest).centers

    def __getattr__(self, name: str) -> Any:
        if name in ("coefficients", "require_one"):
            raise TypeError(
                "A functional cannot read f.coefficients, nor pass f to code that does, such as "
                "project or grad: coefficients are not a property of the function, so they have "
                "no gradient in its space. Use f(x), f.at_centers(), inner and the norms."
            )
        raise AttributeError(name)

    def __call__(self, x: ArrayLike) -> Array:
        points, single = self.f.query(x)
        values = self.at(points)
        return values[0] if single else values

    def at_centers(self, rows: Any = None) -> Array:
        centers = self.centers
        if rows is None:
            return self.at(centers)
        if not same(centers, self.f.centers):
            return at_rows(lambda i: self.at(pick(centers, i)), rows, len(centers))

        def values(i: Array) -> Array:
            points = pick(centers, i)
            f = self.of_f.values[i] if self.cheap else self.f.at(points)
            return self._combine(points, f, self.moved.values[i])

        return at_rows(values, rows, len(centers))

    def at(self, points: Any) -> Array:
        return self._combine(points, *self._read(points))

    def inner(self, other: "Function | Probe", inner: Callable[..., Array]) -> Array:
        """⟨self, other⟩, given the inner product of two plain functions."""
        if isinstance(other, Function):
            valid = self.f.compatible(other)
            return valid * jnp.sum(other.coefficients * self.at(other.centers))
        self._require_current()
        other._require_current()
        total = self.share * other.share * self.of_f.inner
        total += other.share * self.moved.inner + self.share * other.moved.inner
        if other.rest is not None:
            total += self.inner(other.rest, inner)
        if self.rest is not None:
            total += dataclasses.replace(other, rest=None).inner(self.rest, inner)
        return total

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Function):
            valid = self.f.compatible(other)
            rest = other if self.rest is None else self.rest + other
            return dataclasses.replace(self, share=self.share * valid, rest=rest)
        if not isinstance(other, Probe):
            return NotImplemented
        self._require_current()
        other._require_current()
        share, nudge = self.share + other.share, self.nudge + other.nudge
        moved = jax.tree.map(jnp.add, self.moved, other.moved)
        total = dataclasses.replace(self, moved=moved, share=share, nudge=nudge)
        return total if other.rest is None else total + other.rest

    def __mul__(self, factor: ArrayLike) -> "Probe":
        c = checks.floats(scalar(factor, "The factor of a function"), self.share.dtype)
        rest = None if self.rest is None else self.rest * c
        moved, share, nudge = jax.tree.map(lambda a: a * c, (self.moved, self.share, self.nudge))
        return dataclasses.replace(self, moved=moved, share=share, nudge=nudge, rest=rest)

    def _read(self, points: Any) -> tuple[Array, Array]:
        """f and nudge · h at `points`."""
        if same(points, self.f.centers):
            return self.of_f.values, self.moved.values
        f, h = mark(points, self.f.at(points))
        return f, nudged(self.nudge, h)

    def _combine(self, points: Any, f: Array, moved: Array) -> Array:
        self._require_current()
        values = self.share * f + moved
        return values if self.rest is None else values + self.rest.at(points)

    def _require_current(self) -> None:
        if self.level != depth.get():
            raise TypeError(
                "The argument of a functional was used outside it, or inside another functional."
            )


@jax.custom_jvp
def nudged(t: Array, h: Array) -> Array:
    """t·h at t = h = 0. It ignores changes of h, so no second derivative of L is asked for."""
    return jax.lax.stop_gradient(h)


@nudged.defjvp
def _nudged_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    t, h = primals
    return jax.lax.stop_gradient(h), tangents[0] * h
