"""K(x, x) for a solver that multiplies by it again and again: held whole, stored, or not at all.

A small K is held whole in the widest float type. One factorisation then solves a system outright,
which runs faster than any iteration, and compiles in a fraction of the time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import checks
from ..pairwise import Embedded, Points, cost, count, matrix, product, take
from ..pairwise.products import is_accurate, stored_product
from ..tracing import Device
from ..tracing.meshes import row_axes

_MOST_UNKNOWNS = 1024  # Beyond, tiles in the data's own type and a few steps cost less.
_STORED_SHARE = 1 / 20  # Of the memory, that the lower half of K may take.
_STORED_COST = 4  # From this many features, reading a value beats computing it.
_BATCH_COST = 33  # The same on an accelerator; and, times their number, in place of batches.


def is_small(unknowns: int) -> bool:
    return unknowns <= _MOST_UNKNOWNS and not row_axes()


class Gram(NamedTuple):
    """With neither `values` nor `stored`, each product computes K afresh."""

    device: Device
    kernel: Embedded
    x: Points
    values: Float[Array, "n n"] | None = None
    stored: Callable[[Array], Array] | None = None

    @classmethod
    def of(cls, device: Device, kernel: Embedded, x: Points, batches: int = 1) -> "Gram":
        """Whole if it is small, and otherwise as `kept`."""
        if not is_small(count(x)):
            return cls.kept(device, kernel, x, batches)
        return cls(device, kernel, x, matrix(kernel.widened(device), x, precise=True))

    @classmethod
    def kept(cls, device: Device, kernel: Embedded, x: Points, batches: int = 1) -> "Gram":
        """Stored, where that fits and beats computing one of so many batches again."""
        least = _STORED_COST if device.platform == "cpu" and batches == 1 else _BATCH_COST * batches
        costly = cost(kernel, x) >= least
        fits = checks.affordable(count(x) ** 2 / 2, kernel.dtype, _STORED_SHARE)
        worth = costly and fits and not (row_axes() or device.differentiated)
        return cls(device, kernel, x, stored=stored_product(device, kernel, x) if worth else None)

    def times(self, v: Array, careful: Any = True, rows: Array | None = None) -> Array:
        """K v, or its `rows`, in the type of v. `careful` and the rounding of v are `product`'s."""
        chosen = slice(None) if rows is None else rows
        if self.values is not None:
            info = jnp.finfo(self.kernel.dtype)
            rounded = lax.reduce_precision(v.astype(self.values.dtype), info.nexp, info.nmant)
            return jnp.tensordot(self.values[chosen], rounded, 1).astype(v.dtype)

        def fresh() -> Array:
            others = None if rows is None else self.x
            return product(self.kernel, take(self.x, chosen), others, v, careful).astype(v.dtype)

        if self.stored is None or careful is True:
            return fresh()
        if careful is False:
            return self._recalled(v)[chosen]
        return lax.cond(careful, fresh, lambda: self._recalled(v)[chosen])

    def confirmed_times(self, v: Array) -> Array:
        """A careful K v, from the stored K wherever a few exact rows confirm that.

        It rounds otherwise than `times`, so a solver must keep to one of the two.
        """
        if self.stored is None:
            return self.times(v)
        image = self._recalled(v)
        accurate = is_accurate(self.device, self.kernel, self.x, v, image)
        return lax.cond(accurate, lambda: image, lambda: self.times(v))

    def _recalled(self, v: Array) -> Array:
        assert self.stored is not None
        return self.stored(v.reshape(len(v), -1)).reshape(v.shape).astype(v.dtype)
