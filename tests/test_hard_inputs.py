"""Valid programs at the edges of what the package promises, each with its right answer."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from scipy.spatial.distance import pdist

import jaxrkhs as rk
from tests import oracles
from tests.helpers import assert_close, assert_predictions, normal, regression

X = np.linspace(-3, 3, 20, dtype=np.float32)
Y = np.sin(2 * X)


def start(lengthscale=0.5, value=0.0):
    return rk.Function(rk.RBF(lengthscale), X, jnp.full(20, value))


def squares(scale=1.0, y=Y):
    return lambda f: scale * (jnp.sum((f(X) - y) ** 2) + 0.1 * rk.squared_norm(f))


def closed_form(lengthscale=0.5):
    def kernel(a, b):
        return oracles.rbf(a[:, None], b[:, None], lengthscale)

    return kernel(X, X) @ np.linalg.solve(kernel(X, X) + 0.1 * np.eye(20), Y)


@pytest.mark.parametrize(("scale", "size"), [(1e-20, 1.0), (1e20, 1.0), (1.0, 1e-20)])
def test_descend_is_free_of_scale(scale, size):
    solution = rk.descend(squares(scale, np.float32(size) * Y), start())
    assert_close(np.asarray(solution.predict(X)) / size, closed_form(), 2e-3)


def test_descend_from_no_centers():
    nothing = rk.Function(rk.RBF(0.5), jnp.zeros(0), jnp.zeros(0))
    assert_close(rk.descend(squares(), nothing).predict(X), closed_form(), 2e-3)


def test_descend_on_a_functional_that_is_singular_at_zero():
    solution = rk.descend(
        lambda f: rk.squared_norm(f) - jnp.log(f(X) + 1e-8).sum(), start(value=1.0)
    )
    alpha = np.asarray(solution.function.coefficients, np.float64)
    assert_close(2 * alpha, 1 / (oracles.rbf(X[:, None], X[:, None], 0.5) @ alpha), 1e-2)


def test_descend_refuses_a_functional_that_is_not_finite():
    with pytest.raises(ValueError, match="nan"):
        rk.descend(squares(y=np.nan * Y), start())


def test_steps_beyond_convergence_do_not_spoil_a_derivative():
    def predicted(lengthscale):
        return rk.descend(squares(), start(lengthscale), tol=0, max_steps=100).predict(X)[11]

    slope = jax.jit(jax.grad(predicted))
    for lengthscale in (1.0, 2.0):
        expected = oracles.directional_derivative(lambda s: closed_form(s)[11], lengthscale, 1.0)
        assert_close(slope(lengthscale), expected, 2e-2)


@pytest.mark.parametrize(
    "functional",
    [
        lambda f: rk.inner(lax.stop_gradient(f), f),
        lambda f: rk.inner(f, lax.stop_gradient(f)),
        lambda f: rk.squared_norm(lax.stop_gradient(f) + f) / 4,
    ],
)
def test_stop_gradient_holds_one_use_of_f(functional):
    f = start(value=1.0)
    assert_close(rk.grad(functional)(f).coefficients, np.ones(20))


def test_a_custom_derivative_is_never_stale():
    for factor in (1.0, -5.0):
        scaled = jax.custom_gradient(lambda v, factor=factor: (v, lambda g: factor * g))
        gradient = rk.grad(lambda f, scaled=scaled: scaled(f(X)).sum())(start())
        assert_close(gradient.coefficients, np.full(20, factor))


def test_points_that_float32_would_merge_are_refused_everywhere():
    class Same(rk.Kernel):
        def __call__(self, x, z):
            return 1.0 * (x == z)

    times = 1.8e9 + 10 * np.arange(20)
    for call in (
        lambda: jax.jit(lambda kernel: rk.gram(kernel, times))(rk.RBF(10.0)),
        lambda: rk.gram(rk.Mapped(rk.RBF(10.0), lambda v: v), np.append(times, 1.7e9)),
        lambda: rk.gram(Same(), np.array([0, 20_000_000, 20_000_001], np.int32)),
    ):
        with pytest.raises(ValueError, match="x64"):
            call()


def test_a_users_kernel_runs_in_the_users_float_setting():
    class Random(rk.Kernel):
        block_size: int = 8

        def __call__(self, x, z):
            frequencies = jax.random.normal(jax.random.key(0), (8,))
            return lax.scan(lambda s, w: (s + jnp.cos(w * (x - z)), None), 0 * x, frequencies)[0]

    frequencies = np.asarray(jax.random.normal(jax.random.key(0), (8,)), np.float64)
    expected = np.cos(np.multiply.outer(np.subtract.outer(X, X), frequencies)).sum(axis=-1)
    assert_close(rk.gram(Random(), X), expected)


def test_a_radial_subclass_with_fields_of_its_own():
    class Power(rk.Radial):
        power: float = 0.5
        repeats: int = 2

        def profile(self, r2):
            return sum(jnp.exp(-(r2 ** (self.power / 2))) for _ in range(self.repeats))

    def total(power):
        return 2 * np.exp(-(np.abs(np.subtract.outer(X, X), dtype=np.float64) ** power)).sum()

    slope = jax.grad(lambda power: rk.gram(Power(1.0, power), X).sum())(0.5)
    assert_close(slope, oracles.directional_derivative(total, 0.5, 1.0), 1e-3)


def test_ridge_with_no_tolerance_does_its_best():
    with pytest.warns(rk.ConvergenceWarning):
        solution = rk.ridge(rk.RBF(0.5), X, Y, 0.1, tol=0, max_steps=5)
    assert_close(solution.predict(X), closed_form(), 1e-4)


def test_heavy_rows_do_not_hide_light_ones_on_centers():
    x, y, z = regression()
    weights = np.where(np.arange(len(x)) < 2, 1e10, 1.0).astype(np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rk.ConvergenceWarning)
        solution = rk.ridge(rk.RBF(), x, y, 0.1, centers=x[:10], weights=weights)
    expected = oracles.ridge_predictions(oracles.rbf, x, y, 0.1, z, centers=x[:10], weights=weights)
    error = np.std(np.asarray(solution.predict(z)) - expected) / np.std(expected)
    assert error < 2e-3 or not solution.converged


def test_float32_gradient_on_centers_that_nearly_depend_on_each_other():
    x, z = np.asarray(normal(0, 200, 2)), np.asarray(normal(1, 100, 2))
    y, wanted = np.sin(2 * x[:, 0]) + np.asarray(normal(2, 200)) / 10, np.sin(2 * z[:, 0])

    def loss(lengthscale, reg, dtype):
        points = x.astype(dtype)
        solution = rk.ridge(rk.RBF(lengthscale), points, y, reg, centers=points[:40])
        predictions = solution.predict(z.astype(dtype))
        return jnp.mean((predictions - wanted) ** 2), predictions

    gradient = jax.jit(jax.grad(loss, has_aux=True), static_argnums=2)
    for reg in (0.01, 1.0):
        slope, predictions = gradient(4.0, reg, "float32")
        with jax.enable_x64(True):
            expected, exact = gradient(4.0, reg, "float64")
        assert_predictions(predictions, exact)
        assert_close(slope, expected, 5e-2)


def test_descent_from_a_fit_of_another_loss_starts_afresh():
    def fit(link, **options):
        def loss(prediction, target):
            return link(prediction) - target * prediction

        return rk.fit(rk.RBF(), X, 1.0 * (Y > 0), loss, 0.1, solver=rk.Descent(), **options)

    alpha = np.asarray(fit(jnp.exp, init=fit(jax.nn.softplus)).function.coefficients, np.float64)
    slopes = np.exp(oracles.rbf(X[:, None], X[:, None]) @ alpha) - (Y > 0)
    assert_close(0.1 * alpha, -slopes, 1e-2)


def test_a_start_without_an_intercept_is_not_taken_for_the_answer():
    x, y, z = regression()
    start = rk.ridge(rk.RBF(), x, y + 3, 1.0)
    solution = rk.ridge(rk.RBF(), x, y + 3, 1.0, intercept=True, init=start, max_steps=0)
    expected = oracles.ridge_predictions(oracles.rbf, x, y + 3, 1.0, z, intercept=True)
    assert_predictions(solution.predict(z), expected)


@pytest.mark.parametrize("table", [False, True])
def test_a_singular_kernel_interpolates_targets_in_its_span(table):
    x = np.asarray(regression()[0])
    y = (x.astype(float) @ [1, -2, 0.5]).astype(np.float32)
    kernel, points = (rk.Precomputed(x @ x.T), np.arange(len(x))) if table else (rk.Linear(), x)
    verb = rk.ridge if table else jax.jit(rk.ridge)
    solution = verb(kernel, points, y, 0.0)
    assert solution.converged
    assert_predictions(solution.predict(points), y)


@pytest.mark.parametrize("kind", ["int8", "uint32", "uint64"])
def test_indices_of_any_integer_type(kind, x64):
    table = np.diag(np.arange(200.0))
    assert_close(rk.gram(rk.Precomputed(table), np.array([5, 127], kind)), np.diag([5, 127]))


def far_noisy_cluster():
    """Smooth targets, but for 40 rows far off, whose coefficients are then huge."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1600, 6))
    y = np.sin(x[:, 0])
    x[1:41], y[1:41] = 0.3 * x[1:41] + 9, rng.normal(size=40)
    return x.astype(np.float32), y.astype(np.float32)


@pytest.mark.parametrize(
    ("verb", "reg"),
    [
        (partial(rk.ridge, solver=rk.Descent(), max_steps=100), 0.01),
        (partial(rk.fit, loss=optax.l2_loss), 1e-3),
        (rk.ridge, 1e-3),
    ],
    ids=["descent", "newton", "cholesky"],
)
def test_a_small_far_cluster_with_huge_coefficients(verb, reg):
    x, y = far_noisy_cluster()
    expected = oracles.ridge_predictions(partial(oracles.rbf, lengthscale=2), x, y, reg, queries=x)
    assert_predictions(verb(rk.RBF(2.0), x, y, reg=reg).predict(x), expected)


@pytest.mark.parametrize("n", [300, 700])
def test_the_slope_of_a_cusp_between_close_rows_under_a_long_lengthscale(n):
    x = np.array(normal(0, n, 12))
    x[1::2] = x[::2] + 1e-4 * np.asarray(normal(1, n // 2, 12))
    weights, distances = np.asarray(normal(2, n, n)), np.sqrt(oracles.squared_distances(x, x))
    slopes = (
        -weights * np.exp(-distances / 100) / (100 * np.where(distances > 0, distances, np.inf))
    )
    expected = slopes.sum(axis=1, keepdims=True) * x - slopes @ x
    found = jax.grad(lambda a: jnp.sum(weights * rk.gram(rk.Matern(0.5, 100.0), a, x)))(x)
    assert_close(found, expected, 1e-3)


def test_a_small_gram_matrix_is_exact_to_rounding():
    x = (
        np.array(normal(0, 300, 12))
        + np.float32(8) * (np.arange(300, dtype=np.float32) % 2)[:, None]
    )
    assert_close(rk.gram(rk.RBF(3.0), x, x.copy()), oracles.rbf(x, x, 3.0), 4e-7)


def test_an_outlier_does_not_hide_the_median_distance():
    x = np.array(normal(0, 50, 3))
    x[7] = 1e25
    assert_close(rk.median_lengthscale(x), np.median(pdist(x.astype(float))))
