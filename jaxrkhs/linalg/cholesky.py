"""The Cholesky factorisation A = L Lᵀ in tiles, of which only the lower half is ever stored.

LAPACK sees single tiles only: given a whole large matrix, OpenBLAS kills the process. The rest is
matrix products, in loops, so the program's size does not grow with the matrix.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..pairwise import as_vector, even_size, join, split, transposed_times
from ..tracing import Device
from .lapack import lower_factor, substitute

type Blocks = Callable[[Array, Array], Array]
"""(i, j) ↦ that tile of a matrix, for i ≥ j. What lies beyond the last row is ignored."""

_WHOLE = {"cpu": 768, "gpu": 8192, "tpu": 2048}  # The largest matrix that is a single tile.
_LARGEST_TILE = {"cpu": 1280, "gpu": 4096, "tpu": 2048}
_TILES = 8  # Fewer a side would waste work on the upper halves of the diagonal tiles.
# With so many for each row, a product with the inverse beats substitution. It costs a digit, which
# float32 cannot spare.
_MANY_COLUMNS = 4
_JITTER_GROWTH = 10.0
_LARGEST_JITTER = 1e-2  # A matrix that needs more is not positive semi-definite.


def tile_size(device: Device, n: int) -> int:
    whole, largest = _WHOLE[device.platform], _LARGEST_TILE[device.platform]
    return n if n <= whole else even_size(n, int(np.clip(n // _TILES + 16, whole // 2, largest)))


def dense_blocks(matrix: Float[Array, "n n"], size: int) -> Blocks:
    """The tiles of a matrix that is in memory."""
    padded = jnp.pad(matrix, (0, -len(matrix) % size))
    return lambda i, j: lax.dynamic_slice(padded, (i * size, j * size), (size, size))


def place(i: Any, j: Any) -> Any:
    """Where tile (i, j) lies in `Triangle.tiles`."""
    return i * (i + 1) // 2 + j


class Triangle(eqx.Module):
    """The factor L of A + jitter · diag(A), padded with the identity to whole tiles.

    Of several tiles, those on the diagonal are stored inverted, so that a solve is all products.
    `logdet` is NaN if the factorisation broke down.
    """

    tiles: Float[Array, "pairs size size"]
    logdet: Float[Array, ""]
    jitter: Float[Array, ""]

    def forward(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """L⁻¹ v."""
        return self._substitute(v, transposed=False)

    def backward(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """L⁻ᵀ v."""
        return self._substitute(v, transposed=True)

    def solve(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """(L Lᵀ)⁻¹ v."""
        return self.backward(self.forward(v))

    def _substitute(self, v: Array, transposed: bool) -> Array:
        v = v.astype(self.tiles.dtype)
        if len(self.tiles) == 1:
            if v.shape[1] < _MANY_COLUMNS * len(v) or v.dtype != np.float64:
                return substitute(self.tiles[0], v, transposed=transposed)
            return self._substitute(jnp.eye(len(v)), transposed) @ v

        def step(parts: Array, item: tuple[Array, Array, Array]) -> tuple[Array, None]:
            tile, i, j = item
            target, term = (
                (j, transposed_times(tile, parts[i])) if transposed else (i, tile @ parts[j])
            )
            return parts.at[target].set(jnp.where(i == j, term, parts[target] - term)), None

        parts = split(as_vector(v), self.tiles.shape[1], fill="constant")
        rows, columns = np.tril_indices(len(parts))
        items = self.tiles, jnp.asarray(rows), jnp.asarray(columns)
        return join(lax.scan(step, parts, items, reverse=transposed)[0], len(v)).reshape(v.shape)


def cholesky(blocks: Blocks, n: int, size: int, dtype: Any, jitter: Any = 0.0) -> Triangle:
    """Factorise an n × n matrix that `blocks` gives tile by tile. Time n³/3, memory n²/2.

    Where rounding makes it indefinite, `jitter` grows to the smallest that works; with
    `jitter=None` there is one attempt, on the matrix itself. Nothing differentiates through this.
    """
    side = -(-n // size)

    def attempt(tiles: Array, jitter: Array) -> Triangle:
        def load(i: Array, j: Array) -> Array:
            rows, columns = i * size + jnp.arange(size), j * size + jnp.arange(size)
            eye = rows[:, None] == columns[None, :]
            tile = blocks(i, j).astype(dtype)
            tile = jnp.where(eye, tile + jitter * tile, tile)
            inside = (rows < n)[:, None] & (columns < n)[None, :]
            return jnp.where(inside, tile, eye) if n % size else tile

        if side == 1:
            lower, logdet = _factorise_tile(load(jnp.int32(0), jnp.int32(0)))
            return Triangle(lower[None], logdet, jitter)
        return Triangle(*_factorise(load, tiles, side), jitter)

    tiles, zero = jnp.empty((place(side, 0), size, size), dtype), jnp.zeros((), dtype)
    if jitter is None:
        return attempt(tiles, zero)

    def retry(carry: tuple[Triangle, Array]) -> tuple[Triangle, Array]:
        last, jitter = carry
        larger = jnp.maximum(_JITTER_GROWTH * jitter, _JITTER_GROWTH * jnp.finfo(dtype).eps)
        return attempt(last.tiles, jitter), larger

    def failed(carry: tuple[Triangle, Array]) -> Array:
        return jnp.isnan(carry[0].logdet) & (carry[1] <= _LARGEST_JITTER)

    start = Triangle(tiles, zero + jnp.nan, zero), jnp.asarray(jitter, dtype)
    return lax.while_loop(failed, retry, start)[0]


def _factorise_tile(tile: Array) -> tuple[Array, Array]:
    lower = lower_factor(tile)
    logdet = 2 * jnp.sum(jnp.log(jnp.diagonal(lower)))
    return lower, jnp.where(jnp.isfinite(logdet), logdet, jnp.nan)


def _factorise(load: Blocks, tiles: Array, side: int) -> tuple[Array, Array]:
    """Tile by tile, down each column: Lᵢⱼ Lⱼⱼᵀ = Aᵢⱼ − Σₖ Lᵢₖ Lⱼₖᵀ.

    Each round reads `tiles` and then writes it once, which is what lets XLA keep it in place.
    """
    # A column's divisions follow all of its products, as LAPACK's threads spin for a while after
    # each call, and would slow a product that came next.
    plan = jnp.asarray(
        [(i, j, dividing) for j in range(side) for dividing in (0, 1) for i in range(j, side)]
    )
    eye = jnp.eye(tiles.shape[1], dtype=tiles.dtype)

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        turn, tiles, lower, logdet = carry
        i, j, dividing = plan[turn]

        def subtract(k: Array, rest: Array) -> Array:
            return rest - tiles[place(i, k)] @ tiles[place(j, k)].T

        def on_diagonal(rest: Array) -> tuple[Array, Array, Array]:
            lower, more = _factorise_tile(rest)
            return substitute(lower, eye), lower, logdet + more

        def below(rest: Array) -> tuple[Array, Array, Array]:
            # Transposed, a tile is already in LAPACK's column order.
            return substitute(lower, rest.T).T, lower, logdet

        rest = lax.cond(dividing, lambda tile: tile, lambda _: load(i, j), tiles[place(i, j)])
        rest = lax.fori_loop(0, j * (1 - dividing), subtract, rest)
        branches = lambda rest: (rest, lower, logdet), on_diagonal, below
        tile, lower, logdet = lax.switch(dividing * (1 + (i > j)), branches, rest)
        logdet = jnp.where(jnp.isnan(tile[0, 0]), jnp.nan, logdet)
        return turn + 1, tiles.at[place(i, j)].set(tile), lower, logdet

    start = jnp.int32(0), tiles, eye, jnp.zeros((), tiles.dtype)
    _, tiles, _, logdet = lax.while_loop(
        lambda carry: (carry[0] < len(plan)) & ~jnp.isnan(carry[3]), advance, start
    )
    return tiles, logdet
