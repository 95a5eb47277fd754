"""The Cholesky factor of K + reg·I, kept for solves, a determinant and variances."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..kernels import Kernel
from ..kernels.base import hold
from ..linalg import Curvature, System, Triangle
from ..linalg.inverse import solve_and_logdet, vetted, weights_logdet, widened
from ..pairwise import (
    Points,
    admit,
    count,
    embed,
    even_size,
    join,
    matrix,
    matrix_diagonal,
    product,
    split,
)
from ..pairwise.tiles import each
from ..solvers.exact import Cholesky
from ..solvers.problem import Point
from ..tracing import Device, compiled, deferred
from .implicit import invert_system

_QUERIES = 1024  # Variances at a time: enough for fast products, and little beside the factor.


class Factor(eqx.Module):
    """K + reg·I in factorised form, from `factor`. It is a pytree."""

    kernel: Kernel
    x: Array
    system: System
    triangle: Triangle

    def solve(self, v: ArrayLike) -> Float[Array, "n ..."]:
        """(K + reg·I)⁻¹ v for `v` of (n,) or (n, k), refined against the kernel. Time n²·k."""
        self._require_single()
        dtype = self.system.kernel.dtype
        columns = checks.floats(checks.columns(v, "v", self.x, "x"), dtype)
        checks.finite(columns, "v")
        if columns.size == 0:
            return jnp.zeros(columns.shape, dtype)
        return refuse_breakdown(_solve(self.system, self.triangle, columns), dtype)

    @property
    def logdet(self) -> Float[Array, ""]:
        """log |K + reg·I|. Its derivative takes time n³ and holds a few n × n matrices."""
        self._require_single()
        return _logdet(self.system, self.triangle)

    def variance(self, z: ArrayLike) -> Float[Array, "..."]:
        """k(z, z) − K(z, x) (K + reg·I)⁻¹ K(x, z), at one point or a batch. Time n² a point.

        It is the posterior variance of a Gaussian process f, and never negative. That of a new
        observation is `reg` more.
        """
        self._require_single()
        queries, dtype = checks.array(z, "z"), self.system.kernel.dtype
        single = queries.shape == self.x.shape[1:]
        _, _, queries = admit(self.kernel, x=self.x, z=queries[None] if single else queries)
        if len(queries) == 0:
            return jnp.zeros(0, dtype)
        queries = checks.floats(queries, dtype) if checks.is_float(queries) else queries
        variance = _variance(self.system, self.triangle, embed(self.kernel, dtype, queries)[1])
        return variance[0] if single else variance

    def _require_single(self) -> None:
        if self.triangle.logdet.ndim:
            raise ValueError(
                f"This is a batch of factors, of shape {self.triangle.logdet.shape}: use it "
                "under jax.vmap."
            )


def factor(
    kernel: Kernel, x: ArrayLike, reg: ArrayLike, *, weights: ArrayLike | None = None
) -> Factor:
    """Factorise K + reg·I once, for `.solve(v)`, `.logdet` and `.variance(z)`.

    Time n³/3 and memory n²/2. With `weights` the matrix is K + diag(reg / weights), as in `ridge`,
    and rows of weight 0 are left out. No jitter is added: a matrix that is not positive definite
    in its float type raises `ValueError`, or gives NaN under a transformation. All three results
    are differentiable in the kernel and in every array. Sharded inputs are gathered.

    >>> posterior = rk.factor(rk.RBF(), [0.0, 1.0], 0.25)
    >>> [round(float(v), 3) for v in posterior.variance([0.0, 100.0])]
    [0.185, 1.0]
    """
    dtype, points = admit(kernel, x=x)
    n = len(points)
    if n == 0:
        raise ValueError(f"x has shape {points.shape}: a factor needs a row.")
    alternative = "ridge with solver=CG() or centers= solves the system without storing K."
    checks.fits_in_memory(0.6 * n * n, dtype, f"factor on {n:,} rows", alternative)
    shift = checks.floats(checks.array(reg, "reg"), dtype)
    checks.shape(shift, "reg", (), "it is a scalar")
    checks.nonnegative(shift, "reg")
    curvature = Curvature(checks.on_device(checks.weights(weights, points, dtype))[:, None])
    points, shift = checks.on_device(points), checks.on_device(shift.reshape(1))
    embedded, features = embed(kernel, dtype, points)
    system = System(embedded, features, curvature, shift, False)
    triangle = _triangle(system)
    refuse_breakdown(triangle.logdet, dtype)
    return Factor(hold(kernel), points, system, triangle)


def refuse_breakdown(result: Array, dtype: Any) -> Array:
    """`result`; but in an eager call, an error in place of NaN."""
    if checks.eager() and checks.known(result) and np.isnan(np.asarray(result)).any():
        raise ValueError(
            f"K + reg·I is singular or not positive definite in {dtype}, as when rows of x repeat "
            f"and reg is tiny. Raise reg{checks.wider(dtype)}, or see whether the kernel passes "
            "check_kernel."
        )
    return result


@jax.custom_jvp
def with_derivatives_of(formula: Array, value: Array) -> Array:
    """`value`, differentiated as an equal `formula`. Under `jit`, only a derivative runs that."""
    return value


@with_derivatives_of.defjvp
def _with_derivatives_of_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value = with_derivatives_of(*primals)
    return value, tangents[0] * jnp.where(jnp.isnan(value), jnp.nan, 1).astype(value.dtype)


def _footprint(system: System, *_: Any) -> int:
    return count(system.x) ** 2


@compiled(gather=True)
def _triangle(system: System) -> Triangle:
    return _factorise(lax.stop_gradient(system))


@deferred(_footprint)
def _factorise(device: Device, system: System) -> Triangle:
    weights = system.curvature.values[:, 0]
    diagonal = weights * matrix_diagonal(system.kernel, system.x) + system.shift[:, 0]
    valid = (weights.min() >= 0) & (weights.max() > 0) & (system.reg[0] >= 0)
    return vetted(system.factorise(None), jnp.where(valid, diagonal, jnp.nan))


@compiled(gather=True)
def _solve(system: System, triangle: Triangle, v: Array) -> Array:
    """(W K + reg)⁻¹ W v, which is smooth where a weight is 0."""
    weights, columns = system.curvature.values, v.reshape(len(v), -1)
    held = lax.stop_gradient(system)
    solves = invert_system(held, Cholesky(), triangle, checks.key(None))
    forward, transposed = (
        lambda _, rhs, solve=solve: solve(Point(rhs, jnp.zeros_like(rhs[0]))).coefficients
        for solve in solves
    )

    def apply(alpha: Array) -> Array:
        return system.shift * alpha + weights * product(system.kernel, system.x, None, alpha)

    solved = lax.custom_linear_solve(apply, weights * columns, forward, transposed)
    return solved.reshape(v.shape) * jnp.where(jnp.isnan(triangle.logdet), jnp.nan, 1)


@compiled(gather=True)
def _logdet(system: System, triangle: Triangle) -> Array:
    return with_derivatives_of(_smooth_logdet(system), triangle.logdet - weights_logdet(system))


@deferred(_footprint)
def _smooth_logdet(device: Device, system: System) -> Array:
    wide = widened(device, system)
    _, logdet = solve_and_logdet(wide, jnp.zeros_like(wide.shift))
    return logdet.astype(system.kernel.dtype)


@compiled(gather=True)
def _variance(system: System, triangle: Triangle, z: Points) -> Array:
    def explained(queries: Points) -> Array:
        cross = matrix(system.kernel, queries, system.x, precise=True).T
        # The value needs one substitution, and the formula a refined solve.
        whitened = _whiten(*lax.stop_gradient((triangle, system.curvature.root(cross))))
        return with_derivatives_of(jnp.sum(cross * _solve(system, triangle, cross), 0), whitened)

    m = count(z)
    parts = split(z, even_size(m, _QUERIES))
    variance = matrix_diagonal(system.kernel, z) - join(each(explained, parts), m)
    return with_derivatives_of(variance, jnp.maximum(variance, 0))


@deferred(lambda triangle, v: v.size)
def _whiten(device: Device, triangle: Triangle, v: Array) -> Array:
    """‖L⁻¹ v‖² for each column."""
    squares = jnp.sum(triangle.forward(v) ** 2, axis=0)
    return jnp.where(jnp.isnan(triangle.logdet), jnp.nan, squares)
