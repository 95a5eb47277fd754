"""Problems so small that K is held whole, in the widest float type.

One factorisation then solves a system outright. That runs faster than any iteration, and compiles
in a fraction of the time.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..pairwise import Embedded, Points, count, matrix, product
from ..tracing import Device
from ..tracing.meshes import row_axes

_MOST_UNKNOWNS = 1024  # Beyond, tiles in the data's own type and a few steps cost less.


def is_small(unknowns: int) -> bool:
    return unknowns <= _MOST_UNKNOWNS and not row_axes()


class Gram(NamedTuple):
    """K(x, x), whose `values` are at hand if it is small."""

    kernel: Embedded
    x: Points
    values: Float[Array, "n n"] | None

    @classmethod
    def of(cls, device: Device, kernel: Embedded, x: Points) -> "Gram":
        wide = dataclasses.replace(kernel, dtype=jnp.promote_types(kernel.dtype, device.wide))
        return cls(kernel, x, matrix(wide, x, precise=True) if is_small(count(x)) else None)

    def times(self, v: Array, careful: Any = True) -> Array:
        """K v in the type of v. As in `product`, v is first rounded to the kernel's type."""
        if self.values is None:
            return product(self.kernel, self.x, None, v, careful).astype(v.dtype)
        info = jnp.finfo(self.kernel.dtype)
        rounded = lax.reduce_precision(v.astype(self.values.dtype), info.nexp, info.nmant)
        return jnp.tensordot(self.values, rounded, 1).astype(v.dtype)
