"""Smooth losses in NumPy float64, and the minimiser of their regularised risk by SciPy.

A loss maps predictions (n, k) and targets to its values, slopes (n, k) and Hessians (n, k, k).
"""

import numpy as np
from scipy import optimize, special

from tests import oracles


def _elementwise(formula):
    def loss(f, y):
        values, slopes, bends = formula(f, y.reshape(f.shape))
        return values.sum(axis=1), slopes, bends[:, :, None] * np.eye(f.shape[1])

    return loss


@_elementwise
def squared(f, y):
    return (f - y) ** 2 / 2, f - y, np.ones_like(f)


@_elementwise
def huber(f, y):
    return special.huber(1.0, f - y), np.clip(f - y, -1, 1), 1.0 * (np.abs(f - y) < 1)


@_elementwise
def logistic(f, y):
    p = special.expit(f)
    return np.logaddexp(0, f) - y * f, p - y, p * (1 - p)


@_elementwise
def poisson(f, y):
    return np.exp(f) - y * f, np.exp(f) - y, np.exp(f)


def softmax(f, labels):
    p, eye = special.softmax(f, axis=1), np.eye(f.shape[1])
    y = eye[labels.astype(int)]
    return special.logsumexp(f, axis=1) - (y * f).sum(1), p - y, p[:, :, None] * (eye - p[:, None])


def minimiser(
    loss, x, y, reg, *, lengthscale=1.0, outputs=None, weights=None, intercept=False, centers=None
):
    """The function that predicts, and J, for an RBF kernel."""
    y, reg, centers = np.asarray(y, np.float64), float(reg), x if centers is None else centers
    shape = y.shape[1:] if outputs is None else (outputs,)
    w = np.ones(len(y)) if weights is None else np.asarray(weights, np.float64)
    values, vectors = np.linalg.eigh(oracles.rbf(centers, centers, lengthscale))
    kept = values > 1e-14 * values[-1]
    basis, k = vectors[:, kept] / np.sqrt(values[kept]), int(np.prod(shape))

    def features(points):
        orthonormal = oracles.rbf(points, centers, lengthscale) @ basis
        return np.column_stack([orthonormal, np.full(len(points), float(intercept))])

    design, penalty = features(x), reg * np.repeat(np.append(np.ones(kept.sum()), 0), k)

    def value_and_gradient(u):
        values, slopes, _ = loss(design @ u.reshape(-1, k), y)
        gradient = (design.T @ (w[:, None] * slopes)).ravel() + penalty * u
        return w @ values + penalty @ u**2 / 2, gradient

    def hessian(u):
        bends = w[:, None, None] * loss(design @ u.reshape(-1, k), y)[2]
        blocks = np.einsum("ni,nab,nj->iajb", design, bends, design, optimize=True)
        return blocks.reshape(len(u), -1) + np.diag(penalty)

    start = np.zeros(len(penalty))
    u = optimize.minimize(value_and_gradient, start, jac=True, hess=hessian, method="trust-ncg").x
    for _ in range(3):  # SciPy goes by values, which run out of digits before gradients do.
        u -= np.linalg.lstsq(hessian(u), value_and_gradient(u)[1], rcond=1e-12)[0]
    objective, gradient = value_and_gradient(u)
    assert np.abs(gradient).max() < 1e-8
    return lambda z: (features(z) @ u.reshape(-1, k)).reshape(len(z), *shape), objective
