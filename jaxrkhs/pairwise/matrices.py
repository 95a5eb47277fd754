"""Gram matrices and their diagonals."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..tracing import Device, deferred
from ..tracing.meshes import over_rows, row_axes
from .choice import with_best_form
from .embedding import Embedded, Points, cost, count, take, terms
from .forms import Form, Tiler, exact_tiler
from .tiles import each, even_size, join, scan, split


def matrix(
    kernel: Embedded, x: Points, z: Points | None = None, *, precise: bool = False
) -> Float[Array, "n m"]:
    """K(x, z). `precise` asks for values about as good as rounding allows, to be factorised."""
    shape = count(x), count(x if z is None else z)
    return jnp.zeros(shape, kernel.dtype) if 0 in shape else _matrix(kernel, x, z, precise=precise)


def matrix_diagonal(kernel: Embedded, x: Points) -> Float[Array, " n"]:
    """k(xᵢ, xᵢ)."""
    return _diagonal(kernel, x) if count(x) else jnp.zeros(0, kernel.dtype)


@deferred(lambda kernel, x, z: count(x) * count(x if z is None else z))
def _matrix(device: Device, kernel: Embedded, x: Points, z: Points | None, precise: bool) -> Array:
    others = x if z is None else z
    n, m = count(x), count(others)

    def block(tiler: Tiler, x: Points, z: Points) -> Array:
        rows, columns, largest = tiler.rows(x), tiler.columns(z), tiler.largest_tile(x)
        single = len(list(terms(kernel.kernel, x))) == 1
        if largest is None and single and tiler.form is Form.EXPANDED and not device.differentiated:
            return tiler.tile(rows, columns)  # No temporary is needed.
        width = even_size(count(z), largest or device.workspace // 256)
        height = even_size(count(x), largest or device.workspace // width)
        return _assemble(tiler, rows, columns, height, width)

    def compute(tiler: Tiler) -> Array:
        if n < m and row_axes():  # The longer side is the one to divide among devices.
            return over_rows(lambda z, _: (block(tiler, x, z).T, None), others)[0].T
        values, _ = over_rows(lambda x, _: (block(tiler, x, others), None), x)
        if z is not None or tiler.form is Form.DIFFERENCES:
            return values
        # On the diagonal r² = 0 exactly, which an expansion only comes close to.
        index, diagonal = jnp.arange(n), matrix_diagonal(kernel, x)
        if row_axes():
            return jnp.where(index[:, None] == index[None], diagonal[:, None], values)
        return values.at[index, index].set(diagonal, unique_indices=True)

    return with_best_form(device, kernel, n, others, compute, precise=precise)


def _assemble(tiler: Tiler, rows: Points, columns: Points, height: int, width: int) -> Array:
    """The matrix, written tile by tile. The last tiles overlap those before them."""
    n, m = count(rows), count(columns)
    if (height, width) == (n, m):
        return tiler.tile(rows, columns)

    def cut(points: Points, start: Array, size: int) -> Points:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), points)

    def write(values: Array, corner: Array) -> tuple[Array, None]:
        tile = tiler.tile(cut(rows, corner[0], height), cut(columns, corner[1], width))
        return lax.dynamic_update_slice(values, tile, (corner[0], corner[1])), None

    corners = np.mgrid[:n:height, :m:width].reshape(2, -1).T
    return scan(write, jnp.empty((n, m), tiler.kernel.dtype), jnp.asarray(corners))[0]


@deferred(lambda kernel, x: count(x) * cost(kernel, x))
def _diagonal(device: Device, kernel: Embedded, x: Points) -> Array:
    tiler = exact_tiler(device, kernel)

    def one(point: Points) -> Array:
        lifted = tiler.rows(take(point, None))
        return tiler.tile(lifted, lifted)[0, 0]

    def local(x: Points, _: None) -> tuple[Array, None]:
        most = tiler.largest_tile(x) or max(device.workspace // cost(kernel, x), 1)
        return join(each(jax.vmap(one), split(x, even_size(count(x), most))), count(x)), None

    return over_rows(local, x)[0]
