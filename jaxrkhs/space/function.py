"""Functions Σ αᵢ k(centersᵢ, ·) as values."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from .. import checks
from ..kernels import Kernel
from ..pairwise import admit, embed, product
from ..tracing import compiled
from .centers import agreement, pick, unite

_product = compiled(product)


class Element(eqx.Module):
    """A member of the space. Its arithmetic follows from `f + g` and `c * f`."""

    __array_ufunc__: ClassVar[None] = None  # So that `np.float64(2) * f` comes to `__rmul__`.

    @abc.abstractmethod
    def __add__(self, other: Any) -> Any: ...

    @abc.abstractmethod
    def __mul__(self, factor: ArrayLike) -> Self: ...

    def __radd__(self, other: Any) -> Any:
        return self if isinstance(other, int) and other == 0 else self.__add__(other)  # For `sum`.

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, Element) else NotImplemented

    def __neg__(self) -> Self:
        return self * -1.0

    def __rmul__(self, factor: ArrayLike) -> Self:
        return self * factor

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self * (1 / scalar(divisor, "The divisor of a function"))


def scalar(value: Any, name: str) -> Any:
    if isinstance(value, Element):
        raise TypeError("Functions multiply by scalars only. For ⟨f, g⟩ use inner(f, g).")
    value = checks.array(value, name)
    checks.shape(value, name, (), "it is a scalar")
    return value


class Function(Element):
    """f = Σᵢ coefficientsᵢ k(centersᵢ, ·), a pytree.

    `coefficients` is (m,), or (m, k) for k outputs. Functions add, subtract and scale. A sum keeps
    each centre once where it can see their values; under `jit` it can only see that two functions
    hold the very same array.

    >>> f = rk.Function(rk.Linear(), [1.0, 2.0], [3.0, 1.0])
    >>> (2 * f - f)(10.0)
    Array(50., dtype=float32)
    """

    kernel: Kernel
    centers: Shaped[Array, "m ..."]
    coefficients: Float[Array, "m ..."]
    _axes: int = eqx.field(static=True, repr=False)  # Of `centers`, which `vmap` adds one to.

    def __init__(self, kernel: Kernel, centers: ArrayLike, coefficients: ArrayLike):
        alpha = checks.array(coefficients, "coefficients")
        dtype, points = admit(kernel, alpha, centers=centers)
        alpha = checks.floats(checks.columns(alpha, "coefficients", points, "centers"), dtype)
        checks.finite(alpha, "coefficients")
        self.kernel, self._axes = kernel, points.ndim
        self.centers, self.coefficients = checks.on_device(points), checks.on_device(alpha)

    @classmethod
    def unchecked(cls, kernel: Kernel, centers: Any, coefficients: Array) -> Self:
        """The function of these parts, which are known to fit together, and may be NaN."""
        self = object.__new__(cls)
        centers = checks.on_device(centers)
        parts = {"kernel": kernel, "centers": centers, "coefficients": coefficients}
        for name, part in (parts | {"_axes": centers.ndim}).items():
            object.__setattr__(self, name, part)
        return self

    def __call__(self, x: ArrayLike) -> Float[Array, "..."]:
        """f at one point, shaped like one centre, or at a batch. Time n·m, memory n + m."""
        points, single = self.query(x)
        values = self.at(points)
        return values[0] if single else values

    def at_centers(self, rows: Any = None) -> Float[Array, "..."]:
        """f at its own centres, or at `centers[rows]`. A gradient through it adds no centres."""
        self.require_one()
        if rows is None:
            return self.at(self.centers)
        return at_rows(lambda i: self.at(pick(self.centers, i)), rows, len(self.centers))

    def query(self, x: ArrayLike) -> tuple[Any, bool]:
        """`x` as a checked batch, and whether it was a single point."""
        self.require_one()
        if isinstance(x, float) and self.coefficients.dtype != jax.dtypes.canonicalize_dtype(float):
            x = np.asarray(x, self.coefficients.dtype)
        points, point = checks.array(x, "x"), self.centers.shape[1:]
        single = points.shape == point
        if not single:
            checks.shape(points, "x", (None, *point), f"centers has shape {self.centers.shape}")
        return admit(self.kernel, self.coefficients, x=points[None] if single else points)[
            1
        ], single

    def at(self, points: Any) -> Float[Array, "n ..."]:
        """f at a batch that needs no check."""
        dtype = checks.float_type(points, self.coefficients)
        if points is self.centers:
            return _product(*embed(self.kernel, dtype, points), None, self.coefficients)
        return _product(*embed(self.kernel, dtype, points, self.centers), self.coefficients)

    def require_one(self) -> None:
        if self.centers.ndim != self._axes:
            raise ValueError(
                f"This is a batch of functions from vmap, with centers of shape "
                f"{self.centers.shape} and coefficients of shape {self.coefficients.shape}. "
                "Use it inside jax.vmap, or pick one with jax.tree.map(lambda a: a[i], …)."
            )

    def compatible(self, other: "Function") -> Any:
        """1, or NaN if only traced values tell the two spaces apart. Other mismatches raise."""
        self.require_one()
        other.require_one()
        for name in ("centers", "coefficients"):
            mine, theirs = getattr(self, name), getattr(other, name)
            because = f"the other function's have shape {mine.shape}"
            checks.shape(theirs, name, (None, *mine.shape[1:]), because)
        return agreement(self.kernel, other.kernel)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Function):
            return NotImplemented
        valid = self.compatible(other)
        centers, rows = unite(self.centers, other.centers)
        total = add_at(self.coefficients, other.coefficients, rows, len(centers), valid)
        kind = type(self) if type(other) is type(self) else Function
        return kind.unchecked(self.kernel, centers, total)

    def __mul__(self, factor: ArrayLike) -> Self:
        factor = checks.floats(scalar(factor, "The factor of a function"), self.coefficients.dtype)
        return self.unchecked(self.kernel, self.centers, self.coefficients * factor)


class FunctionalGradient(Function):
    """The `Function` that `grad` returns: a direction in the space, not a tree of updates.

    Its own type makes `optax.apply_updates(f, gradient)` fail, which would add to the centres and
    the kernel too. Write `f - eta * gradient`, or use `step`.
    """


# Gathered, as JAX 0.10 miscompiles an update of a padded array whose shards are uneven.
@compiled(static_argnums=3, gather=lambda base, more, rows, *_: rows is not None)
def add_at(base: Array, more: Array, rows: Array | None, m: int, factor: Any = 1.0) -> Array:
    """`base`, padded to m rows, plus `more` at `rows`; `None` is all rows in order."""
    if rows is None:
        return (base + more) * factor
    padding = jnp.zeros((m - len(base), *base.shape[1:]), more.dtype)
    return jnp.concatenate([base, padding]).at[rows].add(more) * factor


def at_rows(values: Any, rows: Any, m: int) -> Array:
    """`values(indices)`, for any way to pick among m rows. An index out of range is not clipped."""
    if isinstance(rows, slice):
        rows = np.arange(m)[rows]
    rows = checks.array(rows, "rows")
    if rows.dtype == bool:
        checks.shape(rows, "rows", (m,), f"there are {m} centres")
        rows = np.flatnonzero(rows)
    if checks.is_float(rows) and rows.size:
        raise ValueError(f"rows must be integers, but its type is {rows.dtype}.")
    if checks.known(rows) and np.any((np.asarray(rows) < -m) | (np.asarray(rows) >= m)):
        raise ValueError(f"rows must index {m} centres, but is {np.asarray(rows)}.")
    flat = jnp.ravel(rows).astype(int)
    found = values(flat)
    inside = ((flat >= -m) & (flat < m)).reshape(-1, *(1,) * (found.ndim - 1))
    return jnp.where(inside, found, jnp.nan).reshape(*rows.shape, *found.shape[1:])


def representer(kernel: Kernel, point: ArrayLike) -> Function:
    """k(point, ·): the function with ⟨f, k(point, ·)⟩ = f(point) for every f.

    >>> rk.representer(rk.RBF(), 0.0)(1.0)
    Array(0.60653067, dtype=float32)
    """
    return mean_embedding(kernel, checks.array(point, "point")[None])


def mean_embedding(kernel: Kernel, x: ArrayLike, weights: ArrayLike | None = None) -> Function:
    """Σ wᵢ k(xᵢ, ·) / Σ wᵢ: the function whose inner product with f is the mean of f on `x`.

    >>> rk.mean_embedding(rk.Linear(), [1.0, 3.0])(1.0)
    Array(2., dtype=float32)
    """
    dtype, points = admit(kernel, x=x)
    if len(points) == 0:
        raise ValueError(f"x has shape {points.shape}: a mean needs a row.")
    mass = jnp.asarray(checks.weights(weights, points, dtype))
    return Function.unchecked(kernel, points, jnp.where(mass < 0, jnp.nan, mass) / mass.sum())
