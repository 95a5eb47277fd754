"""Input validation and float types.

Shapes are always checked. Values are checked in an eager call only: under a transformation the
caller gets `converged=False` or NaN instead.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


class ConvergenceWarning(UserWarning):
    """A fit stopped before it reached its tolerance."""


def eager() -> bool:
    """Whether the caller is outside every JAX transformation."""
    return get_opaque_trace_state() == _NO_TRANSFORMATION


def known(*trees: Any) -> bool:
    """Whether the values can be read here: none is traced, and none lies on another host."""
    return all(
        not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(trees)
    )


def is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def array(value: Any, name: str) -> Any:
    """`value` as a real JAX or NumPy array, in its own type and without moving it."""
    if not isinstance(value, jax.Array):
        if not known(value):
            return jnp.asarray(value)
        try:
            value = np.asarray(value)
            if value.dtype == object:  # A data frame with columns of several types.
                value = value.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a dense array of numbers: {error}") from None
    if value.dtype.kind not in "biu" and not is_float(value):
        raise ValueError(f"{name} must hold real numbers, but its type is {value.dtype}.")
    return value


def float_type(*trees: Any) -> np.dtype:
    """The type to compute in: the widest among the float arrays, or else JAX's default."""
    floats = [leaf for leaf in jax.tree.leaves(trees) if is_float(leaf)]
    size = max((leaf.dtype.itemsize for leaf in floats), default=8)
    return jax.dtypes.canonicalize_dtype(np.float64 if size == 8 else np.float32)


def cast[Tree](tree: Tree, dtype: Any) -> Tree:
    """`tree` with its float leaves in `dtype`."""

    def convert(leaf: Any) -> Any:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if is_float(leaf) else leaf

    return jax.tree.map(convert, tree)


def floats(value: Any, dtype: Any) -> Any:
    """An array in `dtype`: the same object where it has that type. What overflows is infinite."""
    with np.errstate(over="ignore"):
        return value if value.dtype == dtype else value.astype(dtype)


def magnitude(v: jax.Array) -> jax.Array:
    """A power of two near the largest entry of each column: a unit that costs no rounding."""
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(v)), axis=0, keepdims=True, initial=0)
    info = jnp.finfo(v.dtype)
    largest = jnp.minimum(jnp.where(largest > 0, largest, 1), info.max / 16)
    return jax.lax.reduce_precision(largest, info.nexp, 0)


def wider(dtype: Any) -> str:
    """The advice to use float64, where that would be a change."""
    return ", use float64" if dtype == np.float32 else ""


def on_device(value: Any) -> jax.Array:
    """A JAX array, whose values can still be read under `jit` if they could be before."""
    if isinstance(value, jax.Array):
        return value
    with jax.core.eval_context():
        return jax.device_put(np.array(value))  # A copy, as the caller may write to theirs.


def shape(value: Any, name: str, expected: tuple[int | None, ...], because: str) -> None:
    """Require the shape `expected`, in which `None` stands for any size."""
    sizes = zip(value.shape, expected, strict=False)
    if value.ndim != len(expected) or any(want not in (None, got) for got, want in sizes):
        wanted = str(expected).replace("None", "any")
        raise ValueError(f"{name} has shape {value.shape}, but needs {wanted}, as {because}.")


def columns(value: Any, name: str, points: Any, points_name: str) -> Any:
    """`value` as an array of shape (n,) or (n, k), for n points."""
    value = array(value, name)
    expected = (len(points),) if value.ndim < 2 else (len(points), None)
    shape(value, name, expected, f"{points_name} has shape {points.shape}")
    return value


def require(value: Any, name: str, test: Callable[[Any], Any], what: str) -> None:
    """In an eager call, require `test` of every entry. `test` may use operators only."""
    if not (eager() and known(value)):
        return
    devices = [d.platform for d in value.devices()] if isinstance(value, jax.Array) else ["cpu"]
    on_host = devices == ["cpu"]
    good = test(np.asarray(value) if on_host else value)
    if not good.all():
        place = np.unravel_index(np.argmin(np.asarray(good)), value.shape)
        entry = f"{name}[{', '.join(map(str, place))}]" if place else name
        raise ValueError(f"{name} must be {what}, but {entry} is {np.asarray(value)[place]}.")


def finite(value: Any, name: str) -> None:
    if is_float(value):
        require(value, name, _is_finite, "finite")


def _is_finite(v: Any) -> Any:
    return jnp.isfinite(v) if isinstance(v, jax.Array) else np.isfinite(v)


def nonnegative(value: Any, name: str) -> None:
    require(value, name, lambda v: (v >= 0) & (v < np.inf), "finite and not negative")


def positive(value: Any, name: str) -> None:
    require(value, name, lambda v: (v > 0) & (v < np.inf), "finite and positive")


def count(value: Any, name: str, least: int = 0) -> int:
    """`value` as a Python integer: something that fixes a shape or the length of a loop."""
    whole = known(value) and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
    if not (whole and value >= least and value % 1 == 0):
        raise ValueError(f"{name} must be a static integer of at least {least}, not {value!r}.")
    return int(value)


def weights(value: Any, x: Any, dtype: Any) -> Any:
    """One weight for each row of `x`: none negative, and not all zero. The default is ones."""
    if value is None and eager():
        return np.ones(len(x), dtype)
    if value is None:  # Or the compiler works through every sum of them itself, for minutes.
        return jax.lax.optimization_barrier(jnp.ones(len(x), dtype))
    value = floats(array(value, "weights"), dtype)
    shape(value, "weights", (len(x),), f"x has shape {x.shape}")
    nonnegative(value, "weights")
    if eager() and known(value) and not value.any():
        raise ValueError("weights are all zero, so no row is left.")
    return value


def key(value: Any) -> Any:
    """Two raw words from a PRNG key of any style, for `wrap_key`; `None` is seed 0."""
    if value is None:
        return np.zeros(2, np.uint32)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if np.ndim(value) != 1 or getattr(value, "dtype", None) != np.uint32:
        raise ValueError(f"key must be one PRNG key, such as jax.random.key(0), not {value!r}.")
    return value if len(value) == 2 else value[:2] ^ (value[-2:] * np.uint32(3))


def wrap_key(words: Any) -> jax.Array:
    """The key of the words that `key` gave."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def device_memory() -> int:
    """The bytes of memory that the default device has."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def affordable(numbers: float, dtype: Any, share: float) -> bool:
    """Whether so many numbers take at most this share of the memory."""
    return numbers * np.dtype(dtype).itemsize <= share * device_memory()


def fits_in_memory(numbers: float, dtype: Any, what: str, alternative: str) -> None:
    """Refuse a dense method at once, where it could only fail later."""
    needed, memory = numbers * np.dtype(dtype).itemsize, device_memory()
    if needed > memory:
        raise ValueError(
            f"{what} needs {needed / 1e9:,.0f} GB of memory, and the device has "
            f"{memory / 1e9:,.0f} GB. {alternative}"
        )
