"""K(x, z) v, tile by tile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..tracing import Device, deferred
from ..tracing.meshes import across, row_axes
from .choice import PRODUCT_ERROR, with_best_form, witnesses
from .embedding import Embedded, Points, count, take
from .forms import Form, Tiler
from .matmul import transposed_times
from .matrices import matrix
from .tiles import as_vector, each, even_size, join, scan, split

# Tiles, by platform. A CPU's stay in its cache; an accelerator's must keep all its cores busy.
_SIDE = {"cpu": 1024, "gpu": 8192, "tpu": 4096}
_DIFFERENTIATED_SIDE = {"cpu": 512, "gpu": 2048, "tpu": 2048}
_LITTLE = 2**17  # So few values stay in the cache anyway, and a plain product compiles faster.
_FUSED_COLUMNS = 4  # Up to here, making a tile again for each costs less than storing it.


def product(
    kernel: Embedded, x: Points, z: Points | None, v: Float[Array, "m ..."], careful: Any = True
) -> Float[Array, "n ..."]:
    """K(x, z) v, for one column or several. `z=None` is x, and makes use of the symmetry.

    An iteration that checks its own result may pass `careful=False` for its steps: the kernel
    values keep their accuracy, but nothing more is spent where K v cancels.
    """
    v = jnp.asarray(v, kernel.dtype)
    if count(x) == 0 or v.size == 0:
        return jnp.zeros((count(x), *v.shape[1:]), v.dtype)
    result = _product(kernel, x, z, v.reshape(len(v), -1), None if careful is False else careful)
    return result.reshape(count(x), *v.shape[1:])


def _fold(mapped: Any, kernel: Embedded, x: Points, z: Points, v: Array, careful: Any) -> Any:
    """A batch of x is more rows, and a batch of v is more columns."""
    which = [any(jax.tree.leaves(tree)) for tree in mapped]
    careful = False if careful is None else careful
    if which == [False, False, False, True, False]:
        return jnp.moveaxis(product(kernel, x, z, jnp.moveaxis(v, 0, 1), careful), 1, 0)
    if which == [False, True, False, False, False] and all(jax.tree.leaves(mapped[1])):
        if z is not None:
            size, n = jax.tree.leaves(x)[0].shape[:2]
            rows = product(kernel, join(x, size * n), z, v, careful)
            return rows.reshape(size, n, v.shape[1])
    return None


@deferred(lambda kernel, x, z, v, careful: count(x) * (len(v) + v.shape[1]), _fold)
def _product(
    device: Device, kernel: Embedded, x: Points, z: Points | None, v: Array, careful: Any
) -> Array:
    side = _SIDE[device.platform]
    symmetric = z is None and count(x) > 2 * side and not (device.differentiated or row_axes())
    z = x if z is None else z

    def compute(tiler: Tiler) -> Array:
        if symmetric and not _fuses(tiler, v):
            size = even_size(len(v), min(side, tiler.largest_tile(x) or side))
            rows, columns = split((tiler.rows(x), tiler.columns(x)), size)

            def tile(_: Array, i: Array, j: Array) -> Array:
                return tiler.tile(take(rows, i), take(columns, j))

            return _symmetric(tile, size, v.astype(tiler.kernel.dtype)).astype(v.dtype)

        def times(v: Array) -> Array:
            return across(functools.partial(_general, tiler), x, z, v).astype(v.dtype)

        if _fuses(tiler, v) and v.shape[1] > 1:  # Only a single sum fuses.
            return lax.map(times, v.T[:, :, None])[:, :, 0].T
        return times(v)

    v_to_guard = None if careful is None else v
    return with_best_form(device, kernel, count(x), z, compute, v=v_to_guard, careful=careful)


def _fuses(tiler: Tiler, v: Array) -> bool:
    """Whether differences, profile and sum make one accelerator kernel that writes no tile."""
    on_accelerator = tiler.device.platform != "cpu"
    return on_accelerator and tiler.form is Form.DIFFERENCES and v.shape[1] <= _FUSED_COLUMNS


def _general(tiler: Tiler, x: Points, z: Points, v: Array) -> Array:
    n, device, largest = count(x), tiler.device, tiler.largest_tile(x)
    side = _SIDE[device.platform]
    if device.differentiated:  # A derivative holds several tiles at once.
        side = _DIFFERENTIATED_SIDE[device.platform]
    most = side if device.differentiated else 2 * side
    height = even_size(n, min(most, largest or most))
    width = even_size(len(v), largest or max(_SIDE[device.platform], side * side // 2 // height))
    little = device.platform == "cpu" and n * len(v) <= _LITTLE
    tiles = split(tiler.columns(z), width), split(v, width, fill="constant")

    def times(tile: Array, v: Array) -> Array:
        # A column as a sum fuses with the making of the tile, which then never reaches memory.
        if v.shape[1] == 1 and not little:
            return jnp.sum(tile * v.T, axis=1, keepdims=True)
        return tile @ v

    def strip(points: Points) -> Array:
        rows = tiler.rows(points)

        def add(total: Array, tile: tuple[Any, Array]) -> tuple[Array, None]:
            return total + times(tiler.tile(rows, tile[0]), tile[1]), None

        zeros = jnp.zeros((height, v.shape[1]), jnp.promote_types(device.wide, v.dtype))
        return scan(add, zeros, tiles)[0]

    return join(each(strip, split(x, height)), n)


def stored_product(device: Device, kernel: Embedded, x: Points) -> Callable[[Array], Array]:
    """v ↦ K(x, x) v, from the lower half of K, which is computed now and kept in memory."""
    size = even_size(count(x), _SIDE[device.platform])
    points = split(x, size)
    tiles = lax.map(
        lambda pair: matrix(kernel, take(points, pair[0]), take(points, pair[1])),
        _pairs(count(points)),
    )
    return lambda v: _symmetric(lambda place, i, j: tiles[place], size, v.astype(kernel.dtype))


def is_accurate(device: Device, kernel: Embedded, x: Points, v: Array, image: Array) -> Array:
    """Whether `image` is as close to K(x, x) v as a careful product, going by a few rows."""
    v, image = v.astype(kernel.dtype).reshape(len(v), -1), image.reshape(len(v), -1)
    rows, _ = witnesses(v / checks.magnitude(v))
    exact = product(kernel.widened(device), take(x, rows), x, v)
    off = jnp.sqrt(jnp.mean((image[rows] - exact) ** 2, axis=0))
    return jnp.all(off <= PRODUCT_ERROR[kernel.dtype.itemsize] * exact.std(axis=0))


def _pairs(tiles: int) -> tuple[Array, Array]:
    i, j = np.tril_indices(tiles)
    return jnp.asarray(i, jnp.int32), jnp.asarray(j, jnp.int32)


def _symmetric(tile: Callable[[Array, Array, Array], Array], size: int, v: Array) -> Array:
    """K v, where each tile below the diagonal also serves for its mirror image."""
    parts = split(as_vector(v), size, fill="constant")
    rows, columns = _pairs(len(parts))

    def add(total: Array, pair: tuple[Array, Array, Array]) -> tuple[Array, None]:
        _, i, j = pair
        values = tile(*pair)
        mirrored = jnp.where(i == j, 0, transposed_times(values, parts[i]))
        return total.at[i].add(values @ parts[j]).at[j].add(mirrored), None

    total, _ = lax.scan(add, jnp.zeros_like(parts), (jnp.arange(len(rows)), rows, columns))
    return join(total, len(v)).reshape(v.shape)
