"""The Gram matrix of a few centres, and coefficients on them."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..pairwise import Embedded, Points, count, matrix, product, take
from ..tracing import Device
from .cholesky import Triangle, cholesky, dense_blocks, tile_size

_MENDERS = 4  # One coefficient in so many makes up for the rounding of the others.
_MENDING_JITTER = 1e-5  # It keeps what they add small beside themselves.


def require_span_fits(m: int, matrices: float) -> None:
    what = f"Working with {m:,} centers"
    checks.fits_in_memory(matrices * m * m, float, what, "Use fewer: memory grows as their square.")


def factorise_span(
    device: Device, kernel: Embedded, centers: Points, jitter: Any
) -> tuple[Array, Triangle]:
    """K(centers, centers) in the widest type, and its factor with `jitter`, or the least above."""
    gram = matrix(kernel.widened(device), centers)
    # A centre with k(x, x) = 0 is the zero function, and any coefficient will do.
    gram = gram + jnp.diag(jnp.diagonal(gram) == 0)
    m, size = len(gram), tile_size(device, len(gram))
    return gram, cholesky(dense_blocks(lax.stop_gradient(gram), size), m, size, device.wide, jitter)


def round_coefficients(
    device: Device, kernel: Embedded, centers: Points, alpha: Float[Array, "m k"]
) -> Float[Array, "m k"]:
    """Wide coefficients in the kernel's type, with as little harm to their function as may be.

    Centres that nearly depend on each other get huge coefficients of opposite signs. Rounding those
    adds smooth bumps to the function, which the smallest coefficients have the digits to take out.
    """
    rounded = alpha.astype(kernel.dtype)
    if kernel.dtype == alpha.dtype:
        return rounded
    kernel, centers, exact = lax.stop_gradient((kernel, centers, alpha))
    info, wide = jnp.finfo(kernel.dtype), kernel.widened(device)
    lost = exact - lax.reduce_precision(exact, info.nexp, info.nmant)
    sizes = jnp.abs(exact) / (jnp.max(jnp.abs(exact), axis=0, keepdims=True) + info.tiny)
    _, rows = lax.top_k(-sizes.max(axis=1).astype(kernel.dtype), -(-count(centers) // _MENDERS))
    _, triangle = factorise_span(device, kernel, take(centers, rows), _MENDING_JITTER)
    mend = triangle.solve(product(wide, take(centers, rows), centers, lost, careful=False))
    return rounded.at[rows].set((alpha[rows] - lost[rows] + mend).astype(kernel.dtype))
