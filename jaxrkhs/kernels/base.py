"""What a kernel is, and how kernels combine."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from .. import checks
from .parameters import Parameterised, parameter


class Kernel(Parameterised):
    """A symmetric, positive definite function k(x, z) of two points.

    A subclass defines `__call__(x, z)` for two single points, or `pairwise(x, z)` for two batches.
    Its array fields are its parameters. `block_size` caps how many points `pairwise` gets a side,
    and `positive` names the fields that `unconstrain` turns into logarithms.

    >>> class Brownian(rk.Kernel):
    ...     def __call__(self, x, z):
    ...         return jnp.minimum(x, z)
    >>> rk.gram(Brownian() + rk.Constant(1.0), jnp.array([1.0, 2.0]))
    Array([[2., 2.],
           [2., 3.]], dtype=float32)
    """

    block_size: ClassVar[int | None] = None
    __array_ufunc__: ClassVar[None] = None  # So that `np.float64(2) * kernel` comes to `__rmul__`.

    def __check_init__(self) -> None:
        if type(self).__call__ is Kernel.__call__ and type(self).pairwise is Kernel.pairwise:
            raise TypeError(f"{type(self).__name__} must define __call__(x, z) or pairwise(x, z).")

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        """k(x, z) for two single points."""
        return self.pairwise(jnp.asarray(x)[None], jnp.asarray(z)[None])[0, 0]

    def pairwise(self, x: Shaped[Array, "n ..."], z: Shaped[Array, "m ..."]) -> Float[Array, "n m"]:
        """k(xᵢ, zⱼ) for one tile of points. For whole data sets use `gram` or `matvec`."""
        return jax.vmap(lambda one: jax.vmap(lambda other: self(one, other))(z))(x)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For `sum`.

    def __mul__(self, other: "Kernel | ArrayLike") -> "Kernel":
        return Product(self, other) if isinstance(other, Kernel) else Scaled(self, other)

    def __rmul__(self, other: ArrayLike) -> "Kernel":
        return Scaled(self, other)


def float_pair(x: Any, z: Any) -> tuple[Array, Array]:
    """Two single points as JAX arrays of one shape and float type."""
    x, z = checks.array(x, "x"), checks.array(z, "z")
    checks.shape(z, "z", x.shape, f"x has shape {x.shape}")
    dtype = checks.float_type(x, z)
    return jnp.asarray(x, dtype), jnp.asarray(z, dtype)


class Sum(Kernel):
    """`left + right`."""

    left: Kernel
    right: Kernel

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        return self.left(x, z) + self.right(x, z)


class Product(Kernel):
    """`left * right`."""

    left: Kernel
    right: Kernel

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        return self.left(x, z) * self.right(x, z)


class Scaled(Kernel):
    """`scale * kernel`, with a positive scale that trains."""

    kernel: Kernel
    scale: Float[Array, ""]
    positive = ("scale",)

    def __init__(self, kernel: Kernel, scale: ArrayLike):
        self.kernel = kernel
        self.scale = parameter(scale, "scale", zero=True)
        if checks.known(scale) and checks.array(scale, "scale").item() < 0:
            raise ValueError(f"A kernel times the negative scale {scale} is not a kernel.")

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        value = jnp.asarray(self.kernel(x, z))
        return jnp.abs(self.scale).astype(checks.float_type(value)) * value


class Constant(Kernel):
    """k(x, z) = value: the constant functions, with ‖1‖² = 1 / value."""

    value: Float[Array, ""]
    positive = ("value",)

    def __init__(self, value: ArrayLike = 1.0):
        self.value = parameter(value, "value", zero=True)

    def __call__(self, x: ArrayLike, z: ArrayLike) -> Float[Array, ""]:
        return jnp.abs(self.value).astype(float_pair(x, z)[0].dtype)


class Held(eqx.Module):
    """Something that is not an array, kept out of a pytree's leaves."""

    value: Any = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


def hold(tree: Any) -> Any:
    """`tree` with arrays for all its leaves: Python floats become arrays, and the rest is held."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return parameter(leaf, "a parameter", zero=True)
        return leaf if eqx.is_array(leaf) else Held(leaf)

    return jax.tree.map(convert, tree)


def release(tree: Any) -> Any:
    """Undo `hold`, before the user's code sees `tree`."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, Held) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Held),
    )
