"""`SVC` and `SVR`, with LIBSVM's layout of the fitted attributes."""

import functools
import itertools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from .. import checks
from ..fitting import Solution, svm, svr
from ..kernels import Kernel, Precomputed
from ..pairwise import gram
from ..tracing import call_afresh
from . import padding
from .base import ConvergenceWarning, KernelEstimator, Training
from .kernels import number

_GAP_A_TOL = 0.1  # scikit-learn's default `tol` then asks for the verbs' default gap.
_LEAST_GAP = 100  # In eps. LIBSVM takes a `tol` beyond the float type's reach without a word.
# With so many features and so few rows, all of K costs less than the blocks of a few rounds.
_COSTLY_FEATURES, _STORED_ROWS = 256, 6144
_SHARED_MEMORY = 1 / 20  # The share that the matrices of the classes may take.
_PAIRS_AT_ONCE = 2  # The pair steps of one use a single core, while the other computes its kernel.


class _Machine(NamedTuple):
    rows: np.ndarray  # Of its support vectors.
    coefficients: np.ndarray
    intercept: np.ndarray
    steps: np.ndarray
    error: np.ndarray
    converged: np.ndarray


class _Group(NamedTuple):
    """Rows of a fit, the size that they fill up to, and perhaps their Gram matrix."""

    rows: np.ndarray
    size: int
    gram: jax.Array | None = None


def _stores(data: Training, size: int) -> bool:
    return data.features >= _COSTLY_FEATURES and size <= _STORED_ROWS


def _shared_classes(data: Training, members: list[np.ndarray]) -> list[_Group]:
    """Each class with its Gram matrix for all its pairs; or none, where that would not pay."""
    size = padding.fit_size(max(map(len, members)), data.features)
    alike = len(members) > 2 and 2 * min(map(len, members)) > size
    fits = checks.affordable(len(members) * size**2, data.dtype, _SHARED_MEMORY)
    if not (alike and fits and _stores(data, 2 * size)):
        return []
    with jax.enable_x64(data.dtype == np.float64):
        return [_Group(rows, size, gram(data.kernel, data.points(rows, size))) for rows in members]


def _gram(kernel: Kernel, x: jax.Array, *own: jax.Array) -> jax.Array:
    """K(x, x), where those of the two halves of x may be known."""
    if not own:
        return gram(kernel, x)
    between, half = gram(kernel, *jnp.split(x, 2)), len(x) // 2
    whole = jnp.empty((len(x), len(x)), between.dtype)  # `jnp.block` would write it all twice.
    for i, block in enumerate([own[0], between, between.T, own[1]]):
        whole = jax.lax.dynamic_update_slice(whole, block, (i // 2 * half, i % 2 * half))
    return whole


class _SupportVectors(KernelEstimator):
    C: Any
    tol: Any
    max_iter: Any
    verbose: Any
    _counts_weights = False  # As in scikit-learn.

    @property
    def coef_(self) -> np.ndarray:
        """With kernel="linear", the weights of the features."""
        if not (isinstance(self.kernel, str) and self.kernel == "linear"):
            raise AttributeError("coef_ is only available when using a linear kernel")
        check_is_fitted(self)
        centers, coefficients = self._expansion()
        return np.atleast_2d(coefficients.T @ centers)

    def _centers(self) -> np.ndarray:
        return self.support_[:, None] if self._precomputed else self.support_vectors_

    def _machine(
        self, verb: Callable[..., Solution], data: Training, y: Any, groups: list[_Group]
    ) -> _Machine:
        gap = _GAP_A_TOL * number(self.tol, "tol", zero=False)
        options = {
            "C": number(self.C, "C", zero=False),
            "intercept": True,
            "tol": max(gap, _LEAST_GAP * np.finfo(data.dtype).eps),
            "max_steps": None if self.max_iter == -1 else checks.count(self.max_iter, "max_iter"),
            "progress": bool(self.verbose),
        }

        def solve(x: Any, y: Any, weights: Any, *own: Any) -> tuple[Any, ...]:
            kernel = data.kernel
            if _stores(data, len(x)):
                kernel, x = Precomputed(_gram(kernel, x, *own)), np.arange(len(x), dtype=np.int32)
            found = verb(kernel, x, y, weights=weights, **options)
            alpha = found.function.coefficients
            return alpha, found.intercept, found.steps, found.error, found.converged

        # An eager call would drop the rows that are not support vectors, and with them their order.
        parts = (data.padded(checks.floats(y[g.rows], data.dtype), g.rows, g.size) for g in groups)
        padded = map(np.concatenate, zip(*parts, strict=True))
        own = [group.gram for group in groups if group.gram is not None]
        with jax.enable_x64(data.dtype == np.float64):
            alpha, *rest = jax.device_get(call_afresh(solve, *padded, *own))
        rows = np.concatenate([padding.with_copies(group.rows, group.size) for group in groups])
        return _Machine(rows[alpha != 0], alpha[alpha != 0], *rest)

    def _review(self, data: Training, machines: list[_Machine]) -> None:
        errors = np.array([machine.error for machine in machines])
        if not np.isfinite(errors).all():
            raise ValueError(
                f"The kernel's values, or C times them, are not finite in {data.dtype}."
            )
        self.fit_status_ = int(not all(machine.converged for machine in machines))
        if self.fit_status_:
            warnings.warn(
                f"{type(self).__name__} did not converge: its duality gap is {errors.max():.2g} of "
                f"the objective. Lower C, scale the features to about 1"
                f"{checks.wider(data.dtype)}, or raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _keep(self, data: Training, support: np.ndarray, machines: list[_Machine]) -> None:
        self.support_ = support.astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if self._precomputed else data.x[support]
        self.intercept_ = np.array([machine.intercept for machine in machines])
        self.shape_fit_ = len(data.x), len(data.x) if self._precomputed else data.features


class SVC(ClassifierMixin, _SupportVectors):
    """A support vector classifier with scikit-learn's parameters: one `svm` a pair of classes.

    Args:
        kernel: "linear", "poly", "rbf", "laplacian", "precomputed", or any `Kernel`.
        gamma, degree, coef0: as in scikit-learn. A `Kernel` has its own parameters instead.
        tol: a fit stops at a duality gap of tol / 10 of its objective.
        max_iter: the most pair steps for each pair of classes; with −1, `svm`'s own cap.
        probability: must be false. Use `KernelLogisticRegression` or `CalibratedClassifierCV`.
        shrinking, cache_size, random_state: have no effect. Nor have they on LIBSVM's minimiser.
        verbose: whether to show a progress bar.

    Attributes:
        function_: the fitted `Function`, which is the "ovo" `decision_function` less `intercept_`.
        support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_, classes_,
        class_weight_, n_iter_, fit_status_, shape_fit_: as in scikit-learn.

    >>> from jaxrkhs.estimators import SVC
    >>> SVC().fit([[0.0], [1.0], [2.0]], ["low", "middle", "high"]).predict([[1.9]]).tolist()
    ['high']
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
    ):
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels of any type."""
        if self.probability not in (False, "deprecated"):  # The second is scikit-learn's default.
            raise ValueError(
                "probability=True is not supported. Use KernelLogisticRegression, or "
                "CalibratedClassifierCV(SVC(), ensemble=False)."
            )
        if (shape := self.decision_function_shape) not in ("ovr", "ovo"):
            raise ValueError(f'decision_function_shape must be "ovr" or "ovo", not {shape!r}.')
        X, y = self._validate(X, y)
        data, labels = self._labelled(self._training(X, sample_weight), y, self.class_weight)
        members = [np.flatnonzero(labels == i) for i in range(len(self.classes_))]
        largest, shared = sum(sorted(map(len, members))[-2:]), _shared_classes(data, members)
        device = jax.config.values["jax_default_device"]  # A thread does not inherit it.

        def machine(pair: tuple[int, int]) -> _Machine:
            # LIBSVM's positive class is the first; for two, scikit-learn makes it the second.
            signs = np.where(labels == pair[0 if len(members) > 2 else 1], 1, -1)
            if shared:
                groups = [shared[i] for i in pair]
            else:
                rows = np.sort(np.concatenate([members[i] for i in pair]))
                groups = [_Group(rows, padding.pair_size(len(rows), largest, data.features))]
            with jax.default_device(device):
                return self._machine(svm, data, signs, groups)

        first, *others = self._pairs()
        machines = [machine(first)]  # By itself, so that the others find its program compiled.
        with ThreadPoolExecutor(1 if self.verbose else _PAIRS_AT_ONCE) as pool:
            machines += pool.map(machine, others)
        self._review(data, machines)
        self._keep_pairs(data, labels, machines)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """f + b for each pair of classes; or with "ovr", votes and a fraction that breaks ties."""
        values = self._values(X) + self.intercept_
        if values.ndim == 1 or self.decision_function_shape == "ovo":
            return values
        lead = self._by_class(values, -values)
        return self._by_class(values >= 0, values < 0) + lead / (3 * (np.abs(lead) + 1))

    def predict(self, X: Any) -> np.ndarray:
        """The class with the most votes. A tie goes to the first, unless `break_ties` is set."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        check_is_fitted(self)
        if self.break_ties and len(self.classes_) > 2:
            return self.classes_[self.decision_function(X).argmax(axis=1)]
        values = self._values(X) + self.intercept_
        if values.ndim == 1:
            return self.classes_[(values >= 0).astype(int)]
        return self.classes_[self._by_class(values > 0, values <= 0).argmax(axis=1)]

    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.classes_)), 2))

    def _by_class(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each class, the sum of what its pairs give their first and their second class."""
        sides = np.eye(len(self.classes_), dtype=self.dual_coef_.dtype)[np.array(self._pairs()).T]
        return first @ sides[0] + second @ sides[1]

    def _keep_pairs(self, data: Training, labels: np.ndarray, machines: list[_Machine]) -> None:
        """A support vector has a coefficient against each of the other classes, in their order."""
        table = np.zeros((len(self.classes_) - 1, len(labels)), data.dtype)
        for (i, j), machine in zip(self._pairs(), machines, strict=True):
            against = np.where(labels[machine.rows] == i, j - 1, i)
            table[against, machine.rows] = machine.coefficients
        support = np.flatnonzero(table.any(axis=0))
        support = support[np.argsort(labels[support], kind="stable")]
        self._keep(data, support, machines)
        self.dual_coef_ = table[:, support]
        self.n_support_ = np.bincount(labels[support], minlength=len(table) + 1).astype(np.int32)
        self.n_iter_ = np.array([machine.steps for machine in machines])

    def _expansion(self) -> tuple[np.ndarray, np.ndarray]:
        pairs, table = self._pairs(), self.dual_coef_
        if len(pairs) == 1:
            return self._centers(), table[0]
        own = list(itertools.starmap(slice, itertools.pairwise([0, *np.cumsum(self.n_support_)])))
        coefficients = np.zeros((table.shape[1], len(pairs)), table.dtype)
        for column, (i, j) in enumerate(pairs):
            coefficients[own[i], column] = table[j - 1, own[i]]
            coefficients[own[j], column] = table[i, own[j]]
        return self._centers(), coefficients


class SVR(RegressorMixin, _SupportVectors):
    """Support vector regression with scikit-learn's parameters: `svr` with an intercept.

    The parameters and attributes are as in `SVC`, and `epsilon` is the error that costs nothing.

    >>> from jaxrkhs.estimators import SVR
    >>> SVR().fit([[0.0], [1.0], [2.0]], [1.0, 1.02, 1.06]).predict([[5.0]]).round(2)
    array([1.03])
    """

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: Any = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        C: float = 1.0,
        epsilon: float = 0.1,
        shrinking: bool = True,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
    ):
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.tol = tol
        self.C = C
        self.epsilon = epsilon
        self.shrinking = shrinking
        self.cache_size = cache_size
        self.verbose = verbose
        self.max_iter = max_iter

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to targets of shape (n,)."""
        X, y = self._validate(X, y, y_numeric=True)
        data, y = self._training(X, sample_weight), checks.array(y, "y")
        verb = functools.partial(svr, epsilon=number(self.epsilon, "epsilon"))
        size = padding.fit_size(len(y), data.features)
        machine = self._machine(verb, data, y, [_Group(np.arange(len(y)), size)])
        self._review(data, [machine])
        self._keep(data, machine.rows, [machine])
        self.dual_coef_, self.n_iter_ = machine.coefficients[None], int(machine.steps)
        self.n_support_ = np.array([len(machine.rows)], np.int32)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """f + b at each row."""
        return self._values(X) + self.intercept_

    def _expansion(self) -> tuple[np.ndarray, np.ndarray]:
        return self._centers(), self.dual_coef_[0]
