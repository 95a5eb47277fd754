import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, M, N, assert_close, compilations, normal, rbf_values, regression

UNREPRESENTABLE = (TypeError, ValueError, NotImplementedError)


def function(*outputs):
    return rk.Function(rk.RBF(), normal(0, N, D), normal(1, N, *outputs))


def squares(f, z):
    return jnp.sum(f(z) ** 2)


def squares_gradient(f, z, queries):
    return oracles.rbf(queries, z) @ (2 * rbf_values(f, z))


SPELLINGS = {
    "batch": squares,
    "vmap": lambda f, z: jnp.sum(jax.vmap(f)(z) ** 2),
    "jit": jax.jit(squares),
    "scan": lambda f, z: jax.lax.scan(lambda total, p: (total + f(p) ** 2, None), 0.0, z)[0],
    "cond": lambda f, z: jax.lax.cond(z[0, 0] < 99, lambda: squares(f, z), lambda: f(z[0])),
    "two calls": lambda f, z: squares(f, z[:5]) + squares(f, z[5:]),
    "arithmetic": lambda f, z: squares((3 * f - f) / 4 + f, z) / 2.25,
    "inner": lambda f, z: jnp.sum(
        jax.vmap(lambda point: rk.inner(f, rk.representer(f.kernel, point)))(z) ** 2
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_functional_has_the_same_gradient(spelling):
    f, z = function(), normal(2, M, D)
    value, gradient = rk.value_and_grad(SPELLINGS[spelling])(f, z)
    assert_close(value, np.sum(rbf_values(f, z) ** 2))
    assert_close(rbf_values(gradient, f.centers), squares_gradient(f, z, f.centers), 1e-4)


def test_many_outputs_and_auxiliary_values():
    f, z = function(2), normal(2, M, D)

    def functional(f, z):
        return squares(f, z) + rk.squared_norm(f), {"values": f(z)}

    gradient, aux = rk.grad(functional, has_aux=True)(f, z)
    assert_close(aux["values"], rbf_values(f, z))
    assert_close(rbf_values(gradient, z), squares_gradient(f, z, z) + 2 * rbf_values(f, z), 1e-4)


def test_distance_to_another_function():
    f, g = function(), rk.Function(rk.RBF(), normal(2, M, D), normal(3, M))
    gradient, z = rk.grad(lambda f: rk.norm(f - g))(f), normal(4, M, D)
    expected = (rbf_values(f, z) - rbf_values(g, z)) / float(rk.norm(f - g))
    assert_close(rbf_values(gradient, z), expected, 1e-4)


def test_the_gradient_of_a_squared_norm_is_zero_at_zero():
    gradient = rk.grad(lambda f: rk.norm(f) ** 2)(0.0 * function())
    assert np.all(gradient.coefficients == 0)


def test_a_functional_gradient_is_itself_differentiable(x64):
    f, z = function(), normal(2, M, D)

    def slope(lengthscale):
        moved = rk.Function(rk.RBF(lengthscale), f.centers, f.coefficients)
        return rk.grad(squares)(moved, z)(z[0])

    def exact(lengthscale):
        values = oracles.rbf(z, f.centers, lengthscale) @ np.asarray(f.coefficients)
        return 2 * oracles.rbf(z, z, lengthscale)[0] @ values

    expected = oracles.directional_derivative(exact, 1.0, 1.0)
    assert_close(jax.jit(jax.grad(slope))(1.0), expected, 1e-6)


def test_reading_the_coefficients_is_refused():
    with pytest.raises(UNREPRESENTABLE, match="coefficients"):
        rk.grad(lambda f: jnp.sum(f.coefficients**2))(function())


def test_a_derivative_in_the_point_is_refused():
    with pytest.raises(UNREPRESENTABLE, match="deriv|differentia"):
        rk.grad(lambda f: jnp.sum(jax.grad(lambda point: f(point))(jnp.ones(D))))(function())


def test_optax_cannot_apply_a_gradient_to_the_whole_function():
    f = function()
    gradient = rk.grad(rk.squared_norm)(f)
    with pytest.raises((TypeError, ValueError)):
        optax.apply_updates(f, gradient)


def test_a_captured_variable_is_never_stale_and_does_not_recompile():
    f, captured = function(), {}
    gradient = rk.grad(lambda f: squares(f, captured["points"]))
    for seed in (2, 3):
        z = captured["points"] = normal(seed, M, D)
        with compilations() as seen:
            result = gradient(f)
        assert_close(rbf_values(result, z), squares_gradient(f, z, z), 1e-4)
    assert not seen


def test_a_loop_by_hand_stays_on_its_centers():
    x, y, _ = regression()
    f, expected = rk.Function(rk.RBF(), x, jnp.zeros(N)), np.zeros(N)
    for _ in range(3):
        f = f - 0.01 * rk.grad(lambda f: jnp.sum((f(x) - y) ** 2) + rk.squared_norm(f))(f)
        expected -= 0.02 * (oracles.rbf(x, x) @ expected - np.asarray(y) + expected)
    assert_close(f.coefficients, expected)


def test_step_on_mini_batches_with_momentum_inside_scan():
    x, y, _ = regression()
    batches, optimizer = np.array([[0, 1, 2], [7, 7, 3], [2, 39, 0]]), optax.sgd(0.1, momentum=0.5)

    def functional(f, rows):
        return jnp.sum((f.at_centers(rows) - y[rows]) ** 2) / 2

    def body(carry, rows):
        f, state, value = rk.step(functional, carry[0], optimizer, carry[1], rows)
        return (f, state), value

    f = rk.Function(rk.RBF(), x, jnp.zeros(N))
    (f, _), values = jax.lax.scan(body, (f, optimizer.init(f.coefficients)), batches)
    expected, velocity = np.zeros(N), np.zeros(N)
    for rows, value in zip(batches, values, strict=True):
        residuals = (oracles.rbf(x, x) @ expected - np.asarray(y))[rows]
        assert_close(value, np.sum(residuals**2) / 2)
        velocity = velocity / 2 + np.bincount(rows, residuals, N)
        expected -= 0.1 * velocity
    assert_close(f.coefficients, expected)


def test_step_refuses_a_gradient_that_leaves_the_centers():
    f, optimizer = function(), optax.sgd(0.1)
    with pytest.raises(ValueError, match="at_centers"):
        rk.step(squares, f, optimizer, optimizer.init(f.coefficients), normal(2, M, D))
