"""The ways to compute a tile of kernel values, and the choice of the fastest accurate one.

A radial kernel needs r² = ‖x − z‖², in units of its lengthscale. There are three forms:

- EXPANDED: ‖x‖² + ‖z‖² − 2⟨x, z⟩ about the mean of z, as one matrix product. It is the fastest,
  and loses eps·R² where the z reach R lengthscales from their mean.
- WIDE: the same with that product in float64, for float32 data. It takes about twice as long.
- DIFFERENCES: Σₐ (xₐ − zₐ)², which is right wherever the points lie, and slow in many dimensions.

An x far beyond the z is far from each of them, and then the error is small beside r² itself. So
the choice looks at z alone, and one query never changes the answer to another.

The coefficients of a fit with little regularisation are large and cancel, so that K v can lose
digits that K itself has. That is estimated from z and v, and then all of it is done in float64.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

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
from ..tracing.meshes import over_rows
from .embedding import Embedded, Points, cost, count, take, terms
from .matmul import inner_products
from .tiles import each, even_size, scan, split

Result = TypeVar("Result")

# The worst error that a form may leave in a kernel value, as a share of k(x, x), by float size.
_VALUE_ERROR = {4: 8e-5, 8: 1e-11}
# The same for values that a factorisation will amplify.
_PRECISE_ERROR = {4: 1e-6, 8: 1e-11}
# The typical error that a form may leave in K v, as a share of its spread.
_PRODUCT_ERROR = {4: 1e-4, 8: 2e-8}
_WITNESSES, _WITNESS_WIDTH = 16, 2**17  # The rows of K v that show it, and their tiles' columns.

# DIFFERENCES alone, which compiles fastest, serves up to this many features, rows, or operations.
_FEW_FEATURES = {"cpu": 2, "gpu": 32, "tpu": 8}
_FEW_ROWS = 4
_LITTLE_WORK = 2**21
_TENSOR_CORE_MARGIN = 4  # They truncate their sums where other units round.
_WIDE_FEATURES = 5  # From here WIDE beats DIFFERENCES.
_UNROLLED = 32  # Features whose differences fuse into one loop.
_COMPACT = 4  # The same where the form is all but never taken, and so should compile fast.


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
    unrolled: int = eqx.field(static=True, default=_COMPACT)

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
        for (term, x), origin in zip(_terms(self.kernel, points), self.origins, strict=True):
            if origin is not None and self.form is not Form.DIFFERENCES:
                x = _scaled(term, x, origin, np.float64 if self.form is Form.WIDE else x.dtype)
                half = -0.5 * jnp.sum(x * x, axis=1, keepdims=True)
                x = jnp.concatenate(arrange(x, half, jnp.ones_like(half)), axis=1)
            lifted.append(x)
        return lifted

    def tile(self, rows: list[Array], columns: list[Array]) -> Array:
        dtype = self.kernel.dtype

        def value(term: Kernel, x: Array, z: Array) -> Array:
            if isinstance(term, Periodic) and _is_radial(term):
                term = _unit_rbf(dtype)
            if not (isinstance(term, Radial) and _is_radial(term)):
                plain = type(term) in _PLAIN or self.kernel.x64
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

        kernel = release(checks.cast(self.kernel.kernel, dtype))
        parts = [term for term, _ in terms(kernel, None)]
        return _combine(kernel, map(value, parts, rows, columns))

    def largest_tile(self, points: Points) -> int | None:
        """The most points a side, where a kernel's own code makes the tile and may be costly."""
        sizes = []
        for term, x in terms(release(self.kernel.kernel), points):
            if term.block_size is not None:
                sizes.append(checks.count(term.block_size, "block_size", 1))
            elif not (_is_radial(term) or type(term) in _PLAIN):
                # Such code may well hold a number for each feature of each pair.
                pairs = 2 * self.device.workspace // math.prod(x.shape[1:])
                sizes.append(max(math.isqrt(min(pairs, self.device.workspace)), 8))
        return min(sizes, default=None)


_PLAIN = (Constant, Linear, Polynomial, Precomputed)


def with_best_form(
    device: Device,
    kernel: Embedded,
    n: int,
    z: Points,
    body: Callable[[Tiler], Result],
    *,
    precise: bool = False,
    v: Array | None = None,
    careful: Any = True,
) -> Result:
    """`body(tiler)` in the fastest form that is accurate between n points and `z`.

    `precise` asks for values about as good as rounding allows. With `v`, and while `careful`
    holds, the form is also accurate for K v, and its tiles may be wider than the kernel's type.
    Call it inside a deferred function.
    """
    parts = list(_terms(kernel, z))
    origins = [lax.stop_gradient(x.mean(axis=0)) if _is_radial(t) else None for t, x in parts]
    guarded = v is not None and careful is not False
    candidates = _candidates(device, kernel, n, z, precise, guarded)
    rare = any(
        form is Form.WIDE or form is Form.EXPANDED and t != kernel.dtype for form, t in candidates
    )
    unrolled = _COMPACT if rare else _UNROLLED
    tilers = [
        Tiler(dataclasses.replace(kernel, dtype=dtype), origins, form, device, unrolled)
        for form, dtype in candidates
    ]
    if len(tilers) == 1:
        return body(tilers[0])

    size, errors = kernel.dtype.itemsize, jnp.zeros(len(tilers) - 1, kernel.dtype)
    eps = np.array([tiler.cancellation for tiler in tilers[:-1]])
    for (term, x), origin in zip(parts, origins, strict=True):
        if origin is not None and eps.any():
            errors += _errors(*lax.stop_gradient((term, x, origin)), eps)
    strict = precise | (eps < np.finfo(kernel.dtype).eps)
    accurate = errors <= np.where(strict, _PRECISE_ERROR[size], _VALUE_ERROR[size])
    if v is not None and guarded:
        # A typical value is off by a thirtieth of the bound on the worst, and by its own rounding.
        typical = errors / 30 + np.array([np.finfo(t.kernel.dtype).eps for t in tilers[:-1]])
        noise = _product_noise(*lax.stop_gradient((tilers[0], z, v)))
        accurate &= ~(careful & (typical * noise > _PRODUCT_ERROR[size]))
    index = _batch_maximum(jnp.argmax(jnp.append(accurate, True)))
    # Checkpoints keep the forms that are not taken from filling memory for a derivative.
    run = jax.checkpoint(body, prevent_cse=False) if device.differentiated else body
    return lax.switch(index, [functools.partial(run, tiler) for tiler in tilers])


def exact_tiler(device: Device, kernel: Embedded) -> Tiler:
    """The form that is accurate for all points."""
    origins: list[Array | None] = [None for _ in terms(kernel.kernel, None)]
    return Tiler(kernel, origins, Form.DIFFERENCES, device, _UNROLLED)


def _candidates(
    device: Device, kernel: Embedded, n: int, z: Points, precise: bool, guarded: bool
) -> list[tuple[Form, np.dtype]]:
    """The forms worth compiling, with their float types: fastest first, and last the surest."""
    parts, own = list(_terms(kernel, z)), kernel.dtype
    features = max((x.shape[1] for term, x in parts if _is_radial(term)), default=0)
    # A user's own code is run in the type that the user gave.
    ours = all(_is_radial(term) or type(term) in _PLAIN for term, _ in parts)
    widest = np.promote_types(own, device.wide) if guarded and ours else own
    last = [(Form.DIFFERENCES, widest)]
    if min(n, count(z)) <= _FEW_ROWS or n * count(z) * cost(kernel, z) <= _LITTLE_WORK:
        return last
    expanded = [(Form.EXPANDED, own)] if features > _FEW_FEATURES[device.platform] else []
    if not expanded or features < _WIDE_FEATURES or own.itemsize >= device.wide.itemsize:
        return expanded + ([(Form.DIFFERENCES, own)] if widest != own else []) + last
    wide = (Form.WIDE, own) if widest == own else (Form.EXPANDED, widest)
    return ([] if precise else expanded) + [wide] + last


def _errors(term: Any, z: Array, origin: Array, eps: np.ndarray) -> Array:
    """For an expansion at each `eps`, a bound on a kernel value's error, as a share of k(x, x).

    A profile that is positive definite in every dimension is steepest at 0. Looking at it there
    also tells a cusp, which turns an error of 1e-6 in r² into one of 1e-3, from a smooth peak.
    """
    reach = jnp.max(jnp.sum(_scaled(term, z, origin, z.dtype) ** 2, axis=1))
    r2 = (1.5 * math.sqrt(z.shape[1] + 4) * eps).astype(z.dtype) * reach
    peak = term.profile(jnp.zeros_like(r2))
    return jnp.abs(term.profile(r2) / peak - 1) + r2 / 16  # The last keeps it from rounding to 0.


def _product_noise(tiler: Tiler, z: Points, v: Array) -> Array:
    """How many times K v magnifies independent relative errors in K, against its own spread."""
    witnesses = take(z, np.arange(0, count(z), -(-count(z) // _WITNESSES)))
    rows = tiler.rows(witnesses)
    v = v / jnp.maximum(jnp.max(jnp.abs(v), axis=0, keepdims=True), jnp.finfo(v.dtype).tiny)

    def moments(part: tuple[Points, Array]) -> Array:
        values = tiler.tile(rows, tiler.columns(part[0]))
        return jnp.stack([values**2 @ part[1] ** 2, values @ part[1]])

    def local(z: Points, v: Array) -> tuple[None, Array]:
        size = even_size(len(v), _WITNESS_WIDTH)
        return None, each(moments, (split(z, size), split(v, size, fill="constant"))).sum(axis=0)

    squares, sums = over_rows(local, z, v)[1]
    noise, signal = jnp.mean(squares, axis=0), jnp.var(sums, axis=0)
    return jnp.sqrt(jnp.max(jnp.where(noise > 0, noise / signal, 0)))


@jax.custom_batching.custom_vmap
def _batch_maximum(index: Array) -> Array:
    """One choice for a whole `vmap`, which would otherwise compute every form."""
    return index


@_batch_maximum.def_vmap
def _batch_maximum_vmap(size: int, mapped: Any, index: Array) -> tuple[Array, bool]:
    return _batch_maximum(index.max(axis=0) if mapped[0] else index), False


def _is_radial(term: Kernel) -> bool:
    own = type(term)
    return own.__call__ in (Radial.__call__, Periodic.__call__) and own.pairwise is Kernel.pairwise


def _narrowed(tree: Any) -> Any:
    """`tree` in the types that JAX has with x64 off."""

    def narrow(leaf: Any) -> Any:
        wide = eqx.is_array(leaf) and leaf.dtype in (np.float64, np.int64)
        return leaf.astype(np.float32 if checks.is_float(leaf) else np.int32) if wide else leaf

    return jax.tree.map(narrow, tree)


def _unit_rbf(dtype: np.dtype) -> RBF:
    return checks.cast(RBF(), dtype)


def _terms(kernel: Embedded, points: Points) -> Iterator[tuple[Any, Array]]:
    """Each term with its points, in the float type; flat points for a radial term."""
    for term, x in terms(*checks.cast((kernel.kernel, points), kernel.dtype)):
        term = release(term)
        if _is_radial(term) or type(term) in (Linear, Polynomial):
            x = x.astype(kernel.dtype)
        if isinstance(term, Periodic) and _is_radial(term):
            term, x = _unit_rbf(kernel.dtype), jax.vmap(term.wind)(x)
        elif isinstance(term, Radial) and _is_radial(term):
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


def _scaled(term: Radial, x: Array, origin: Array, dtype: Any) -> Array:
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
