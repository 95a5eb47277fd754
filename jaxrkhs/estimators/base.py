"""What the estimators share: the way from scikit-learn's arguments to a verb's, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from scipy import sparse
from sklearn import exceptions
from sklearn.base import BaseEstimator
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from .. import checks
from ..kernels import Kernel, Precomputed
from ..pairwise import admit
from ..space import Function
from . import padding
from .kernels import NAMES, gamma_value, named_kernel


class ConvergenceWarning(checks.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A fit stopped short. A filter for either library's warning catches it."""


@dataclasses.dataclass(frozen=True)
class Training:
    """The rows of one fit. With "precomputed", `x` holds their indices."""

    kernel: Kernel
    x: np.ndarray
    weights: np.ndarray
    dtype: np.dtype
    widens: bool  # Whether columns of zeros leave the kernel as it is.

    @property
    def features(self) -> int:
        return self.x.shape[1]

    def points(self, rows: Any, size: int) -> np.ndarray:
        columns = padding.width(self.features, size) if self.widens else None
        return padding.with_copies(self.x[rows], size, columns)

    def padded(self, y: np.ndarray, rows: Any, size: int) -> tuple[np.ndarray, ...]:
        """The points, the targets `y` and the weights of some rows, filled up to `size`."""
        weights = padding.with_zeros(self.weights[rows], size)
        return self.points(rows, size), padding.with_copies(y, size), weights


class KernelEstimator(BaseEstimator):
    """A model f + b. What is fitted is in NumPy arrays, which pickle in their own float type."""

    kernel: Any
    gamma: Any
    degree: Any
    coef0: Any

    # Whether gamma="scale" and class_weight="balanced" count each row by its weight.
    _counts_weights = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._precomputed
        tags.input_tags.sparse = True
        return tags

    @property
    def function_(self) -> Function:
        """The fitted f, without the intercept; with "precomputed", on indices of training rows.

        It is in the float type of the fit. Use a float64 one inside `jax.enable_x64(True)`.
        """
        check_is_fitted(self)
        centers, coefficients = self._expansion()
        with jax.enable_x64(coefficients.dtype == np.float64):
            kernel = _map_arrays(checks.on_device, self._kernel)
            centers = centers[:, 0] if self._precomputed else centers
            return Function(kernel, centers, coefficients)

    def _expansion(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres and the coefficients of f."""
        raise NotImplementedError

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _validate(self, X: Any, y: Any = "no_validation", **options: Any) -> Any:
        """scikit-learn's checks. Integers may be indices to a kernel that is given as an object."""
        if not (isinstance(self.kernel, Kernel) or self.kernel in NAMES):
            raise ValueError(
                f"kernel must be a jaxrkhs.Kernel or one of {NAMES}, not {self.kernel!r}. For any "
                'other, pass its Gram matrix with kernel="precomputed".'
            )
        dtype: Any = "numeric" if isinstance(self.kernel, Kernel) else [np.float64, np.float32]
        return validate_data(self, X, y, accept_sparse="csr", dtype=dtype, **options)

    def _training(self, X: Any, sample_weight: Any) -> Training:
        X, kernel = _dense(X), self.kernel
        weights = _weights(sample_weight, X)
        with jax.enable_x64(X.dtype not in (np.float16, np.float32)):
            if isinstance(kernel, Kernel):
                dtype, x = admit(kernel, x=X)
            elif self._precomputed:
                checks.shape(X, "X", (len(X), len(X)), "a precomputed kernel is a square matrix")
                kernel = Precomputed(np.pad(X, (0, padding.fit_size(len(X), 1) - len(X))))
                dtype, x = X.dtype, np.arange(len(X), dtype=np.int32)[:, None]
            else:
                gamma = gamma_value(self.gamma, X, weights if self._counts_weights else None)
                kernel, dtype, x = named_kernel(kernel, gamma, self.degree, self.coef0), X.dtype, X
        self._kernel, self._rows = _map_arrays(np.asarray, kernel), len(X)
        widens = isinstance(self.kernel, str) and not self._precomputed
        return Training(kernel, x, weights.astype(dtype), dtype, widens)

    def _labelled(self, data: Training, y: Any, class_weight: Any) -> tuple[Training, np.ndarray]:
        """Set `classes_` and `class_weight_`. Returns the weighted rows, and each one's class.

        A class without weight is left out, as if its rows were not there; their class is −1.
        """
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if isinstance(class_weight, str) and class_weight == "balanced" and self._counts_weights:
            mass = np.bincount(labels, data.weights)
            factors = mass.sum() / np.count_nonzero(mass) / np.where(mass > 0, mass, np.inf)
        else:
            factors = compute_class_weight(class_weight, classes=classes, y=y)
        checks.nonnegative(factors, "class_weight")
        weights = (data.weights * factors[labels]).astype(data.dtype)
        present = np.bincount(labels, weights) > 0
        if present.sum() < 2:
            raise ValueError(
                "The number of classes has to be greater than one; got "
                f"{present.sum()} class among the rows with weight."
            )
        self.classes_, self.class_weight_ = classes[present], factors[present]
        places = np.where(present, np.cumsum(present) - 1, -1)
        return dataclasses.replace(data, weights=weights), places[labels]

    def _values(self, X: Any) -> np.ndarray:
        """f at the rows of X."""
        check_is_fitted(self)
        X = _dense(self._validate(X, reset=False))
        centers, coefficients = self._expansion()
        if self._precomputed:
            return X[:, centers[:, 0]] @ coefficients
        dtype = np.result_type(coefficients, X if checks.is_float(X) else coefficients)
        if len(centers) == 0:
            return np.zeros((len(X), *coefficients.shape[1:]), dtype)
        rows, size = padding.query_sizes(len(X), len(centers), self._rows, X.shape[1])
        columns = padding.width(X.shape[1], rows, size) if isinstance(self.kernel, str) else None
        with jax.enable_x64(dtype == np.float64):
            parts = (
                padding.with_copies(centers, size, columns),
                padding.with_zeros(coefficients.astype(dtype, copy=False), size),
            )
            f = Function.unchecked(self._kernel, *jax.device_put(parts))
            return np.array(f(padding.with_copies(X, rows, columns)))[: len(X)]


def _dense(X: Any) -> np.ndarray:
    if not sparse.issparse(X):
        return X
    advice = "Reduce its columns first, with TruncatedSVD for one."
    checks.fits_in_memory(3 * X.shape[0] * X.shape[1], X.dtype, "Sparse X, made dense,", advice)
    return X.toarray()


def _weights(sample_weight: Any, X: np.ndarray) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(len(X), 1.0 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight").astype(float)
    checks.shape(weights, "sample_weight", (len(X),), f"X has shape {X.shape}")
    checks.nonnegative(weights, "sample_weight")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row, so no row is left.")
    return weights


def _map_arrays(function: Callable[[Any], Any], kernel: Kernel) -> Kernel:
    """`function` on the kernel's float arrays."""
    return jax.tree.map(lambda a: function(a) if eqx.is_inexact_array(a) else a, kernel)
