"""Programs that learn by differentiating through `ridge`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrkhs as rk
from tests import oracles
from tests.helpers import assert_close, normal, regression


def train(loss, model, rate, steps):
    """The model after some steps of Adam."""
    optimizer = optax.adam(rate)

    @jax.jit
    def update(model, state):
        updates, state = optimizer.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for _ in range(steps):
        model, state = update(model, state)
    return model


def test_a_deep_kernel_learns_the_one_direction_that_matters():
    x = normal(0, 3, 100, 8)  # To fit, to train on, and to test on.
    y = jnp.sin(x.sum(axis=2) / 2)
    start = rk.Mapped(rk.RBF(), eqx.nn.MLP(8, 2, 16, 1, jnp.tanh, key=jax.random.key(0)))

    def loss(kernel, part=1):
        return jnp.mean((rk.ridge(kernel, x[0], y[0], 0.1).predict(x[part]) - y[part]) ** 2)

    assert loss(train(loss, start, 0.02, 100), 2) < loss(start, 2) / 5


def test_one_gradient_over_many_few_shot_tasks():
    x, phases = normal(0, 16, 10, 1), normal(1, 16, 1)
    y = jnp.sin(2 * x[..., 0] + phases)

    def task(lengthscale, x, y):
        return jnp.mean(
            (rk.ridge(rk.RBF(lengthscale), x[:5], y[:5], 0.1).predict(x[5:]) - y[5:]) ** 2
        )

    def expected(lengthscale):
        kernel = lambda a, b: oracles.rbf(a, b, lengthscale)  # noqa: E731
        tasks = zip(np.asarray(x), np.asarray(y), strict=True)
        errors = [
            oracles.ridge_predictions(kernel, a[:5], b[:5], 0.1, a[5:]) - b[5:] for a, b in tasks
        ]
        return np.mean(np.square(errors))

    loss = lambda lengthscale: jax.vmap(task, (None, 0, 0))(lengthscale, x, y).mean()  # noqa: E731
    value, slope = jax.jit(jax.value_and_grad(loss))(2.0)
    assert_close(value, expected(2.0), 1e-3)
    assert_close(slope, oracles.directional_derivative(expected, 2.0, 1.0), 1e-3)


def test_ten_learned_rows_stand_for_a_data_set():
    (x, y, _), (x_test, y_test, _) = regression(300), regression(300, seed=7)

    def loss(rows, x=x, y=y):
        return jnp.mean((rk.ridge(rk.RBF(1.5), *rows, 0.01).predict(x) - y) ** 2)

    start = x[:10], y[:10]
    assert loss(train(loss, start, 0.05, 200), x_test, y_test) < loss(start, x_test, y_test) / 4
