"""From the user's kernel and arrays to what the engine takes: checked, with feature maps run."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .. import checks, kernels
from ..kernels import Kernel, Mapped, Periodic, Precomputed, Product, Radial, Scaled, Sum
from ..kernels.base import hold, release
from ..tracing import Device, call_afresh

type Points = Any
"""An array with one point a row; or, where the two sides of a sum or product of kernels see
different features, a pair of `Points`."""

# Rounding the inputs to float32 may move a point by this share of a lengthscale at most.
_COARSEST_ROUNDING = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Embedded:
    """A kernel without its feature maps, and the float type to evaluate it in."""

    kernel: Kernel
    dtype: np.dtype = eqx.field(static=True)
    x64: bool = eqx.field(static=True)  # The user's setting, in which the user's own code runs.

    def widened(self, device: Device) -> "Embedded":
        """The same kernel, evaluated in the widest float type."""
        return dataclasses.replace(self, dtype=np.promote_types(self.dtype, device.wide))


def admit(kernel: Kernel, *others: Any, **points: Any) -> tuple[Any, ...]:
    """Check batches of points, given by name. Returns the float type, and then each batch in it.

    The arrays `others` have a say in the float type. Indices stay integers.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a Kernel, not {type(kernel).__name__}.")
    batches = {name: checks.array(value, name) for name, value in points.items()}
    first_name, first = next(iter(batches.items()))
    for name, x in batches.items():
        if x.ndim == 0 or 0 in x.shape[1:]:
            raise ValueError(f"{name} has shape {x.shape}, but needs (n, d), (n,) or (n, …).")
        checks.shape(x, name, (None, *first.shape[1:]), f"{first_name} has shape {first.shape}")
    whole = [x for x in batches.values() if not checks.is_float(x)]
    if whole and _takes_indices(kernel, whole[0]):
        return checks.float_type(hold(kernel), batches, others), *batches.values()
    dtype = checks.float_type(batches, others)
    for name, x in batches.items():
        batches[name] = checks.floats(x, dtype)
        checks.finite(batches[name], name)
        if x.dtype.itemsize + (not checks.is_float(x)) > 4 == dtype.itemsize:
            _check_rounding(kernel, x, batches[name], name)
    return dtype, *batches.values()


def embed(kernel: Kernel, dtype: np.dtype, *batches: Any) -> tuple[Any, ...]:
    """Run the feature maps. Returns the `Embedded` kernel, and then each batch as `Points`."""
    if not all(map(eqx.is_array, jax.tree.leaves(kernel))):
        kernel = hold(kernel)
    embedded = Embedded(_unmapped(kernel), dtype, checks.float_type() == np.float64)
    return embedded, *(_features(kernel, dtype, x) for x in batches)


def count(points: Points) -> int:
    """How many points."""
    return len(jax.tree.leaves(points)[0])


def take(points: Points, rows: Any) -> Points:
    """`points[rows]`."""
    return jax.tree.map(lambda x: x[rows], points)


def terms(kernel: Kernel, points: Points) -> Iterator[tuple[Kernel, Any]]:
    """The kernels that sums, products and scales put together, each with the points it sees."""
    if isinstance(kernel, Sum | Product):
        left, right = points if isinstance(points, tuple) else (points, points)
        yield from terms(kernel.left, left)
        yield from terms(kernel.right, right)
    elif isinstance(kernel, Scaled):
        yield from terms(kernel.kernel, points)
    else:
        yield kernel, points


def cost(kernel: Embedded, points: Points) -> int:
    """The work of one kernel value, in features read."""
    return sum(math.prod(x.shape[1:]) for _, x in terms(kernel.kernel, points))


def _is_mapped(kernel: Kernel) -> bool:
    return any(isinstance(term, Mapped) for term, _ in terms(kernel, None))


def _unmapped(kernel: Any) -> Kernel:
    if not _is_mapped(kernel):
        return kernel
    if isinstance(kernel, Mapped):
        return _unmapped(kernel.kernel)
    if isinstance(kernel, Scaled):
        return eqx.tree_at(lambda k: k.kernel, kernel, _unmapped(kernel.kernel))
    return type(kernel)(_unmapped(kernel.left), _unmapped(kernel.right))


def _features(kernel: Any, dtype: np.dtype, x: Any) -> Points:
    if not _is_mapped(kernel):
        for term, _ in terms(kernel, None):
            if isinstance(term, Precomputed):
                term.check_indices(x, "x")
        return x
    if isinstance(kernel, Scaled):
        return _features(kernel.kernel, dtype, x)
    if not isinstance(kernel, Mapped):
        return _features(kernel.left, dtype, x), _features(kernel.right, dtype, x)
    features = call_afresh(lambda x: jax.vmap(checks.cast(kernel, dtype).features)(x), x)
    if checks.is_float(features) or not _takes_indices(kernel.kernel, features):
        features = checks.floats(features, dtype)
        checks.finite(features, "feature_map(x)")
    return _features(kernel.kernel, dtype, features)


def _takes_indices(kernel: Kernel, x: Any) -> bool:
    """Whether integer points are indices: they are features to any kernel that can take floats."""
    parts = [type(term) for term, _ in terms(kernel, None)]
    if all(part.__module__.startswith(kernels.__name__) and part is not Mapped for part in parts):
        return Precomputed in parts
    point = jax.ShapeDtypeStruct(x.shape[1:], checks.float_type())
    with contextlib.suppress(TypeError, ValueError, IndexError):
        jax.eval_shape(lambda point: release(kernel)(point, point), point)
        return False
    return True


def _check_rounding(kernel: Kernel, given: Any, rounded: Any, name: str) -> None:
    """Refuse points that float32 cannot tell apart on the scale that the kernel looks at."""
    if len(given) == 0 or not checks.known(given, rounded):
        return
    given, rounded = (np.asarray(x).reshape(len(x), -1) for x in (given, rounded))
    worst = max(float(rounded.max()), -float(rounded.min())) * np.finfo(np.float32).eps
    for term, _ in terms(kernel, None):
        scale = _finest_scale(term, given)
        if scale is not None and np.all(worst <= _COARSEST_ROUNDING * scale):
            continue
        moved, extent = np.abs(given - rounded).max(axis=0), np.ptp(given.astype(float), axis=0)
        # A constant feature moves as a whole, and changes no distance.
        varies = extent > 1e-12 * np.abs(given[0])
        if scale is not None:
            noticed = np.any((moved > _COARSEST_ROUNDING * scale) & (varies | (len(given) == 1)))
        else:
            noticed = np.any((moved > _COARSEST_ROUNDING * extent) & varies) or (
                moved.max() > _COARSEST_ROUNDING
                and len(np.unique(rounded, axis=0)) < len(np.unique(given, axis=0))
            )
        if noticed:
            raise ValueError(
                f"Rounding {name} from {given.dtype} to float32 moves its points by up to "
                f"{moved.max():.3g}, which this kernel would notice. Shift the data (subtract "
                "their mean first), or enable x64 with jax.config.update('jax_enable_x64', True) "
                "and pass float64."
            )


def _finest_scale(term: Kernel, x: np.ndarray) -> Any:
    """The distance over which `term` changes, or `None` if it does not say."""
    if isinstance(term, Radial | Periodic) and checks.known(term):
        scale = np.asarray(term.period if isinstance(term, Periodic) else term.lengthscale)
        if scale.size in (1, x.shape[1]):
            return np.abs(scale).ravel()
    if isinstance(term, kernels.Constant | kernels.Linear | kernels.Polynomial):
        return np.inf
    return None
