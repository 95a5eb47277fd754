import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize

import jaxrkhs as rk
from tests import oracles
from tests.helpers import N, assert_close, compilations, normal, regression, uneven_weights
from tests.selection import exact


def least(criterion, start):
    """The minimum of a function of positive numbers, near `start`."""
    options = {"xatol": 1e-2, "fatol": 1e-4}
    return minimize(
        lambda t: criterion(*np.exp(t)), np.log(start), method="Nelder-Mead", options=options
    ).fun


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e5])
def test_it_finds_the_least_leave_one_out_error_from_a_poor_start(unit):
    (x, y, _), options = regression(), dict(weights=uneven_weights(), intercept=True)
    x, y = unit * x, unit * (y + 10)
    tuned = rk.tune(rk.RBF(1.0), x, y, 10.0, **options)

    def criterion(lengthscale, reg):
        return exact.refitted_mse(lengthscale, x, y, reg, **options) / unit**2

    found = criterion(float(tuned.kernel.lengthscale), float(tuned.reg))
    assert found <= 1.01 * least(criterion, [unit, 0.01])
    assert tuned.history.shape == (201,)
    assert_close(tuned.history[0] / unit**2, criterion(1.0, 10.0))
    assert_close(tuned.history[-1] / unit**2, found, 1e-3)


def test_it_finds_the_most_likely_scale_and_noise_of_unscaled_targets():
    x, y, _ = regression()
    tuned = rk.tune(1.0 * rk.RBF(0.01), x, 1e4 * y, 1.0, criterion="likelihood")

    def criterion(scale, lengthscale, reg):
        value = exact.likelihood(lengthscale, x, 1e4 * y / np.sqrt(scale), reg / scale)
        return N / 2 * np.log(scale) - value

    found = criterion(*map(float, (tuned.kernel.scale, tuned.kernel.kernel.lengthscale, tuned.reg)))
    assert found <= least(criterion, [1e8, 1.0, 1e6]) + 0.05
    assert_close(tuned.history[-1], found, 1e-3)


@pytest.mark.parametrize("criterion", ["loo", "likelihood"])
def test_batches_come_close_to_the_optimum_on_all_the_rows(criterion, capsys):
    x, y, _ = regression(1200)
    weights = np.minimum(uneven_weights(1200), 1)
    start, wild = 1.0 * rk.Matern(1.5, jnp.full(3, 0.01)), jnp.where(weights > 0, y, 1e6)
    options = dict(criterion=criterion, weights=weights, max_steps=30, progress=True)
    tuned = rk.tune(start, x, wild, 1.0, **options)
    assert "30/30" in capsys.readouterr().err
    lengthscale, weights = np.asarray(tuned.kernel.kernel.lengthscale), np.asarray(weights)
    assert lengthscale[0] < lengthscale[1] < lengthscale[2]  # A wave, a line, and no effect.
    residuals = rk.loo_residuals(tuned.kernel, x, y, tuned.reg, weights=weights)
    assert np.sqrt(np.average(residuals**2, weights=weights)) < 0.115  # The noise is 0.1.


def test_frozen_parameters_and_precomputed_matrices_stay_as_they_are():
    x, y, _ = regression()
    matrix = oracles.rbf(x, x).astype(np.float32)
    periodic = rk.Mapped(rk.Periodic(7.3), lambda i: i.astype(float))
    kernel = 2.0 * rk.Precomputed(matrix) + periodic
    options = dict(optimizer=optax.adamw(0.1, weight_decay=0.1), max_steps=10)
    tuned = rk.tune(kernel, np.arange(N), y, 1.0, frozen=lambda k: k.right.kernel.period, **options)
    assert np.array_equal(tuned.kernel.left.kernel.matrix, matrix)
    assert tuned.kernel.right.kernel.period == periodic.kernel.period
    assert tuned.kernel.right.kernel.lengthscale != 1 and tuned.kernel.left.scale != 2
    assert tuned.history[-1] < tuned.history[0]


def test_a_network_trains_under_a_line_search():
    x, y, _ = regression()
    kernel = rk.Mapped(rk.RBF(), eqx.nn.MLP(3, 2, 8, 1, jnp.tanh, key=jax.random.key(0)))
    tuned = rk.tune(kernel, x, y, 0.1, optimizer=optax.lbfgs(), max_steps=20)
    assert tuned.history[-1] < tuned.history[0] / 4
    assert_close(
        jnp.mean(rk.loo_residuals(tuned.kernel, x, y, tuned.reg) ** 2), tuned.history[-1], 1e-3
    )


def test_captured_values_are_fresh_and_do_not_recompile():
    (x, y, _), captured = regression(), {"stretch": 1.0}
    kernel = rk.Mapped(rk.RBF(), lambda point: captured["stretch"] * point)
    rk.tune(kernel, x, y, 0.1, optimizer=optax.sgd(0.1), max_steps=1, progress=True)
    captured["stretch"] = 2.0
    with compilations() as seen:
        tuned = rk.tune(kernel, x, y, 0.2, optimizer=optax.sgd(0.01), max_steps=1, progress=True)
    assert not seen

    def criterion(log_lengthscale):
        return np.log(exact.refitted_mse(np.exp(log_lengthscale), 2 * x, y, 0.2))

    slope = oracles.directional_derivative(criterion, 0.0, 1.0)
    assert_close(np.log(tuned.kernel.kernel.lengthscale), -0.01 * slope, 1e-3)


def test_vmap_with_a_reg_for_each_target_and_a_bad_value():
    x, y, _ = regression()
    y = jnp.stack([y, y + normal(9, N)], axis=1)
    run = jax.vmap(
        lambda reg: rk.tune(rk.RBF(), x, y, reg, optimizer=optax.adam(0.2), max_steps=20)
    )
    tuned = jax.jit(run)(jnp.array([[0.1, 0.1], [0.1, -1.0]]))
    assert tuned.reg[0, 0] < tuned.reg[0, 1]
    assert np.isnan(tuned.reg[1]).all() and np.isnan(tuned.kernel.lengthscale[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(criterion="gcv"), "criterion"),
        (dict(criterion="likelihood", intercept=True), "Constant"),
        (dict(frozen=lambda k: 1.0), "frozen"),
        (dict(max_steps=-1), "max_steps"),
        (dict(weights=np.eye(N)[0], intercept=True), "two rows"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        rk.tune(rk.RBF(), *regression()[:2], 0.1, **options)
