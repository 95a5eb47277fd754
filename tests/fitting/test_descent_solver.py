"""`Descent` reaches the minimiser that the other solvers do, and can be stopped and resumed."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.fitting import risk_oracle
from tests.helpers import (
    D,
    M,
    N,
    assert_close,
    assert_predictions,
    compilations,
    normal,
    regression,
    uneven_weights,
)

exact = partial(oracles.ridge_predictions, oracles.rbf)
BATCHES = rk.Descent(batch_size=16)  # Three to a pass, and not all full.


def three_targets(centers=False):
    x, y, z = regression()
    y, regs = jnp.stack([y, 100 + x[:, 2], 1e-3 * y**2], axis=1), jnp.array([0.1, 1, 0.03])
    centers = normal(9, 12, D) if centers else None
    return x, y, regs, z, dict(weights=uneven_weights(), intercept=True, centers=centers)


@pytest.mark.parametrize(
    ("centers", "dtype"), [(False, "float32"), (True, "float64")], indirect=["dtype"]
)
def test_batches_with_weights_an_intercept_and_a_reg_for_each_target(centers, dtype):
    x, y, regs, z, options = three_targets(centers)
    solution = rk.ridge(rk.RBF(), x, y, regs, solver=BATCHES, **options)
    assert solution.converged and solution.function.coefficients.dtype == dtype
    assert_predictions(solution.predict(z), exact(x, y, regs, z, **options))
    assert solution.history[-1] == solution.objective < solution.history[0]
    assert len(solution.history) == solution.steps // 3 + 1
    assert all(a.dtype.itemsize <= dtype.itemsize for a in jax.tree.leaves(solution.state))


@pytest.mark.parametrize("scale", [1e-20, 0.0, 1e15])
def test_the_answer_scales_with_the_targets(scale):
    x, y, regs, z, options = three_targets()
    solution = rk.ridge(rk.RBF(), x, scale * y, regs, solver=BATCHES, **options)
    assert_predictions(solution.predict(z), scale * exact(x, y, regs, z, **options))


@pytest.mark.parametrize(("centers", "solver"), [(False, BATCHES), (True, rk.Descent())])
def test_a_softmax(centers, solver):
    x, y, _, z, options = three_targets(centers)
    labels, loss = (
        np.digitize(y[:, 0], [-0.5, 0.5]),
        optax.softmax_cross_entropy_with_integer_labels,
    )
    solution = rk.fit(rk.RBF(), x, labels, loss, 0.01, outputs=3, solver=solver, **options)
    predict, least = risk_oracle.minimiser(
        risk_oracle.softmax, x, labels, 0.01, outputs=3, **options
    )
    assert_predictions(solution.predict(z), predict(z))
    assert_close(solution.objective, least)


def test_a_loss_that_stiffens_and_one_with_a_corner():
    x, y, z = regression()

    def fit(y, corner):
        def loss(f, y):
            return jnp.where(corner, jnp.abs(f - y), jnp.exp(f) - y * f)

        return rk.fit(rk.RBF(), x, y, loss, 0.1, solver=rk.Descent())

    counts = jnp.round(jnp.exp(3 * y + 1))
    predict, _ = risk_oracle.minimiser(risk_oracle.poisson, x, counts, 0.1)
    assert_predictions(fit(counts, jnp.array(False)).predict(z), predict(z))
    with pytest.warns(rk.ConvergenceWarning, match="svm"):
        assert not fit(y, jnp.array(True)).converged


def test_fifty_times_fewer_passes_than_plain_descent():
    x, y, _ = regression(1000)
    spectrum, basis = np.linalg.eigh(oracles.rbf(x, x))
    shrunk = spectrum / (spectrum + 0.01) * (basis.T @ np.asarray(y))
    goal, steps = 0.01 * np.linalg.norm(shrunk), np.linspace(1, 2, 200)[:, None] / spectrum[-1]
    plain = (1 - steps * (spectrum + 0.01)) ** (50 * 8) * shrunk
    assert np.linalg.norm(plain, axis=1).min() > goal
    solution = rk.ridge(rk.RBF(), x, y, 0.01, solver=rk.Descent(), tol=0, max_steps=8)
    assert np.linalg.norm(solution.predict(x) - basis @ shrunk) < goal


def test_an_unfinished_run_warns_with_its_duality_gap_and_tol_bounds_it():
    x, y, _ = regression()
    fit = partial(rk.ridge, rk.RBF(), x, y, solver=BATCHES)
    with pytest.warns(rk.ConvergenceWarning, match="max_steps"):
        early = fit(0.1, max_steps=2)
    a = np.asarray(early.function.coefficients)
    gap = np.sum((oracles.rbf(x, x) @ a + 0.1 * a - np.asarray(y)) ** 2) / 2
    assert early.steps == 2 and not early.converged
    assert_close(early.error, gap / oracles.ridge_objective(oracles.rbf, x, y, 0.1, x, a), 1e-3)
    with compilations() as seen:
        loose, tight = fit(0.3, tol=1e-3), fit(0.3, tol=1e-9)
    assert not seen
    assert tight.error <= 1e-9 < loose.error <= 1e-3


@pytest.mark.parametrize("rate", [0.5, 3.0, 1e6])
def test_an_optax_optimizer_converges_even_if_its_step_is_too_long(rate):
    x, y, z = regression()
    solver = rk.Descent(optax.sgd(rate, momentum=0.5))
    solution = rk.ridge(rk.RBF(), x, y, 0.1, solver=solver)
    assert_predictions(solution.predict(z), exact(x, y, 0.1, z))
    assert solution.history.max() == solution.history[0]


def test_a_saved_run_resumes_exactly():
    x, y, regs, z, options = three_targets(centers=True)
    optimizer = optax.chain(optax.add_noise(1e-6, 0.5, key=0), optax.adam(lambda t: 0.1 / (1 + t)))
    solver = rk.Descent(optimizer, 16)
    fit = partial(rk.ridge, rk.RBF(), x, y, solver=solver, tol=0, **options)
    start = dict(key=jax.random.key(5))
    whole, first = fit(regs, max_steps=20, **start), fit(regs, max_steps=7, **start)
    saved = dataclasses.replace(first, state=jax.tree.map(np.array, first.state))
    resumed = fit(regs, max_steps=13, init=saved)
    assert (first.steps, resumed.steps, whole.steps) == (7, 20, 20)
    jax.tree.map(np.testing.assert_array_equal, resumed.state, whole.state)
    np.testing.assert_array_equal(resumed.predict(z), whole.predict(z))
    assert np.any(fit(regs, max_steps=20).predict(z) != whole.predict(z))
    assert fit(2 * regs, max_steps=13, init=saved).steps == 13  # Another problem starts afresh.


def test_vmap_of_a_gradient():
    x, y, z = regression()
    u = np.asarray(normal(4, M))

    def score(y, reg):
        return u @ rk.ridge(rk.RBF(), x, y, reg, solver=BATCHES).predict(z)

    regs = jnp.array([0.1, 1.0])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(score), (None, 0)))(y, regs)
    for value, gradient, reg in zip(values, gradients, regs, strict=True):
        expected = u @ exact(x, np.eye(N), reg, z)
        assert_close(gradient, expected, 2e-3)
        assert_close(value, expected @ np.asarray(y), 1e-2)


def test_bad_arguments():
    x, y, _ = regression()
    with pytest.raises(ValueError, match="batch_size"):
        rk.Descent(batch_size=0)
    with pytest.raises(TypeError, match="optax"):
        rk.Descent(0.1)
    with pytest.raises(TypeError, match="line searches"):
        rk.ridge(rk.RBF(), x, y, 0.1, solver=rk.Descent(optax.lbfgs()))
