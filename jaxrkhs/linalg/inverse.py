"""What needs the whole inverse of a ridge system: its diagonal, and the slope of its determinant.

With weights W, the matrix is M = W K + reg, and Q = M⁻ᵀ = (K W + reg)⁻¹. The derivatives are

    d log |M| = Σᵢⱼ Qᵢⱼ dMᵢⱼ,    dQ = −Q dMᵀ Q,

so none passes through the factorisation, and all are smooth where a weight is 0. No later step
can refine these results, so they are computed in the device's widest float type.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..pairwise import matrix, matrix_diagonal
from ..tracing import Device
from .cholesky import Triangle, place
from .system import System

# A squared pivot below this share of its diagonal entry is mostly rounding; by float size.
_LEAST_PIVOT = {4: 1e-6, 8: 1e-13}


def vetted(triangle: Triangle, diagonal: Float[Array, " n"]) -> Triangle:
    """`triangle`, with a `logdet` of NaN if only rounding kept it from breaking down."""
    count, size, _ = triangle.tiles.shape
    index = jnp.arange(-(-len(diagonal) // size))
    stored = jnp.diagonal(triangle.tiles, axis1=1, axis2=2)[place(index, index)].ravel()
    pivots = (stored if count == 1 else 1 / stored)[: len(diagonal)]
    sound = jnp.all(pivots**2 >= _LEAST_PIVOT[pivots.dtype.itemsize] * diagonal)
    return dataclasses.replace(triangle, logdet=jnp.where(sound, triangle.logdet, jnp.nan))


def invert(triangle: Triangle, n: int) -> Float[Array, "n n"]:
    """(L Lᵀ)⁻¹, in time 2n³/3: a third of what solving with the identity takes."""
    count, size, _ = triangle.tiles.shape
    side, zero = -(-n // size), jnp.zeros_like(triangle.tiles[0])
    if count == 1:
        root = triangle.backward(jnp.eye(n, dtype=zero.dtype))
        return root @ root.T

    # Each tile of L gives way to that of L⁻¹, transposed, so that every product is a · bᵀ.
    def column(j: Array, tiles: Array) -> Array:
        def substitute(i: Array, tiles: Array) -> Array:
            def subtract(k: Array, rest: Array) -> Array:
                return rest - tiles[place(k, j)] @ tiles[place(i, k)].T

            tile = lax.fori_loop(j, i, subtract, zero) @ tiles[place(i, i)].T
            return tiles.at[place(i, j)].set(tile)

        tiles = tiles.at[place(j, j)].set(lax.optimization_barrier(tiles[place(j, j)].T))
        return lax.fori_loop(j + 1, side, substitute, tiles)

    tiles = lax.fori_loop(0, side, column, triangle.tiles)

    def row(i: Array, inverse: Array) -> Array:
        def fill(j: Array, inverse: Array) -> Array:
            def add(k: Array, total: Array) -> Array:
                return total + tiles[place(k, i)] @ tiles[place(k, j)].T

            tile = lax.fori_loop(i, side, add, zero)
            inverse = lax.dynamic_update_slice(inverse, tile, (i * size, j * size))
            return lax.dynamic_update_slice(inverse, tile.T, (j * size, i * size))

        return lax.fori_loop(0, i + 1, fill, inverse)

    return lax.fori_loop(0, side, row, jnp.empty((side * size,) * 2, zero.dtype))[:n, :n]


def widened(device: Device, tree: Any) -> Any:
    """A `System`, or anything else with an embedded `kernel`, in the widest float type."""
    tree = checks.cast(tree, device.wide)
    return dataclasses.replace(tree, kernel=tree.kernel.widened(device))


def solve_and_logdet(system: System, v: Array) -> tuple[Array, Array]:
    """(K + reg·W⁻¹)⁻¹ v and log |K + reg·W⁻¹|, on the rows of positive weight. Time n³/3."""
    weights = system.curvature.values
    solved, logdet = _solve_and_logdet(*_factorise(system), jnp.where(weights > 0, v, 0))
    return weights * solved, logdet - weights_logdet(system)


def weights_logdet(system: System) -> Array:
    """log |M| less log |K + reg·W⁻¹|, where the second leaves out the rows of weight 0."""
    weights = system.curvature.values
    return jnp.sum(jnp.log(jnp.where(weights > 0, weights, system.shift)))


def solve_and_diagonal(system: System, v: Array) -> tuple[Array, Array]:
    """Q v and the diagonal of Q. Time n³."""
    return _solve_and_diagonal(*_factorise(system), v)


class _Held(NamedTuple):
    """The factor of R K R + reg, for Q = R⁻¹ (R K R + reg)⁻¹ R. It has no derivative.

    A weight of 0 has a root too small to matter. Cholesky's errors scale with the rows, so
    dividing by that root is safe.
    """

    triangle: Triangle
    roots: Float[Array, "n 1"]
    present: Array

    @property
    def reciprocals(self) -> Array:
        return jnp.where(jnp.isnan(self.triangle.logdet), jnp.nan, 1 / self.roots)


def _factorise(system: System) -> tuple[Array, _Held]:
    """M, which only carries derivatives, and its factor."""
    gram = matrix(system.kernel, system.x, precise=True)
    carrier = system.curvature.values * gram + jnp.diag(system.shift[:, 0])

    system = lax.stop_gradient(system)
    weights, shift = system.curvature.values, system.shift
    diagonal = matrix_diagonal(system.kernel, system.x)[:, None]
    largest = jnp.where(diagonal.max() > 0, diagonal.max(), 1)
    roots = jnp.sqrt(
        jnp.where(weights > 0, weights, jnp.finfo(gram.dtype).eps ** 2 * shift / largest)
    )
    triangle = vetted(system.factorise(None, roots=roots), (roots**2 * diagonal + shift)[:, 0])
    return carrier, _Held(triangle, roots, weights > 0)


@jax.custom_jvp
def _inverse(carrier: Array, held: _Held) -> Array:
    n = len(carrier)
    ratios = held.reciprocals * held.roots.T
    # Exactly 0, so that not even a huge target leaks out of a row of weight 0.
    return jnp.where(held.present.T | jnp.eye(n, dtype=bool), ratios * invert(held.triangle, n), 0)


@_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0].T @ inverse


@jax.custom_jvp
def _solve_and_logdet(carrier: Array, held: _Held, v: Array) -> tuple[Array, Array]:
    return held.reciprocals * held.triangle.solve(held.roots * v), held.triangle.logdet


@_solve_and_logdet.defjvp
def _solve_and_logdet_jvp(primals: tuple, tangents: tuple) -> Any:
    (solved, logdet), inverse = _solve_and_logdet(*primals), _inverse(*primals[:2])
    return (solved, logdet), (_moved(inverse, solved, tangents), jnp.sum(inverse * tangents[0]))


@jax.custom_jvp
def _solve_and_diagonal(carrier: Array, held: _Held, v: Array) -> tuple[Array, Array]:
    inverse = _inverse(carrier, held)
    return inverse @ v, jnp.diagonal(inverse)


@_solve_and_diagonal.defjvp
def _solve_and_diagonal_jvp(primals: tuple, tangents: tuple) -> Any:
    inverse = _inverse(*primals[:2])
    solved = inverse @ primals[2]
    rise = -jnp.sum(inverse * (tangents[0] @ inverse.T), axis=0)  # One product; dQ takes two.
    return (solved, jnp.diagonal(inverse)), (_moved(inverse, solved, tangents), rise)


def _moved(inverse: Array, solved: Array, tangents: tuple) -> Array:
    """d(Q v)."""
    return inverse @ (tangents[2] - (solved.T @ tangents[0]).T)
