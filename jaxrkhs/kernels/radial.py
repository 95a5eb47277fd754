"""Kernels that are a profile of the scaled distance r = ‖(x − z) / lengthscale‖."""

import abc
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from .base import Kernel, float_pair, hold, release
from .parameters import parameter, per_feature

_per_feature = functools.partial(parameter, name="lengthscale", scalar=False)


class Radial(Kernel):
    """k(x, z) = profile(r²). A subclass defines `profile`, and inherits every fast path.

    Its further fields follow `lengthscale`, so they need a default, or an `__init__`.

    >>> class Cauchy(rk.Radial):
    ...     def profile(self, r2):
    ...         return 1 / (1 + r2)
    >>> Cauchy(lengthscale=2.0)(0.0, 2.0)
    Array(0.5, dtype=float32)
    """

    lengthscale: Float[Array, "..."] = eqx.field(default=1.0, converter=_per_feature)
    positive = ("lengthscale",)

    @abc.abstractmethod
    def profile(self, r2: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The kernel's value at the squared scaled distance `r2`, entry by entry."""

    def guarded_profile(self, r2: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """`profile`, safe at r² = 0 and just below, where rounding can put it."""
        return _guarded(hold(self), r2)

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        x, z = float_pair(x, z)
        scaled = (x - z).ravel() / per_feature(self.lengthscale, "lengthscale", x)
        return checks.cast(self, x.dtype).guarded_profile(jnp.sum(scaled * scaled))


@jax.custom_jvp
def _guarded(kernel: Radial, r2: Array) -> Array:
    return release(kernel).profile(jnp.maximum(r2, 0))


@_guarded.defjvp
def _guarded_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # A profile that takes a square root has an infinite slope at 0, where r² has none. Their
    # product has a limit, which a point just beside 0 gives.
    kernel, r2 = primals
    eps = jnp.finfo(r2.dtype).eps
    beside = r2 + lax.stop_gradient(jnp.where(r2 <= eps**2, eps - r2, 0))
    _, across = jax.jvp(release(kernel).profile, (beside,), tangents[1:])
    # In the parameters, a point only just off 0 keeps 0 · log 0 away and changes nothing else.
    close = jnp.maximum(r2, jnp.finfo(r2.dtype).tiny)
    _, along = jax.jvp(lambda own: release(own).profile(close), (kernel,), tangents[:1])
    return _guarded(kernel, r2), across + along


class _Safe(Radial):
    """A radial kernel whose profile needs no guard."""

    def guarded_profile(self, r2: Array) -> Array:
        return self.profile(r2)


class RBF(_Safe):
    """k(x, z) = exp(−r²/2), the Gaussian kernel. scikit-learn's gamma is 1 / (2 lengthscale²)."""

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)


class RationalQuadratic(_Safe):
    """k(x, z) = (1 + r² / (2 alpha))^(−alpha): a mixture of RBF kernels of all lengthscales."""

    alpha: Float[Array, ""] = eqx.field(default=1.0)
    positive = ("lengthscale", "alpha")

    def __init__(self, alpha: ArrayLike = 1.0, lengthscale: ArrayLike = 1.0):
        self.alpha = parameter(alpha, "alpha")
        self.lengthscale = lengthscale  # pyright: ignore[reportAttributeAccessIssue]

    def profile(self, r2: Array) -> Array:
        alpha = jnp.abs(self.alpha)
        return jnp.exp(-alpha * jnp.log1p(_clamped(r2 * (0.5 / alpha))))


class Matern(_Safe):
    """The Matérn kernel of half-integer smoothness `nu`.

    0.5 is exp(−r), 1.5 is (1 + √3 r) exp(−√3 r), and `RBF` is the limit of large `nu`.
    """

    nu: float = eqx.field(static=True, default=1.5)

    def __init__(self, nu: float, lengthscale: ArrayLike = 1.0):
        if not (checks.known(nu) and nu > 0 and nu % 1 == 0.5):
            raise ValueError(f"nu must be a static half-integer (0.5, 1.5, …), not {nu!r}.")
        self.nu = float(nu)
        self.lengthscale = lengthscale  # pyright: ignore[reportAttributeAccessIssue]

    def profile(self, r2: Array) -> Array:
        return _matern(int(self.nu), 2 * self.nu * r2)


@jax.custom_jvp
def _clamped(s: Array) -> Array:
    """`s` without the negative values that rounding gives, and with its derivative untouched."""
    return jnp.maximum(s, 0)


_clamped.defjvp(lambda primals, tangents: (_clamped(*primals), tangents[0]))

_FAR = 1e8  # Every Matérn kernel is 0 from this t² on; the cap keeps ∞ · 0 out.
_HIGH_ORDER = 50  # Above it the kernel is still visible where exp(−t) underflows in float32.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _matern(order: int, s: Array) -> Array:
    """mₚ(t) for ν = p + ½ and s = t², by mₚ₊₁ = mₚ + t² mₚ₋₁ / (4p² − 1)."""
    s = jnp.minimum(jnp.maximum(s, 0), _FAR)
    t = jnp.sqrt(s)
    decay = jnp.exp(-t / 2 if order > _HIGH_ORDER else -t)
    if order == 0:
        return decay
    lower, value = decay, (1 + t) * decay
    for p in range(1, order):
        lower, value = value, value + s * lower * (1 / (4 * p * p - 1))
    return value * decay if order > _HIGH_ORDER else value


@_matern.defjvp
def _matern_jvp(order: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # dmₚ/ds = −mₚ₋₁ / (4p − 2), with no root to divide by, so the p derivatives that exist at
    # x = z come out exactly. Only m₀ has a cusp, which gets slope 0.
    (s,), (ds,) = primals, tangents
    if order > 0:
        slope = _matern(order - 1, s) * (-1 / (4 * order - 2))
    else:
        cusp = s <= jnp.finfo(s.dtype).eps ** 2
        beside = jnp.where(cusp, 1, s)
        slope = jnp.where(cusp, 0, -0.5 * _matern(0, beside) * lax.rsqrt(beside))
    return _matern(order, s), slope * ds


class Periodic(Kernel):
    """k(x, z) = exp(−2 Σₐ sin²(π (xₐ − zₐ) / period) / lengthscale²).

    It is the RBF kernel after each feature is wound on a circle. Both parameters are a scalar or
    one per feature.
    """

    period: Float[Array, "..."]
    lengthscale: Float[Array, "..."]
    positive = ("period", "lengthscale")

    def __init__(self, period: ArrayLike = 1.0, lengthscale: ArrayLike = 1.0):
        self.period = parameter(period, "period", scalar=False)
        self.lengthscale = _per_feature(lengthscale)

    def wind(self, point: Array) -> Array:
        """The point on the circles, in units of the lengthscale."""
        period = per_feature(self.period, "period", point)
        lengthscale = per_feature(self.lengthscale, "lengthscale", point)
        turns = jnp.fmod(point.ravel(), period) / period  # The remainder is exact at any size.
        angle = 2 * jnp.pi * (turns - jnp.round(turns))
        return jnp.concatenate([jnp.cos(angle) / lengthscale, jnp.sin(angle) / lengthscale])

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        x, z = float_pair(x, z)
        return RBF()(self.wind(x), self.wind(z))
