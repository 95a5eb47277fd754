"""The linear system behind every fit on all the data, and the ways to invert it.

With W the curvature of the loss at each row (for ridge, the weights) and R = √W, it is

    (R K R + shift) β + R b = rhs,    Σᵢ (R β)ᵢ = 0,

where the intercept b and its constraint may be absent. Nothing is divided by W.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..pairwise import Embedded, Points, count, matrix, split, take, transposed_times
from ..progress import pressed
from ..tracing import Device
from .cholesky import Triangle, cholesky, dense_blocks, tile_size
from .gram import Gram, is_small
from .lapack import lower_factor, substitute
from .lowrank import LowRank

type Operator = Callable[[Array], Array]

# Woodbury's formula cancels by λmax / shift, so its shift stays this many eps above λmax.
_WOODBURY_FLOOR = 4
_REFINEMENTS = 2  # Of a direct solution, to take its jitter out.
_MOST_JITTER = 2e-6  # They could not take out more, where float32 is the widest type.
_INTERPOLATION_JITTER = 1e-9  # With less, the rounding of float32 targets swamps the coefficients.


class Curvature(NamedTuple):
    """A positive semi-definite k × k matrix a row, by its eigenvalues and eigenvectors.

    Without `vectors` it is one number a row, `values` of shape (n, 1), for all the columns alike.
    """

    values: Float[Array, "n k"]
    vectors: Float[Array, "n k k"] | None = None

    def times(self, v: Float[Array, "n k"], values: Array | None = None) -> Float[Array, "n k"]:
        """W v; or, with other eigenvalues, that function of W times v."""
        values = self.values if values is None else values
        if self.vectors is None:
            return values * v
        coordinates = values * jnp.sum(self.vectors * v[:, :, None], axis=1)
        return jnp.sum(self.vectors * coordinates[:, None, :], axis=2)

    def root(self, v: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """R v."""
        return self.times(v, jnp.sqrt(self.values))

    def matrices(self, values: Array | None = None) -> Float[Array, "n c c"]:
        """W, or that function of it, with c = 1 where the columns are separate."""
        values = self.values if values is None else values
        if self.vectors is None:
            return values[:, :, None]
        return jnp.einsum("nae,ne,nbe->nab", self.vectors, values, self.vectors)

    def diagonals(self) -> Float[Array, "n c"]:
        """The curvature of each output on its own."""
        return jnp.diagonal(self.matrices(), axis1=1, axis2=2)


class System(eqx.Module):
    """R K R + reg. `reg` is one number for all columns, or one for each."""

    kernel: Embedded
    x: Points
    curvature: Curvature
    reg: Float[Array, " k"]
    intercept: bool = eqx.field(static=True)

    @property
    def coupled(self) -> bool:
        return self.curvature.vectors is not None

    @property
    def small(self) -> bool:
        return is_small(self.curvature.values.size)

    @property
    def shift(self) -> Float[Array, "n k"]:
        """`reg`; but 1 in a row that would otherwise be all zero."""
        reg = self.reg[None]
        return jnp.where((reg > 0) | (self.curvature.values > 0), reg, 1)

    def apply(self, gram: Gram, beta: Array, careful: Any = False) -> Array:
        """(R K R + shift) β."""
        root = self.curvature.root
        return root(gram.times(root(beta), careful).astype(beta.dtype)) + self.shift * beta

    def solve_directly(
        self, gram: Gram, rhs: Array, total: Array, start: Any = 0, solving: Any = True
    ) -> Array:
        """β with Σ R β = `total`, for a `small` system with one `reg`; or NaN.

        Unless `solving`, it only gives `start` that total.
        """
        assert gram.values is not None
        wide, size = gram.values.dtype, self.curvature.values.size
        roots = self.curvature.matrices(jnp.sqrt(self.curvature.values).astype(wide))
        pairs = jnp.sum(roots[:, :, None, None] * roots.mT[None, None], axis=-1)
        whole = (pairs * gram.values[:, None, :, None]).reshape(size, size)
        # The jitter is what rounding may take from a singular matrix. It shows only in data of the
        # same float type, and there a few refinements take it out again.
        jitter = min(2 * (size + 4) * float(jnp.finfo(wide).eps), _MOST_JITTER)
        narrow = wide != self.kernel.dtype
        if narrow:
            jitter = jnp.where(self.reg[0] > 0, jitter, _INTERPOLATION_JITTER).astype(wide)
        diagonal = (whole + self.shift.reshape(-1, 1)) * (1 + jitter)
        lower = lower_factor(jnp.where(jnp.eye(size, dtype=bool), diagonal, whole).T)

        def inverse(v: Array) -> Array:
            halfway = substitute(lower, v.reshape(size, -1))
            return substitute(lower, halfway, transposed=True).reshape(v.shape)

        invert, adjust = self.constrained(inverse, rhs)
        beta = adjust(invert(rhs), total)
        for _ in range(0 if narrow else _REFINEMENTS):
            beta += invert(rhs - self.apply(gram, beta))
        return jnp.where(solving, beta, adjust(start + jnp.zeros_like(rhs), total))

    def factorise(
        self, jitter: Any = 0.0, label: str | None = None, roots: Array | None = None
    ) -> Triangle:
        """Its Cholesky factor, for one `reg`, built tile by tile straight from the kernel.

        `roots` may stand in for R.
        """
        n, dtype = count(self.x), self.kernel.dtype
        # The factor may leave this deferred function, so its shape cannot depend on the platform
        # that a program is exported for.
        size = tile_size(Device(jax.default_backend()), n)
        given = jnp.sqrt(self.curvature.values) if roots is None else roots
        points, root, shift = split(
            (self.x, given[:, 0].astype(dtype), self.shift[:, 0].astype(dtype)), size
        )

        def block(i: Array, j: Array) -> Array:
            tile = matrix(self.kernel, take(points, i), take(points, j), precise=True)
            tile = jnp.where(pressed(label, i + j), jnp.nan, tile)  # A breakdown ends it.
            return root[i][:, None] * tile * root[j][None, :] + (i == j) * jnp.diag(shift[i])

        return cholesky(block, n, size, dtype, jitter)

    def woodbury(self, device: Device, low: LowRank) -> Operator:
        """v ↦ (R F Fᵀ R + μ)⁻¹ v, for K ≈ F Fᵀ. What F leaves of K's diagonal joins reg in μ."""
        factor, weights = low.factor, self.curvature.matrices().astype(self.kernel.dtype)
        blocks, block, n = factor.shape
        # Laid out before the loops, so that XLA sees that a derivative's are the fit's own.
        classes, weights = weights.shape[1], weights.reshape(n, -1).T

        # The inner matrix Fᵀ W F is ordered by block of F, then class, then column of the block.
        def inner_tile(i: Array, j: Array) -> Array:
            def one(weight: Array) -> Array:
                return (factor[i] * weight[None, :]) @ factor[j].T

            tiles = lax.map(one, weights).reshape(classes, classes, block, block)
            return tiles.transpose(0, 2, 1, 3).reshape(classes * block, -1)

        def fill(i: Array, inner: Array) -> Array:
            return lax.fori_loop(0, i + 1, lambda j, a: a.at[i, :, j].set(inner_tile(i, j)), inner)

        size = classes * block
        inner = jnp.zeros((blocks, size, blocks, size), factor.dtype)
        inner = lax.fori_loop(0, low.blocks, fill, inner).reshape(blocks * size, -1)
        rows = self.curvature.values.max(axis=1)
        mu = self.reg + jnp.sum(rows * low.leftover) / jnp.maximum(jnp.sum(rows > 0), 1)
        largest = jnp.max(jnp.sum(jnp.abs(inner[:size, :size]), axis=1))
        mu = jnp.maximum(mu, _WOODBURY_FLOOR * jnp.finfo(factor.dtype).eps * largest)
        mu = jnp.where(mu > 0, mu, 1)

        def factorise(mu: Array) -> Triangle:
            shifted = inner.astype(device.wide) + mu * jnp.eye(len(inner), dtype=device.wide)
            size = min(tile_size(device, len(inner)), -(-len(inner) // 2))
            return cholesky(dense_blocks(shifted, size), len(inner), size, device.wide)

        triangles = lax.map(factorise, mu)

        def solve_inner(u: Array) -> Array:
            if len(mu) == 1:
                return jax.tree.map(lambda a: a[0], triangles).solve(u)
            return lax.map(lambda pair: pair[0].solve(pair[1][:, None])[:, 0], (triangles, u.T)).T

        def precondition(v: Array) -> Array:
            k, flat = v.shape[1], factor.reshape(-1, n)
            u = flat @ self.curvature.root(v).astype(factor.dtype)
            u = u.reshape(blocks, block, classes, -1).transpose(0, 2, 1, 3)
            u = solve_inner(u.reshape(blocks * size, -1)).reshape(u.shape)
            u = u.transpose(0, 2, 1, 3).reshape(-1, k).astype(factor.dtype)
            return (v - self.curvature.root(transposed_times(flat, u).astype(v.dtype))) / mu[None]

        return precondition

    def intercept_of(self, residual: Array) -> Float[Array, " k"]:
        """The b for which R b takes the most out of `residual`; 0 without an intercept."""
        if not self.intercept:
            return jnp.zeros_like(residual[0])
        total = self.curvature.matrices().sum(axis=0).astype(residual.dtype)
        return _solve_small(total, self.curvature.root(residual).sum(axis=0), self.kernel.dtype)

    def without_intercept(self, residual: Array) -> Array:
        """`residual`, less R b for the best b."""
        if not self.intercept:
            return residual
        b = jnp.broadcast_to(self.intercept_of(residual)[None], residual.shape)
        return residual - self.curvature.root(b)

    def constrained(self, precondition: Operator, like: Array) -> tuple[Operator, Callable]:
        """A preconditioner whose results keep Σ R β = 0, and (β, total) ↦ a β with that total."""
        if not self.intercept:
            return precondition, lambda beta, total: beta
        k = like.shape[1]
        units = jnp.eye(k, dtype=like.dtype) if self.coupled else jnp.ones((1, k), like.dtype)

        def response(unit: Array) -> tuple[Array, Array]:
            beta = precondition(self.curvature.root(jnp.broadcast_to(unit[None], like.shape)))
            return beta, self.curvature.root(beta).sum(axis=0)

        responses, totals = lax.map(response, units)

        def adjust(beta: Array, total: Any) -> Array:
            missing = total - self.curvature.root(beta).sum(axis=0)
            if self.coupled:
                amounts = _solve_small(totals.T, missing, self.kernel.dtype)
                return beta + jnp.tensordot(amounts, responses, 1)
            return beta + responses[0] * jnp.where(totals != 0, missing[None] / totals, 0)

        return lambda v: adjust(precondition(self.without_intercept(v)), 0), adjust


def _solve_small(a: Array, v: Array, dtype: Any) -> Array:
    """a⁺ v. A softmax is flat along equal intercepts, and those stay 0."""
    if len(a) == 1:
        return jnp.where(a[0] > 0, v / a[0], 0)
    return jnp.linalg.pinv(a, rtol=100 * jnp.finfo(dtype).eps) @ v
