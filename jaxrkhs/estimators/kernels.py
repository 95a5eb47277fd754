"""scikit-learn's kernel strings, as kernels of this library."""

import math
from numbers import Real
from typing import Any

import numpy as np

from .. import checks
from ..kernels import RBF, Constant, Kernel, Laplacian, Linear, Polynomial

NAMES = ("linear", "poly", "polynomial", "rbf", "laplacian", "precomputed")


def named_kernel(name: str, gamma: float, degree: Any, coef0: Any) -> Kernel:
    """The kernel of scikit-learn's formula, for any name but "precomputed"."""
    if name == "linear":
        return Linear()
    if name in ("rbf", "laplacian"):
        if gamma == 0:
            return Constant(1.0)
        return RBF((2 * gamma) ** -0.5) if name == "rbf" else Laplacian(1 / gamma)
    degree = checks.count(degree, "degree")
    coef0 = number(coef0, "coef0", because=" Below 0 the kernel is not positive definite.")
    return Polynomial(degree, coef0, gamma**-0.5) if gamma else Constant(coef0**degree)


def gamma_value(gamma: Any, x: np.ndarray, weights: np.ndarray | None) -> float:
    """The number that "scale", "auto" or `None` stands for on these rows."""
    if not isinstance(gamma, str | None) or gamma not in ("scale", "auto", None):
        return number(gamma, "gamma", because=' It may also be "scale" or "auto".')
    if gamma != "scale":
        return 1 / x.shape[1]
    deviations = x - x.dtype.type(np.average(x.mean(axis=1, dtype=float), weights=weights))
    squares = np.einsum("ij,ij->i", deviations, deviations, dtype=float)
    spread = float(np.average(squares, weights=weights))
    return 1 / spread if spread else 1.0


def number(value: Any, name: str, *, zero: bool = True, because: str = "") -> float:
    """A parameter that must be a finite number, and not negative."""
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf and (zero or value)):
        least = "at least 0" if zero else "above 0"
        raise ValueError(f"{name} must be a finite number {least}, not {value!r}.{because}")
    return float(value)
