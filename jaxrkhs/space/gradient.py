"""Gradients of functionals, as functions. `probe` has the mathematics."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .. import checks
from ..tracing import Program, stage
from . import probe, sites
from .centers import unite
from .function import Function, FunctionalGradient, add_at
from .probe import Probe, Readings


class Slope(NamedTuple):
    """∇L = Σ weights.values k(centers, ·) + weights.inner · f + Σ site_weights k(points, ·)."""

    value: Array
    aux: Any
    weights: Readings
    site_weights: list[Array]
    points: list[Array]


class Functional(eqx.Module):
    """A traced functional: a program of (t, the readings of h, those of f or `None`)."""

    program: Program

    @classmethod
    def trace(cls, functional: Callable[[Any], Any], f: Function, *, cheap: bool) -> "Functional":
        """`functional` returns (value, aux). With `cheap`, the caller supplies f's readings."""
        if not isinstance(f, Function | Probe):
            raise TypeError(f"A functional takes a Function, not {type(f).__name__}.")
        f.require_one()
        dtype = f.coefficients.dtype

        def call(t: Array, of_h: Readings, of_f: Readings | None) -> tuple[Array, Any]:
            if of_f is None:  # One pass serves every term, and is dropped if none uses it.
                values = f.at_centers()
                of_f = Readings(values, jnp.sum(f.coefficients * values))
            level, moved = probe.depth.get(), Readings(*(probe.nudged(t, h) for h in of_h))
            value, aux = functional(
                Probe(f, of_f, moved, jnp.ones((), dtype), t, None, level, cheap)
            )
            if not (eqx.is_array_like(value) and jnp.shape(value) == ()):
                raise ValueError(f"A functional must return a scalar, but this gave {value!r}.")
            return jnp.asarray(value, checks.float_type(f.coefficients, jnp.asarray(value))), aux

        number = jax.ShapeDtypeStruct((), dtype)
        readings = Readings(jax.ShapeDtypeStruct(f.coefficients.shape, dtype), number)
        token = probe.depth.set(probe.depth.get() + 1)
        try:
            return cls(stage(call, number, readings, readings if cheap else None))
        finally:
            probe.depth.reset(token)

    def sites(self) -> list[tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]]:
        return sites.sites(self.program.code.jaxpr)

    def slope(
        self, like: Array, of_f: Readings | None = None, at_sites: Sequence[Array] | None = None
    ) -> Slope:
        """The value and the gradient, at the traced f or at one with the given values."""
        zero = jnp.zeros((), like.dtype)

        def derivative(of_h: Readings, h_at_sites: list[Array]) -> tuple[Array, Any]:
            pairs = zip(at_sites or [None] * len(h_at_sites), h_at_sites, strict=True)
            feeds = [sites.Feed(*pair) for pair in pairs]

            def along(t: Array) -> tuple[Array, Any]:
                (value, aux), points = sites.run(self.program, (t, of_h, of_f), feeds)
                return value, (value, aux, points)

            return jax.grad(along, has_aux=True)(zero)

        h = Readings(jnp.zeros_like(like), zero), [jnp.zeros_like(v) for _, v in self.sites()]
        (own, others), (value, aux, points) = jax.grad(derivative, (0, 1), has_aux=True)(*h)
        return Slope(value, aux, own, others, points)


def flatten(arrays: Sequence[Array], like: Array) -> Array:
    """What the sites hold, one after another, in rows like those of `like`."""
    return jnp.concatenate([a.reshape(-1, *like.shape[1:]) for a in arrays])


@jax.jit
def _slope(functional: Functional, centers: Array, coefficients: Array) -> tuple[Any, ...]:
    value, aux, weights, site_weights, points = functional.slope(coefficients)
    own = weights.values + weights.inner * coefficients
    if not points:
        return value, aux, own, None, None
    return value, aux, own, flatten(points, centers), flatten(site_weights, coefficients)


def value_and_grad(functional: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `grad`, but the result gives `(value, gradient)`, or `((value, aux), gradient)`."""

    @functools.wraps(functional)
    def evaluate(f: Function, *args: Any, **kwargs: Any) -> tuple[Any, Function]:
        def pair(f: Function) -> Any:
            result = functional(f, *args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise ValueError("With has_aux=True a functional must return (value, aux).")
            return result if has_aux else (result, None)

        traced = Functional.trace(pair, f, cheap=False)
        value, aux, coefficients, points, weights = _slope(traced, f.centers, f.coefficients)
        centers = f.centers
        if points is not None:
            checks.finite(points, "The x at which the functional evaluates f")
            centers, rows = unite(centers, points)
            coefficients = add_at(coefficients, weights, rows, len(centers))
        gradient = FunctionalGradient.unchecked(f.kernel, centers, coefficients)
        return ((value, aux) if has_aux else value), gradient

    return evaluate


def grad(functional: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """The functional gradient: the `Function` ∇L with L[f + εg] = L[f] + ε⟨∇L, g⟩ + O(ε²).

    `functional(f, *args)` may use `f(x)`, `f.at_centers(rows)`, `inner`, the norms, arithmetic on
    functions, and any JAX code on the results. The gradient is exact, and costs what the value
    costs. It has f's centres, and the other points at which f was evaluated.

    >>> f = rk.Function(rk.RBF(), [0.0, 1.0], [3.0, 4.0])
    >>> rk.grad(rk.squared_norm)(f).coefficients  # ∇‖f‖² = 2f
    Array([6., 8.], dtype=float32)
    """
    both = value_and_grad(functional, has_aux=has_aux)

    @functools.wraps(functional)
    def evaluate(f: Function, *args: Any, **kwargs: Any) -> Any:
        value, gradient = both(f, *args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return evaluate
