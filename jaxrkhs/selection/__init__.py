"""Choosing the kernel and `reg`: leave-one-out, the marginal likelihood, paths and `tune`."""

from .criteria import log_marginal_likelihood, loo_residuals
from .lengthscale import median_lengthscale
from .path import Path, ridge_path
from .tune import Tuned, tune

__all__ = [
    "Path",
    "Tuned",
    "log_marginal_likelihood",
    "loo_residuals",
    "median_lengthscale",
    "ridge_path",
    "tune",
]
