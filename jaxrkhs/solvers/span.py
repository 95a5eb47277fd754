"""The span of m centres as a feature space, in memory of order n + m².

With K(centers, centers) = T Tᵀ, the features Φ = K(x, centers) T⁻ᵀ are orthonormal in the RKHS: the
function with weights u has coefficients T⁻ᵀ u and norm ‖u‖. An intercept is one more feature,
the constant, in the last row of u. Everything of size m is kept in the device's widest type.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..linalg import Triangle, cholesky, tile_size
from ..linalg.centers import factorise_span, round_coefficients
from ..linalg.cholesky import place
from ..pairwise import (
    Embedded,
    Points,
    Tiler,
    count,
    even_size,
    join,
    matrix_diagonal,
    product,
    split,
    take,
    transposed_times,
    with_best_form,
)
from ..tracing import Device
from ..tracing.meshes import over_rows, shards
from .problem import Point, Problem, share

# The sketch has this many rows a centre, the more the costlier a pass is beside m³.
_SKETCH_ROWS = (3, 8)
_SKETCH_BALANCE = 20
_SMALLEST_SKETCH = 4096
_SKETCH_BLOCKS = 8  # Blocks of rows that join the Gram matrix in one product.

# The least jitter, by the size of the float. A derivative needs more: its right-hand side comes
# rounded to that float, and the weak directions of the span would magnify the rounding.
_LEAST_JITTER, _DERIVATIVE_JITTER = {4: 1e-12, 8: 1e-15}, {4: 1e-9, 8: 1e-15}
_FEW_PAIRS = 2**20  # A pass over so many takes a few milliseconds in any type.
_SAMPLED_ROWS = 256  # The effects of rounding and jitter are measured on so many rows.
_JITTER_MARGIN = 2  # Off the rows, the jitter moves predictions up to this many times as far.
_MOST_ROUNDS = 16  # A direction that needs more to shed the jitter is lost in rounding.


class Span(eqx.Module):
    kernel: Embedded
    x: Points
    centers: Points
    triangle: Triangle
    noise: Array  # The square of what rounding a row of K in the kernel's type adds to its Φ.
    intercept: bool = eqx.field(static=True)
    device: Device = eqx.field(static=True)

    @classmethod
    def of(cls, device: Device, problem: Problem, derivative: bool = False) -> "Span":
        kernel, centers = problem.kernel, problem.centers
        eps, peak = jnp.finfo(kernel.dtype).eps, matrix_diagonal(kernel, centers).mean()
        # Jitter changes the answer, so it is no more than rounding in the widest type needs, until
        # reg is so small that the kernel's type could not hold the coefficients without it.
        strain = eps * problem.weights.sum() * peak / problem.reg.min()
        least = (_DERIVATIVE_JITTER if derivative else _LEAST_JITTER)[kernel.dtype.itemsize]
        jitter = jnp.clip(1e-4 * eps * strain**3, least, 10 * eps)
        _, triangle = factorise_span(device, kernel, centers, jnp.nan_to_num(jitter))
        signs = np.random.default_rng(0).choice([-1, 1], (count(centers), 1)).astype(device.wide)
        noise = jnp.sum(triangle.forward(2 * eps * peak * signs) ** 2)
        return cls(kernel, problem.x, centers, triangle, noise, problem.intercept, device)

    @property
    def always_precise(self) -> bool:
        """Whether a pass in the kernel's own type would save nothing worth its compilation."""
        pairs = count(self.x) * count(self.centers)
        return self.kernel.dtype == self.device.wide or pairs <= _FEW_PAIRS

    def delicate(self, weights: Array, reg: Array) -> Array:
        """Whether `noise`, over all rows, is felt beside `reg`: then steps must be precise."""
        return 100 * weights.sum() * self.noise > reg.min()

    @property
    def size(self) -> int:
        return count(self.centers) + self.intercept

    def penalised(self, u: Array) -> Array:
        """`u` without its intercept, which is the gradient of ½‖f‖²."""
        return jnp.where(jnp.arange(len(u))[:, None] < count(self.centers), u, 0)

    def point(self, u: Array) -> Point:
        b = u[-1] if self.intercept else jnp.zeros_like(u[0])
        return Point(self.triangle.backward(u[: count(self.centers)]), b)

    def weights(self, point: Point) -> Array:
        """The inverse of `point`: u = Tᵀ α, by way of T⁻¹ K α."""
        wide = self.kernel.widened(self.device)
        return self.pull(product(wide, self.centers, None, point.coefficients), point.intercept)

    def settle(
        self, problem: Problem, u: Array, residual: Array, precondition: Callable
    ) -> tuple[Point, Array]:
        """The point of `u` in the kernel's type; and what `residual`, rounding and jitter cost.

        That is the mean square of its predictions' errors, for each column, on a sample of rows.

        The jitter δ adds E = reg · δ T⁻¹ diag(K) T⁻ᵀ to the Hessian H, so without it u would move
        by H⁻¹ (E u + E H⁻¹ E u + …). The first term is far from all where K(centers, centers) has
        eigenvalues near δ, so the rest is summed as a geometric series.
        """
        (alpha, b), wide = self.point(u), self.kernel.widened(self.device)
        rounded = round_coefficients(self.device, self.kernel, self.centers, alpha)
        diagonal = matrix_diagonal(self.kernel, self.centers)[:, None]

        def push(coefficients: Array) -> Array:
            force = problem.reg[None] * self.triangle.jitter * diagonal * coefficients
            return self.pull(force, jnp.zeros_like(b))

        first = push(alpha)
        moved = precondition(first)
        second = push(self.point(moved).coefficients)
        ratio = share(jnp.sum(moved * second, axis=0), jnp.sum(moved * first, axis=0))
        whole = first + second / jnp.clip(1 - ratio, 1 / _MOST_ROUNDS, 1)[None]
        bias = self.point(precondition(_JITTER_MARGIN * whole + residual))
        x = self.sample(problem.weights)
        exact = product(wide, x, self.centers, alpha + bias.coefficients, careful=False)
        off = product(self.kernel, x, self.centers, rounded) - exact - bias.intercept[None]
        return Point(rounded, b.astype(self.kernel.dtype)), jnp.mean(off**2, axis=0)

    def sample(self, weights: Float[Array, " n"]) -> Points:
        """A few rows with weight, evenly spaced among those."""
        ranks = jnp.cumsum(weights > 0, dtype=jnp.int32)
        shares = (jnp.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
        return take(self.x, jnp.searchsorted(ranks, (shares * ranks[-1]).astype(jnp.int32) + 1))

    def pull(self, at_centers: Array, total: Array) -> Array:
        """Φᵀ g from K(centers, x) g and Σ g."""
        u = self.triangle.forward(at_centers)
        return jnp.vstack([u, total[None].astype(u.dtype)]) if self.intercept else u

    def _blocks(self, precise: bool, data: Any, body: Callable[..., Any]) -> tuple[Any, Any]:
        """`body(tile, blocks of x, blocks of data)` on each device's rows, as in `over_rows`.

        `tile(block of x)` is its K(block, centers).
        """
        dtype = self.device.wide if precise else self.kernel.dtype
        kernel, m = dataclasses.replace(self.kernel, dtype=dtype), count(self.centers)

        def run(tiler: Tiler) -> Any:
            largest = tiler.largest_tile(self.x)
            columns = split(tiler.columns(self.centers), even_size(m, largest or m))
            most = max(self.device.workspace * 4 // dtype.itemsize // m, 16)

            def tile(points: Points) -> Array:
                rows = tiler.rows(points)
                if count(columns) == 1:
                    return tiler.tile(rows, take(columns, 0))
                return join(lax.map(lambda part: tiler.tile(rows, part).T, columns), m).T

            def local(x: Points, data: Any) -> tuple[Any, Any]:
                height = even_size(count(x), min(most, largest or most))
                by_row, total = body(tile, split(x, height), split(data, height, fill="constant"))
                return join(by_row, count(x)), total

            return over_rows(local, self.x, data)

        return with_best_form(self.device, kernel, count(self.x), self.centers, run)

    def sweep(
        self, point: Point, middle: Callable[[Array, Any], Array], data: Any, precise: bool
    ) -> tuple[Array, Float[Array, "n k"]]:
        """Φᵀ middle(predictions, data), and the predictions, from one pass over K(x, centers).

        `middle` sees a block of rows, and must give 0 where `data` is 0. A `precise` pass is in
        the widest type; in float32 the rounding of K would drown the weak directions of a gradient.
        """

        dtype, wide = self.device.wide if precise else self.kernel.dtype, self.device.wide
        alpha, b = (x.astype(dtype) for x in point)

        def body(tile: Callable[[Points], Array], *blocks: Any) -> Any:
            def one(block: tuple[Points, Any]) -> Any:
                values = tile(block[0])
                predictions = values @ alpha + b[None]
                g = middle(predictions, block[1]).astype(dtype)
                return checks.cast(
                    ((transposed_times(values, g), g.sum(axis=0)), predictions), wide
                )

            def step(sums: Any, block: tuple[Points, Any]) -> Any:
                more, predictions = one(block)
                return jax.tree.map(jnp.add, sums, more), predictions

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, take(blocks, 0))[0])
            return lax.scan(step, zeros, blocks)[::-1]

        predictions, sums = self._blocks(precise, data, body)
        return self.pull(*sums), predictions

    def preconditioner(self, weights: Float[Array, " n"], reg: Array, key: Array) -> Triangle:
        """The Cholesky factor of an estimate of Φᵀ W Φ + reg, from a sketch of all the rows.

        Rows are added up with random signs into a few times m. That keeps every direction to
        within a constant factor, even one that only a single row sees.
        """
        n, m, wide = count(self.x), count(self.centers), self.device.wide
        wanted = max(int(np.clip(n / m / _SKETCH_BALANCE, *_SKETCH_ROWS) * m), _SMALLEST_SKETCH)
        flip, shuffle = jax.random.split(key)
        signs, size, wanted = (
            jnp.sqrt(weights),
            tile_size(self.device, self.size),
            wanted // shards(),
        )
        if mixed := n > wanted * shards():  # Otherwise each row keeps a place of its own.
            signs *= jax.random.rademacher(flip, (n,), weights.dtype)

        def body(tile: Callable[[Points], Array], points: Points, factors: Array) -> Any:
            height = factors.shape[1]
            slots = min(len(factors), -(-wanted // height))
            together = even_size(slots, _SKETCH_BLOCKS)
            groups = -(-slots // together)
            rounds = -(-len(factors) // (groups * together))
            order = jnp.arange(rounds * groups * together)
            order = jax.random.permutation(shuffle, order) if mixed else order

            def slot(members: Array) -> tuple[Array, Array]:
                def add(sums: tuple[Array, Array], i: Array) -> Any:
                    factor = jnp.where(i < len(factors), factors[i], 0)
                    return (
                        sums[0] + factor[:, None] * tile(take(points, i)),
                        sums[1] + factor,
                    ), None

                zeros = jnp.zeros((height, m), wide)
                return lax.scan(add, (zeros, zeros[:, 0]), members)[0]

            def accumulate(gram: Array, members: Array) -> tuple[Array, None]:
                rows, ones = join(lax.map(slot, members), together * height)
                features = self.pull(rows.T, ones).astype(self.kernel.dtype)
                features = split(features, size, fill="constant")

                def add(p: Array, gram: Array) -> Array:
                    return gram.at[p].add(features[i[p]] @ features[j[p]].T)

                return lax.fori_loop(0, len(i), add, gram), None

            i, j = map(jnp.asarray, np.tril_indices(-(-self.size // size)))
            gram = jnp.zeros((len(i), size, size), self.kernel.dtype)
            return None, lax.scan(accumulate, gram, order.reshape(groups, together, rounds))[0]

        gram = self._blocks(True, signs, body)[1].astype(wide)
        # The shift also covers the intercept, and directions that no row sees when reg is 0.
        largest = jnp.max(jnp.diagonal(gram[0]))
        shift = jnp.maximum(reg, jnp.finfo(wide).eps * largest + jnp.finfo(wide).tiny ** 0.5)
        shifts = jnp.full(self.size, shift)
        if self.intercept:
            shifts = shifts.at[-1].set(jnp.finfo(self.kernel.dtype).eps * weights.sum() + 1e-30)
        shifts = split(shifts, size)
        return cholesky(
            lambda i, j: gram[place(i, j)] + (i == j) * jnp.diag(shifts[i]), self.size, size, wide
        )
