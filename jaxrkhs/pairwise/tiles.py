"""Cutting rows into tiles of one size, and looping over them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from ..tracing.meshes import pad_rows
from .embedding import count

# Tiles are whole vector registers; and large ones, as on accelerators, whole matrix units.
_ALIGNMENT, _LARGE_ALIGNMENT, _LARGE = 16, 128, 2048


def even_size(n: int, most: int) -> int:
    """The size, at most `most`, of the fewest tiles that cover n rows with the least to spare."""
    if n <= most:
        return n
    size = -(-n // -(-n // most))
    return min(most, size + -size % (_LARGE_ALIGNMENT if most >= _LARGE else _ALIGNMENT))


def split(tree: Any, size: int, fill: str = "edge") -> Any:
    """(n, …) to (tiles, size, …). Points fill up with their last row, weights with "constant" 0."""

    padded = pad_rows(tree, size, fill)
    return jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), padded)


def join(tree: Any, n: int) -> Any:
    """The inverse of `split`."""
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:])[:n], tree)


def as_vector(v: Array) -> Array:
    """One column as a vector, which XLA multiplies by a stored tile without copying the tile."""
    return v[:, 0] if v.shape[1] == 1 else v


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, tiles: Any) -> tuple[Any, Any]:
    """`lax.scan`, which recomputes a tile for a derivative of any order, and never stores it."""
    if count(tiles) > 1:
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, tiles)
    carry, out = step(carry, jax.tree.map(lambda x: x[0], tiles))
    return carry, jax.tree.map(lambda x: x[None], out)


def each(function: Callable[[Any], Any], tiles: Any) -> Any:
    """`lax.map`, in the same way."""
    return scan(lambda _, tile: (None, function(tile)), None, tiles)[1]
