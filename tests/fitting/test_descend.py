import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, M, N, assert_close, normal, regression

REG = 0.5


def problem(lengthscale=1.0, scale=1.0):
    with jax.ensure_compile_time_eval():
        x, y, _ = regression()

    def functional(f):
        return scale * (jnp.sum((f.at_centers() - y) ** 2) + REG * rk.squared_norm(f)) / 2

    return functional, rk.Function(rk.RBF(lengthscale), x, jnp.zeros(N))


def plain_descent(steps, lengthscale=1.0):
    """The coefficients after steps of 0.05, and the objective there."""
    x, y, _ = regression()
    matrix, a = oracles.rbf(x, x, lengthscale), np.zeros(N)
    for _ in range(steps):
        a -= 0.05 * (matrix @ a - np.asarray(y) + REG * a)
    return a, (np.sum((matrix @ a - np.asarray(y)) ** 2) + REG * a @ matrix @ a) / 2


def test_sgd_takes_exact_steps_and_reports_where_it_stopped():
    x, y, _ = regression()
    solution = rk.descend(*problem(), optax.sgd(0.05), tol=0, max_steps=5)
    a, objective = plain_descent(5)
    assert solution.steps == 5
    assert_close(solution.function.coefficients, a)
    assert_close(solution.objective, objective)
    assert len(solution.history) >= 5 and np.all(np.diff(solution.history) < 0)
    matrix, y = oracles.rbf(x, x), np.asarray(y)
    gradient = matrix @ a - y + REG * a
    assert_close(solution.error, np.sqrt(gradient @ matrix @ gradient / (y @ matrix @ y)), 1e-3)


def test_its_own_steps_suit_a_functional_of_any_scale(dtype):
    x, y, z = regression()
    expected = oracles.ridge_predictions(oracles.rbf, x, y, REG, z)
    for scale in (1.0, 1e-6, 1e6):
        solution = rk.descend(*problem(scale=jnp.asarray(scale)))
        assert solution.converged
        assert_close(solution.predict(z), expected, 1e-2 if dtype == np.float32 else 1e-4)


def test_evaluated_points_join_the_centers_once(capsys):
    x, y, z = regression()
    start = rk.Function(rk.RBF(), normal(5, M, D), normal(6, M))
    solution = rk.descend(
        lambda f: jnp.sum((f(x) - y) ** 2) + REG * rk.squared_norm(f), start, progress=True
    )
    assert solution.function.centers.shape == (M + N, D)
    assert_close(solution.predict(z), oracles.ridge_predictions(oracles.rbf, x, y, REG, z), 1e-2)
    assert capsys.readouterr().err


@pytest.mark.parametrize("rate", [1e-4, 1e3], ids=["too slow", "diverging"])
def test_an_unfinished_descent_warns(rate):
    with pytest.warns(rk.ConvergenceWarning):
        solution = rk.descend(*problem(), optax.sgd(rate), max_steps=20)
    assert not solution.converged


def test_history_is_padded_with_nan_under_jit():
    functional, start = problem()
    solution = jax.jit(lambda f: rk.descend(functional, f, tol=1e-2, max_steps=200))(start)
    steps, history = int(solution.steps), np.asarray(solution.history)
    assert solution.converged and 0 < steps < 199
    assert np.all(np.isfinite(history[:steps])) and np.all(np.isnan(history[steps + 1 :]))


def test_a_fixed_number_of_steps_is_differentiated_through(x64):
    def objective(lengthscale):
        return rk.descend(*problem(lengthscale), optax.sgd(0.05), tol=0, max_steps=5).objective

    expected = oracles.directional_derivative(lambda scale: plain_descent(5, scale)[1], 1.0, 1.0)
    assert_close(jax.jit(jax.grad(objective))(1.0), expected, 1e-6)
