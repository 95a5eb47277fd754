"""Bookkeeping for sums of functions: whether two kernels agree, and which centres are shared."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .. import checks
from ..kernels import Kernel
from ..pairwise import take
from ..tracing import compiled

pick = compiled(take)
_concatenate = compiled(lambda parts: jnp.concatenate(parts))


def agreement(first: Kernel, second: Kernel) -> Any:
    """1 for equal kernels, or NaN where only traced values differ. Other kernels raise."""
    if first is second:
        return 1.0
    (ours, structure), (theirs, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    factor, different = 1.0, structure != other
    for a, b in zip(ours, theirs, strict=False):
        if a is b or different:
            continue
        if not (eqx.is_array(a) or eqx.is_array(b)):
            different = a != b
        elif checks.known(a, b) or np.shape(a) != np.shape(b):
            different = np.shape(a) != np.shape(b) or not np.array_equal(a, b)
        else:
            factor = jnp.where(jnp.array_equal(a, b), factor, jnp.nan)
    if different:
        show = [eqx.tree_pformat(kernel, short_arrays=False) for kernel in (first, second)]
        raise ValueError(
            "These functions lie in the spaces of two different kernels:\n" + "\n".join(show)
        )
    return factor


def same(first: Any, second: Any) -> bool:
    """Whether two batches are known to hold the same points in the same order."""
    if first is second:
        return True
    comparable = first.shape == second.shape and checks.known(first, second)
    return comparable and np.array_equal(first, second)


def unite(centers: Any, points: Any) -> tuple[Any, np.ndarray | None]:
    """`centers`, followed by those `points` that are not known to be among them already.

    Also the row of each point in the result, or `None` if the two are the same.
    """
    if same(centers, points):
        return centers, None
    m, n = len(centers), len(points)
    if not checks.known(centers, points):
        return _concatenate([centers, points]), np.arange(m, m + n)
    both = np.concatenate([np.asarray(centers), np.asarray(points)])
    first = first_occurrences(both)[m:]
    new = np.unique(first[first >= m])
    rows = np.where(first < m, first, m + np.searchsorted(new, first))
    if len(new) == 0 and both.dtype == centers.dtype:
        return centers, rows
    return checks.on_device(np.concatenate([both[:m], both[new]])), rows


def first_occurrences(points: np.ndarray) -> np.ndarray:
    """For each row, the first row that is equal to it."""
    flat = np.ascontiguousarray(points.reshape(len(points), -1) + 0)  # Adding 0 turns −0 into 0.
    records = flat.view(np.dtype((np.void, flat.itemsize * flat.shape[1]))).ravel()
    _, first, group = np.unique(records, return_index=True, return_inverse=True)
    return first[group]
