"""One grid over every verb and solver: derivatives against finite differences, and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, assert_close, assert_gradient, normal, regression

pytestmark = pytest.mark.usefixtures("x64")

ROWS = 16
TIGHT = 1e-18  # A gap at which a finite difference of the fit itself is accurate.


def fitted(verb, *args, **options):
    def predict(kernel, x, y, reg, weights, **centers):
        solution = verb(kernel, x, y, *args, reg, weights=weights, **centers, **options)
        return solution.predict(normal(5, 4, D))

    return predict


def svm(kernel, x, y, C, **options):
    return rk.svm(kernel, x, jnp.where(y > 0, 1.0, -1.0), C, **options)


def descend(kernel, x, y, reg, weights, **options):
    def functional(f):
        return jnp.sum(weights * jnp.cosh(f.at_centers() - y)) + reg * rk.squared_norm(f)

    return rk.descend(functional, rk.Function(kernel, x, 0 * y), **options)


def posterior(kernel, x, y, reg, weights):
    factor = rk.factor(kernel, x, reg, weights=weights)
    return factor.solve(y)[:4] + factor.logdet + factor.variance(normal(5, 4, D))


VERBS = {
    "ridge, Cholesky": fitted(rk.ridge, solver=rk.Cholesky()),
    "ridge, CG": fitted(rk.ridge, solver=rk.CG(), intercept=True),
    "ridge, Descent": fitted(rk.ridge, solver=rk.Descent(), tol=TIGHT),
    "ridge on centers": fitted(rk.ridge, intercept=True),
    "fit, Newton": fitted(rk.fit, optax.log_cosh, intercept=True, tol=TIGHT),
    "fit on centers": fitted(rk.fit, optax.log_cosh, tol=TIGHT),
    "svm": fitted(svm, intercept=True, tol=1e-12),
    "svr": fitted(rk.svr, tol=1e-12),
    "descend": fitted(descend),
    "descend, 5 steps": fitted(descend, optimizer=optax.sgd(0.02), tol=0, max_steps=5),
    "factor": posterior,
}


def inputs_of(name, seed=0):
    x, y, _ = regression(ROWS, seed)
    inputs = dict(kernel=rk.RBF(np.array([1.0, 1.5, 0.8]) + seed / 10), x=x, y=y)
    inputs |= dict(reg=jnp.asarray(1.3 + seed), weights=1 + jnp.arange(ROWS) % 3 / 2)
    return inputs | ({"centers": normal(seed + 7, 5, D)} if "centers" in name else {})


def scalar(name):
    return lambda inputs: VERBS[name](**inputs) @ jnp.array([1.0, -2.0, 0.5, 1.5])


@pytest.mark.parametrize("name", VERBS)
@pytest.mark.slow
def test_grad_jvp_and_vmap_in_every_input(name):
    inputs, loss = inputs_of(name), scalar(name)
    direction = oracles.random_direction(inputs)

    @jax.jit
    def everything(inputs):
        return *jax.value_and_grad(loss)(inputs), jax.jvp(loss, (inputs,), (direction,))[1]

    def value(inputs):
        return float(everything(inputs)[0])

    _, gradient, tangent = everything(inputs)
    assert_gradient(gradient, value, inputs, 2e-4)
    assert_close(tangent, oracles.tree_dot(gradient, direction), 1e-6)

    # Other kernels, values of reg and data sets, all in one batch.
    batch = [inputs_of(name, seed) for seed in (1, 2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batch)
    assert_close(jax.jit(jax.vmap(loss))(stacked), [value(one) for one in batch], 1e-6)


@pytest.mark.parametrize("name", ["ridge, Cholesky", "ridge, CG", "ridge on centers"])
def test_second_derivatives_through_ridge(name):
    inputs = inputs_of(name)
    direction = oracles.random_direction(inputs)

    def exact(inputs):
        def kernel(a, b):
            return oracles.rbf(a, b, np.asarray(inputs["kernel"].lengthscale))

        rest = {key: value for key, value in inputs.items() if key != "kernel"}
        options = dict(queries=normal(5, 4, D), intercept=name != "ridge, Cholesky")
        return oracles.ridge_predictions(kernel, **rest, **options) @ np.array([1, -2, 0.5, 1.5])

    def at(t):
        return exact(jax.tree.map(lambda a, d: a + t * d, inputs, direction))

    bend = jax.jit(lambda inputs: jax.jvp(jax.grad(scalar(name)), (inputs,), (direction,))[1])
    expected = (at(1e-4) - 2 * at(0) + at(-1e-4)) / 1e-8
    assert_close(oracles.tree_dot(bend(inputs), direction), expected, 1e-4)
