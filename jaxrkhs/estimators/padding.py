"""Sizes that folds, class pairs and sets of support vectors share, so that they share programs.

A new shape costs seconds to compile. So rows are filled up with copies of real rows, which have no
weight and leave the points' range as it is. Work is counted in features read.
"""

import numpy as np

SMALL = 320  # Up to this many rows take a few milliseconds, and all get one size,
_SMALL_FEATURES = 32  # and one width, up to this.
_IDLE_WORK = 2**29  # Padding may waste this much, about 10 ms,
_IDLE_SHARE = 32  # or else one row in so many.
_VALUE_WORK = 16  # A kernel value costs about as much again as this many features.
_PASSES = 64  # A fit costs about this many passes over K.
_FEW_QUERIES = 4  # The size for a single row, where a large model makes every row count.
_PAIR_RATIO = 4  # Between the sizes for pairs of classes, where idle rows soon drop out.


def bucket(n: int, others: int, features: int, least: int = SMALL) -> int:
    """The size for n rows, each of which meets so many `others`."""
    spare = max(n // _IDLE_SHARE, _IDLE_WORK // (others * (features + _VALUE_WORK)), 1)
    if n <= least <= spare:
        return least
    step = 1 << min(spare.bit_length() - 1, (n - 1).bit_length())
    return n + -n % step


def fit_size(n: int, features: int) -> int:
    """The size for the n rows of a fit."""
    return bucket(n, _PASSES * n, features)


def pair_size(n: int, largest: int, features: int) -> int:
    """The size for a pair of classes with n rows, where the `largest` pair has so many."""
    size = fit_size(largest, features)
    while size > SMALL and (smaller := max(size // _PAIR_RATIO, SMALL)) >= n:
        size = smaller
    return size


def query_sizes(n: int, centers: int, trained: int, features: int) -> tuple[int, int]:
    """The sizes for n queries and for the centres, of a model that was `trained` on so many rows.

    The first does not go by the number of centres, which changes with every setting of a search.
    """
    rows = bucket(n, trained, features, SMALL if trained <= 4 * SMALL else _FEW_QUERIES)
    return rows, bucket(centers, max(rows, SMALL), features)


def width(features: int, *sizes: int) -> int:
    """The number of columns, for a kernel to which columns of zeros make no difference."""
    return max(features, _SMALL_FEATURES) if max(sizes) <= SMALL else features


def with_copies(rows: np.ndarray, size: int, columns: int | None = None) -> np.ndarray:
    """`rows`, repeated up to `size`, and with zeros up to so many `columns`."""
    rows = np.take(rows, np.arange(size), axis=0, mode="wrap") if size > len(rows) else rows
    if columns is None or columns == rows.shape[1]:
        return rows
    return np.pad(rows, ((0, 0), (0, columns - rows.shape[1])))


def with_zeros(values: np.ndarray, size: int) -> np.ndarray:
    """`values`, and then zeros up to `size` rows."""
    return np.concatenate([values, np.zeros((size - len(values), *values.shape[1:]), values.dtype)])
