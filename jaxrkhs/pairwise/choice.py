"""The choice of the fastest form that is accurate, made from the points at run time.

An x far beyond the z is far from each of them, and then the error is small beside r² itself. So
the choice looks at z alone, and one query never changes the answer to another.

The coefficients of a fit with little regularisation are large and cancel, so that K v can lose
digits that K itself has. That is estimated from z and v, and then all of it is done in float64.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ..tracing import Device
from ..tracing.meshes import over_rows
from .embedding import Embedded, Points, cost, count, take
from .forms import COMPACT, PLAIN, UNROLLED, Form, Tiler, is_radial, scaled, typed_terms
from .tiles import each, even_size, split

# The worst error that a form may leave in a kernel value, as a share of k(x, x), by float size.
_VALUE_ERROR = {4: 8e-5, 8: 1e-11}
# The same for values that a factorisation will amplify.
_PRECISE_ERROR = {4: 1e-6, 8: 1e-11}
# The typical error that a form may leave in K v, as a share of its spread.
PRODUCT_ERROR = {4: 1e-4, 8: 2e-8}
_WITNESSES, _WITNESS_WIDTH = 16, 2**16  # Pairs of rows that show it, and their tiles' columns.

# DIFFERENCES alone, which compiles fastest, serves up to this many features, rows, or operations.
_FEW_FEATURES = {"cpu": 2, "gpu": 32, "tpu": 8}
_FEW_ROWS = 4
_FEW_LONG_ROWS = 64  # With many features, expanding so few points costs more than their pairs do.
_TINY_WORK, _TINY_DIFFERENTIATED_WORK = 2**19, 2**14  # Its derivative has a sum for each feature.
_LITTLE_WORK = 2**21  # Up to here, an expansion may as well be in float64.
_WIDE_FEATURES = 5  # From here WIDE beats DIFFERENCES.


def with_best_form[Result](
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
    guarded, work = v is not None and careful is not False, n * count(z) * cost(kernel, z)
    widest = _widest(device, kernel, z) if guarded else kernel.dtype
    if work <= _LITTLE_WORK and widest != kernel.dtype:  # That costs less than finding out.
        kernel, guarded = kernel.widened(device), False
    parts = list(typed_terms(kernel, z))
    origins = [lax.stop_gradient(x.mean(axis=0)) if is_radial(t) else None for t, x in parts]
    candidates = _candidates(device, kernel, n, z, precise, widest)
    rare = any(
        form is Form.WIDE or form is Form.EXPANDED and (t != kernel.dtype or work <= _LITTLE_WORK)
        for form, t in candidates
    )
    unrolled = COMPACT if rare else UNROLLED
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
            errors += _errors(*lax.stop_gradient((term, x, origin)), eps, device.differentiated)
    strict = precise | (eps < np.finfo(kernel.dtype).eps)
    accurate = errors <= np.where(strict, _PRECISE_ERROR[size], _VALUE_ERROR[size])
    if v is not None and guarded:
        # A typical value is off by a thirtieth of the bound on the worst, and by its own rounding.
        typical = errors / 30 + np.array([np.finfo(t.kernel.dtype).eps for t in tilers[:-1]])
        noise = _product_noise(*lax.stop_gradient((tilers[0], z, v)))
        accurate &= ~(careful & (typical * noise > PRODUCT_ERROR[size]))
    index = _batch_maximum(jnp.argmax(jnp.append(accurate, True)))
    # Checkpoints keep the forms that are not taken from filling memory for a derivative.
    run = jax.checkpoint(body, prevent_cse=False) if device.differentiated else body
    return lax.switch(index, [functools.partial(run, tiler) for tiler in tilers])


def _widest(device: Device, kernel: Embedded, z: Points) -> np.dtype:
    """A user's own code is run in the type that the user gave."""
    ours = all(is_radial(term) or type(term) in PLAIN for term, _ in typed_terms(kernel, z))
    return np.promote_types(kernel.dtype, device.wide) if ours else kernel.dtype


def _candidates(
    device: Device, kernel: Embedded, n: int, z: Points, precise: bool, widest: np.dtype
) -> list[tuple[Form, np.dtype]]:
    """The forms worth compiling, with their float types: fastest first, and last the surest."""
    own, work = kernel.dtype, n * count(z) * cost(kernel, z)
    features = max((x.shape[1] for t, x in typed_terms(kernel, z) if is_radial(t)), default=0)
    last = [(Form.DIFFERENCES, widest)]
    little = work <= _LITTLE_WORK
    tiny = work <= (_TINY_DIFFERENTIATED_WORK if device.differentiated else _TINY_WORK)
    widens = features >= _WIDE_FEATURES and device.wide == np.float64
    rows = _FEW_LONG_ROWS if little and features > UNROLLED else _FEW_ROWS
    if min(n, count(z)) <= rows or tiny or little and not widens:
        return last
    expanded = [(Form.EXPANDED, own)] if features > _FEW_FEATURES[device.platform] else []
    if not (expanded and widens) or own == device.wide:
        return expanded + ([(Form.DIFFERENCES, own)] if widest != own else []) + last
    wide = [(Form.WIDE, own) if widest == own else (Form.EXPANDED, widest)]
    return ([] if precise or little else expanded) + wide + last


def _errors(term: Any, z: Array, origin: Array, eps: np.ndarray, differentiated: bool) -> Array:
    """For an expansion at each `eps`, a bound on a kernel value's error, as a share of k(x, x).

    A profile that is positive definite in every dimension is steepest at 0. Looking at it there
    also tells a cusp, which turns an error of 1e-6 in r² into one of 1e-3, from a smooth peak. The
    slope of a cusp is no safer where all points are close, so a derivative gains nothing from that.
    """
    reach = jnp.max(jnp.sum(scaled(term, z, origin, z.dtype) ** 2, axis=1), initial=differentiated)
    r2 = (1.5 * math.sqrt(z.shape[1] + 4) * eps).astype(z.dtype) * reach
    peak = term.profile(jnp.zeros_like(r2))
    return jnp.abs(term.profile(r2) / peak - 1) + r2 / 16  # The last keeps it from rounding to 0.


def witnesses(v: Array) -> tuple[Array, Array]:
    """Rows that speak for K v, in two halves; and Σ v² over the stretch that each half shares out.

    The first half is evenly spaced. The second has the largest v of each stretch, as a small
    cluster with huge coefficients can hold most of the error.
    """
    size = -(-len(v) // _WITNESSES)
    squares = split(v**2, size, fill="constant")
    starts = np.arange(0, len(v), size, dtype=np.int32)
    largest = starts + lax.argmax(squares.sum(axis=2), 1, np.int32)
    return jnp.concatenate([starts, largest]), squares.sum(axis=1)


def _product_noise(tiler: Tiler, z: Points, v: Array) -> Array:
    """How many times K v magnifies independent relative errors in K, against its own spread.

    The square of that noise is the mean over i of Σⱼ Kᵢⱼ² vⱼ². One half of the `witnesses` samples
    the i in it, and the other the j.
    """
    v = v / jnp.maximum(jnp.max(jnp.abs(v), axis=0, keepdims=True), jnp.finfo(v.dtype).tiny)
    chosen, masses = witnesses(v)
    rows = tiler.rows(take(z, chosen))

    def moments(part: tuple[Points, Array]) -> Array:
        values = tiler.tile(rows, tiler.columns(part[0]))
        return jnp.stack([values**2 @ part[1] ** 2, values @ part[1]])

    def local(z: Points, v: Array) -> tuple[None, Array]:
        size = even_size(len(v), _WITNESS_WIDTH)
        return None, each(moments, (split(z, size), split(v, size, fill="constant"))).sum(axis=0)

    half, with_ones = len(masses), jnp.hstack([v, jnp.ones_like(v[:, :1])])
    squares, sums = over_rows(local, z, with_ones)[1]
    noise = jnp.maximum(squares[:half, :-1].mean(axis=0), squares[half:, -1] @ masses / len(v))
    return jnp.sqrt(jnp.max(jnp.where(noise > 0, noise / sums[:half, :-1].var(axis=0), 0)))


@jax.custom_batching.custom_vmap
def _batch_maximum(index: Array) -> Array:
    """One choice for a whole `vmap`, which would otherwise compute every form."""
    return index


@_batch_maximum.def_vmap
def _batch_maximum_vmap(size: int, mapped: Any, index: Array) -> tuple[Array, bool]:
    return _batch_maximum(index.max(axis=0) if mapped[0] else index), False
