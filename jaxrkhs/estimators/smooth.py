"""The estimators with a smooth loss, whose functions may be restricted to centres."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import optax
from scipy import special
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state

from .. import checks
from ..fitting import Solution, fit, ridge
from ..space import select_centers
from . import padding
from .base import ConvergenceWarning, KernelEstimator, Training
from .kernels import number


class _Smooth(KernelEstimator):
    n_centers: Any
    random_state: Any
    _advice: str  # For a fit that fell short.

    def _expansion(self) -> tuple[np.ndarray, np.ndarray]:
        return self._centers, self.dual_coef_

    def _fit(self, data: Training, verb: Callable[..., Solution], y: Any, **options: Any) -> Any:
        """Fit on all the rows, and set the expansion."""
        size = padding.fit_size(len(y), data.features)
        x, y, weights = data.padded(y, slice(None), size)
        with jax.enable_x64(data.dtype == np.float64), warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", checks.ConvergenceWarning
            )  # It names the verb's options.
            centers = self._select(data, size)
            solution = verb(data.kernel, x, y, weights=weights, centers=centers, **options)
        alpha, error, converged = jax.device_get(
            (solution.function.coefficients, solution.error, solution.converged)
        )
        advice = self._advice + (", or use float64." if data.dtype == np.float32 else ".")
        if not np.isfinite(alpha).all():
            raise ValueError(f"K is singular or not positive definite in {data.dtype}. {advice}")
        if not converged:
            message = f"{type(self).__name__} did not converge: its error is {error:.2g}. {advice}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        self._centers = data.x.copy() if centers is None else np.array(centers)[:, : data.features]
        self.dual_coef_ = np.array(alpha[: len(self._centers)])
        return solution

    def _select(self, data: Training, size: int) -> jax.Array | None:
        """The centres, unless all the rows are."""
        present = np.flatnonzero(data.weights)
        if self.n_centers is None or checks.count(self.n_centers, "n_centers", 1) >= len(present):
            return None
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        return select_centers(data.kernel, data.points(present, size), self.n_centers, key=key)


class KernelRidge(MultiOutputMixin, RegressorMixin, _Smooth):
    """Kernel ridge regression, (K + alpha·I) α = y, with scikit-learn's parameters.

    Args:
        alpha: the `reg` of `ridge`; a number, or one for each target.
        kernel: "linear", "poly", "rbf", "laplacian", "precomputed", or any `Kernel`.
        gamma, degree, coef0: as in scikit-learn. A `Kernel` has its own parameters instead.
        kernel_params: must be empty. It belongs to callable kernels, which are not supported.
        n_centers: restricts f to the span of so many rows, which `select_centers` picks.
        random_state: seeds that choice.

    Attributes:
        function_: the fitted `Function`.
        X_fit_, dual_coef_: its centres and coefficients. With "precomputed", `X_fit_` is X.

    >>> from jaxrkhs.estimators import KernelRidge
    >>> KernelRidge(alpha=1.0).fit([[1.0], [2.0]], [3.0, 6.0]).predict([[4.0]]).round(6)
    array([10.])
    """

    _advice = "Raise alpha, or scale the features to about 1"

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: int = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        n_centers: int | None = None,
        random_state: Any = 0,
    ):
        self.alpha = alpha
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.n_centers = n_centers
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to targets of shape (n,) or (n, k)."""
        if self.kernel_params:
            raise ValueError("kernel_params is not supported: set gamma, degree and coef0 instead.")
        X, y = self._validate(X, y, multi_output=True, y_numeric=True)
        data, y = self._training(X, sample_weight), checks.array(y, "y")
        alpha = checks.array(self.alpha, "alpha").squeeze()
        if alpha.ndim:
            checks.shape(alpha, "alpha", y.shape[1:], f"y has shape {y.shape}")
        checks.nonnegative(alpha, "alpha")
        targets = y[:, 0] if y.shape[1:] == (1,) else y
        self._fit(data, ridge, checks.floats(targets, data.dtype), reg=alpha)
        self.dual_coef_ = self.dual_coef_.reshape(-1, *y.shape[1:])
        self.X_fit_ = X if self._precomputed else self._centers
        return self

    def predict(self, X: Any) -> np.ndarray:
        """f at each row."""
        return self._values(X)


class KernelLogisticRegression(ClassifierMixin, _Smooth):
    """Minimises ½‖f‖² + C Σᵢ weightsᵢ · (−log p(yᵢ)), where p is a sigmoid or a softmax of f + b.

    Args:
        C: the inverse of `fit`'s `reg`, as in scikit-learn's `LogisticRegression`.
        kernel, degree, gamma, coef0: as in `SVC`. "scale" counts each row by its `sample_weight`.
        class_weight: a dict of factors, or "balanced".
        tol, max_iter: the `tol` and `max_steps` of `fit`; by default, its own.
        n_centers: restricts f to the span of so many rows, which `select_centers` picks.
        random_state: seeds that choice.
        verbose: whether to show a progress bar.

    Attributes:
        function_: the fitted `Function`, with one output for two classes and else one a class.
        dual_coef_: its coefficients.
        intercept_, classes_, class_weight_, n_iter_: as in scikit-learn.

    >>> from jaxrkhs.estimators import KernelLogisticRegression
    >>> model = KernelLogisticRegression().fit([[0.0], [1.0]], ["no", "yes"])
    >>> model.predict_proba([[0.5]]).round(4)
    array([[0.5, 0.5]])
    """

    _advice = "Lower C, scale the features to about 1, or raise max_iter or tol"

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float | None = None,
        max_iter: int | None = None,
        n_centers: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ):
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.n_centers = n_centers
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels of any type."""
        X, y = self._validate(X, y)
        data, labels = self._labelled(self._training(X, sample_weight), y, self.class_weight)
        labels, k = np.maximum(labels, 0), len(self.classes_)
        options: dict[str, Any] = {
            "reg": 1 / number(self.C, "C", zero=False),
            "intercept": self.fit_intercept,
            "tol": self.tol,
            "max_steps": None if self.max_iter is None else checks.count(self.max_iter, "max_iter"),
            "progress": bool(self.verbose),
        }
        if k == 2:
            labels, options["loss"] = labels.astype(data.dtype), optax.sigmoid_binary_cross_entropy
        else:
            options |= {"loss": optax.softmax_cross_entropy_with_integer_labels, "outputs": k}
        solution = self._fit(data, fit, labels, **options)
        self.intercept_ = np.array(solution.intercept).reshape(-1)
        self.n_iter_ = np.array(solution.steps).reshape(1)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """f + b: for two classes the log-odds of the second, and otherwise a score for each."""
        return self._values(X) + self.intercept_

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        best = self._scores(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        return special.softmax(self._scores(X), axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Their logarithms, which stay finite."""
        return special.log_softmax(self._scores(X), axis=1)

    def _scores(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return scores if scores.ndim == 2 else np.column_stack([np.zeros_like(scores), scores])
