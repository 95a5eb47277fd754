"""Every verb as a scalar function of (kernel, x, y), for tests that run or compile them all."""

import jax
import jax.numpy as jnp
import optax

import jaxrkhs as rk


def _predicted(solution, x):
    return jnp.sum(solution.predict(x[:8]))


def _descend(kernel, x, y):
    def functional(f):
        return jnp.sum((f.at_centers() - y) ** 2) + rk.squared_norm(f)

    return _predicted(rk.descend(functional, rk.Function(kernel, x, 0 * y)), x)


def _ridge(**options):
    return lambda kernel, x, y: _predicted(rk.ridge(kernel, x, y, 0.5, **options), x)


SOLVERS = {
    "cholesky": _ridge(solver=rk.Cholesky()),
    "cg": _ridge(solver=rk.CG(), intercept=True),
    "descent": _ridge(solver=rk.Descent()),
    "centers": lambda k, x, y: _predicted(rk.ridge(k, x, y, 0.5, centers=x[:64]), x),
    "newton": lambda k, x, y: _predicted(rk.fit(k, x, y, optax.log_cosh, 0.5), x),
    "svm": lambda k, x, y: _predicted(rk.svm(k, x, jnp.where(y > 0, 1.0, -1.0), intercept=True), x),
    "descend": _descend,
}

OTHERS = {
    "gram": lambda k, x, y: rk.gram(k, x).sum() + rk.diagonal(k, x).sum(),
    "matvec": lambda k, x, y: rk.matvec(k, x, x + 1, y).sum() + rk.mmd2(k, x, x + 1),
    "small": lambda k, x, y: sum(SOLVERS[s](k, x[:99], y[:99]) for s in ("cholesky", "newton")),
    "svr": lambda k, x, y: _predicted(rk.svr(k, x, y), x),
    "project": lambda k, x, y: rk.norm(
        rk.project(rk.Function(k, x, y), rk.select_centers(k, x, 64, key=jax.random.key(0)))
    ),
    "factor": lambda k, x, y: rk.factor(k, x, 0.5).variance(x[:8]).sum(),
    "criteria": lambda k, x, y: (
        rk.log_marginal_likelihood(k, x, y, 0.5) + rk.loo_residuals(k, x, y, 0.5).sum()
    ),
    "path": lambda k, x, y: rk.ridge_path(k, x, y, jnp.array([0.1, 1.0])).loo_mse.sum(),
}
