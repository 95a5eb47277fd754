"""The ways to compute a tile of kernel values.

A radial kernel needs r² = ‖x − z‖², in units of its lengthscale. There are three forms:

- EXPANDED: ‖x‖² + ‖z‖² − 2⟨x, z⟩ about the mean of z, as one matrix product. It is the fastest,
  and loses eps·R² where the z reach R lengthscales from their mean.
- WIDE: the same with that product in float64, for float32 data. It takes about twice as long.
- DIFFERENCES: Σₐ (xₐ − zₐ)², which is right wherever the points lie, and slow in many dimensions.
"""

import enum
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .. import checks
from ..kernels import RBF, Constant, Kernel, Linear, Periodic, Polynomial, Precomputed, Radial
from ..kernels import Product as KernelProduct
from ..kernels.base import Scaled, Sum, release
from ..kernels.parameters import per_feature
from ..tracing import Device
from .embedding import Embedded, Points, terms
from .matmul import inner_products
from .tiles import scan, split

_TENSOR_CORE_MARGIN = 4  # They truncate their sums where other units round.
UNROLLED = 32  # Features whose differences fuse into one loop.
COMPACT = 4  # The same where the form is all but never taken, and so should compile fast.


class Form(enum.Enum):
    EXPANDED = enum.auto()
    WIDE = enum.auto()
    DIFFERENCES = enum.auto()


class Tiler(eqx.Module):
    """Makes tiles of kernel values in one form: `tile(rows(x), columns(z))`.

    `rows` and `columns` do all the work that is once a point. Their results have one point a row,
    so they can be cut and indexed. The form is accurate for the z that it was chosen for.
    """

    kernel: Embedded
    origins: list[Array | None]
    form: Form = eqx.field(static=True)
    device: Device = eqx.field(static=True)
    unrolled: int = eqx.field(static=True, default=COMPACT)

    @property
    def cancellation(self) -> float:
        """The relative rounding of the terms that cancel in r²."""
        dtype = np.float64 if self.form is Form.WIDE else self.kernel.dtype
        eps = float(np.finfo(dtype).eps) * (_TENSOR_CORE_MARGIN if self._precision else 1)
        return 0.0 if self.form is Form.DIFFERENCES else eps

    @property
    def _precision(self) -> lax.DotAlgorithmPreset | None:
        """Six bfloat16 products have float32's accuracy, and unlike one they use tensor cores."""
        narrow = self.form is Form.EXPANDED and self.kernel.dtype == np.float32
        on_gpu = self.device.platform == "gpu"
        return lax.DotAlgorithmPreset.BF16_BF16_F32_X6 if narrow and on_gpu else None

    def rows(self, x: Points) -> list[Array]:
        return self._lift(x, lambda p, half, one: [half, one, p])

    def columns(self, z: Points) -> list[Array]:
        return self._lift(z, lambda p, half, one: [one, half, p])

    def _lift(self, points: Points, arrange: Callable[..., list[Array]]) -> list[Array]:
        # With −‖·‖²/2 and 1 as two more features, an inner product is −r²/2. They come first, so
        # that it is summed in the same order for (x, z) and (z, x).
        lifted = []
        for (term, x), origin in zip(typed_terms(self.kernel, points), self.origins, strict=True):
            if origin is not None and self.form is not Form.DIFFERENCES:
                x = scaled(term, x, origin, np.float64 if self.form is Form.WIDE else x.dtype)
                half = -0.5 * jnp.sum(x * x, axis=1, keepdims=True)
                x = jnp.concatenate(arrange(x, half, jnp.ones_like(half)), axis=1)
            lifted.append(x)
        return lifted

    def tile(self, rows: list[Array], columns: list[Array]) -> Array:
        dtype = self.kernel.dtype

        def value(term: Kernel, x: Array, z: Array) -> Array:
            if isinstance(term, Periodic) and is_radial(term):
                term = _unit_rbf(dtype)
            if not (isinstance(term, Radial) and is_radial(term)):
                plain = type(term) in PLAIN or self.kernel.x64
                if not plain:
                    term, x, z = _narrowed((term, x, z))
                with jax.enable_x64(plain and self.device.wide == np.float64):
                    values = term.pairwise(x, z)
                values = jnp.asarray(values, dtype)
                name = f"The tile from {type(term).__name__}"
                checks.shape(values, name, (len(x), len(z)), "a kernel gives one scalar a pair")
                return values
            if self.form is Form.DIFFERENCES:
                r2 = _differences(x, z, jnp.abs(term.lengthscale), self.unrolled)
            else:
                r2 = -2 * inner_products(x, z, self._precision).astype(dtype)
            return term.guarded_profile(r2).astype(dtype)

        kernel = release(_in_type(self.kernel))
        parts = zip(terms(kernel, None), rows, columns, strict=True)
        return _combine(kernel, (value(term, x, z) for (term, _), x, z in parts))

    def largest_tile(self, points: Points) -> int | None:
        """The most points a side, where a kernel's own code makes the tile and may be costly."""
        sizes = []
        for term, x in terms(release(self.kernel.kernel), points):
            if term.block_size is not None:
                sizes.append(checks.count(term.block_size, "block_size", 1))
            elif not (is_radial(term) or type(term) in PLAIN):
                # Such code may well hold a number for each feature of each pair.
                pairs = 2 * self.device.workspace // math.prod(x.shape[1:])
                sizes.append(max(math.isqrt(min(pairs, self.device.workspace)), 8))
        return min(sizes, default=None)


PLAIN = (Constant, Linear, Polynomial, Precomputed)


def exact_tiler(device: Device, kernel: Embedded) -> Tiler:
    """The form that is accurate for all points."""
    origins: list[Array | None] = [None for _ in terms(kernel.kernel, None)]
    return Tiler(kernel, origins, Form.DIFFERENCES, device, UNROLLED)


def is_radial(term: Kernel) -> bool:
    own = type(term)
    return own.__call__ in (Radial.__call__, Periodic.__call__) and own.pairwise is Kernel.pairwise


def _narrowed(tree: Any) -> Any:
    """`tree` in the types that JAX has with x64 off."""

    def narrow(leaf: Any) -> Any:
        wide = eqx.is_array(leaf) and leaf.dtype in (np.float64, np.int64)
        return leaf.astype(np.float32 if checks.is_float(leaf) else np.int32) if wide else leaf

    return jax.tree.map(narrow, tree)


def _in_type(kernel: Embedded) -> Kernel:
    """Its parameters in its float type. A table stays as it is, and its tiles are converted."""

    def is_table(node: Any) -> bool:
        return type(node) is Precomputed

    def convert(node: Any) -> Any:
        return node if is_table(node) else checks.cast(node, kernel.dtype)

    return jax.tree.map(convert, kernel.kernel, is_leaf=is_table)


def _unit_rbf(dtype: np.dtype) -> RBF:
    return checks.cast(RBF(), dtype)


def typed_terms(kernel: Embedded, points: Points) -> Iterator[tuple[Any, Array]]:
    """Each term with its points, in the float type; flat points for a radial term."""
    for term, x in terms(_in_type(kernel), checks.cast(points, kernel.dtype)):
        term = release(term)
        if is_radial(term) or type(term) in (Linear, Polynomial):
            x = x.astype(kernel.dtype)
        if isinstance(term, Periodic) and is_radial(term):
            term, x = _unit_rbf(kernel.dtype), jax.vmap(term.wind)(x)
        elif isinstance(term, Radial) and is_radial(term):
            per_feature(term.lengthscale, "lengthscale", x[0])
            x = x.reshape(len(x), -1)
        yield term, x


def _combine(kernel: Kernel, values: Iterator[Array]) -> Array:
    if isinstance(kernel, Sum):
        return _combine(kernel.left, values) + _combine(kernel.right, values)
    if isinstance(kernel, KernelProduct):
        return _combine(kernel.left, values) * _combine(kernel.right, values)
    if isinstance(kernel, Scaled):
        checks.shape(kernel.scale, "scale", (), "it is a scalar")
        return jnp.abs(kernel.scale) * _combine(kernel.kernel, values)
    return next(values)


def scaled(term: Radial, x: Array, origin: Array, dtype: Any) -> Array:
    inverse = 1 / jnp.abs(term.lengthscale).astype(dtype).reshape(1, -1)
    return (x.astype(dtype) - origin.astype(dtype)[None]) * inverse


def _differences(x: Array, z: Array, lengthscale: Array, unrolled: int) -> Array:
    """r², from differences taken before anything is rounded, and with no n × m × d array."""
    d, shared = x.shape[1], lengthscale.size == 1
    inverse = jnp.broadcast_to(1 / lengthscale.ravel(), (d,))

    def add(total: Any, group: tuple[Array, Array, Array]) -> tuple[Array, None]:
        for xs, zs, scale in zip(*group, strict=True):
            difference = xs[:, None] - zs[None, :]
            square = jnp.square(difference if shared else difference * scale)
            total = square if total is None else total + square
        return total, None

    if d <= unrolled:
        r2, _ = add(None, (x.T, z.T, inverse))
    else:
        groups = split((x.T, z.T, inverse), unrolled // 2, fill="constant")
        r2, _ = scan(add, jnp.zeros((len(x), len(z)), x.dtype), groups)
    return r2 * inverse[0] ** 2 if shared else r2
