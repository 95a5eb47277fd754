"""The criteria from their definitions, in NumPy float64."""

import functools

import numpy as np
from scipy.stats import multivariate_normal

from tests import oracles


def refitted_residuals(lengthscale, x, y, reg, weights=None, intercept=False):
    """One fit for each row, without it."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)
    kernel, residuals = functools.partial(oracles.rbf, lengthscale=lengthscale), []
    for i in range(len(x)):
        rest = np.arange(len(x)) != i
        options = dict(weights=weights[rest], intercept=intercept)
        predictions = oracles.ridge_predictions(kernel, x[rest], y[rest], reg, x[[i]], **options)
        residuals.append(y[i] - predictions[0])
    return np.array(residuals)


def refitted_mse(lengthscale, x, y, reg, weights=None, intercept=False):
    residuals = refitted_residuals(lengthscale, x, y, reg, weights, intercept)
    return np.average(residuals**2, axis=0, weights=weights)


def likelihood(lengthscale, x, y, reg, weights=None):
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)
    x, y, weights = (np.asarray(a, np.float64)[weights > 0] for a in (x, y, weights))
    columns, gram = y.reshape(len(y), -1).T, oracles.rbf(x, x, lengthscale)
    regs = np.broadcast_to(np.asarray(reg, np.float64), len(columns))
    return sum(
        multivariate_normal(cov=gram + np.diag(noise / weights)).logpdf(column)
        for column, noise in zip(columns, regs, strict=True)
    )
