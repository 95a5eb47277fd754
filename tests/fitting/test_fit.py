"""`fit` finds the exact minimiser for any smooth convex loss, or says that it has not."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from jaxrkhs.tracing import stage
from tests import oracles
from tests.fitting import risk_oracle
from tests.fitting.risk_oracle import minimiser
from tests.helpers import (
    D,
    M,
    N,
    assert_close,
    assert_gradient,
    assert_predictions,
    compilations,
    normal,
    placeholder,
    regression,
    temporary_bytes,
    uneven_weights,
)

softmax = optax.softmax_cross_entropy_with_integer_labels
SCALAR = ["squared", "huber", "logistic", "poisson", "hinge", "absolute", "sharp", "by_hand"]


def scalar(name):
    """The losses of one output as a single program, so that they share one compilation."""
    chosen = np.array(SCALAR) == name

    def by_hand(f, y):
        margin = (2 * y - 1) * f
        return jnp.maximum(-margin, 0) + jnp.log1p(jnp.exp(-jnp.abs(margin)))

    branches = [
        optax.l2_loss,
        optax.huber_loss,
        optax.sigmoid_binary_cross_entropy,
        lambda f, y: jnp.exp(f) - y * f,
        lambda f, y: optax.hinge_loss(f, 2 * y - 1),
        lambda f, y: jnp.abs(f - y),
        lambda f, y: optax.huber_loss(f, y, delta=1e-4) / 1e-4,
        by_hand,
    ]

    def loss(f, y):
        pairs = zip(chosen.astype(f.dtype), branches, strict=True)
        return sum(on * branch(on * f, on * y) for on, branch in pairs)

    return loss


def targets(name, y):
    if name in ("logistic", "hinge", "by_hand"):
        return (y > 0).astype(y.dtype)
    if name == "softmax":
        return np.digitize(y, [-0.5, 0.5])
    # Huber's start with no curvature on any row, and Poisson's first step overflows.
    return {"huber": 100 + 10 * y, "poisson": jnp.round(jnp.exp(3 * y + 1))}.get(name, y)


def options(centers=False):
    centers = normal(9, 12, D) if centers else None
    return dict(weights=uneven_weights(), intercept=True, centers=centers)


def assert_minimal(solution, loss, x, y, reg, **options):
    predict, objective = minimiser(loss, x, y, reg, **options)
    z = normal(2, M, D)
    assert solution.converged
    assert_predictions(solution.predict(z), predict(z))
    assert_close(solution.objective, objective)


@pytest.mark.parametrize("name", SCALAR[:4])
@pytest.mark.parametrize("reg", [1.0, 0.01])
def test_smooth_losses(name, reg, dtype):
    x, y, _ = regression()
    y = targets(name, y)
    solution = rk.fit(rk.RBF(), x, y, scalar(name), reg, **options())
    assert solution.function.coefficients.dtype == solution.error.dtype == dtype
    assert_minimal(solution, getattr(risk_oracle, name), x, y, reg, **options())


@pytest.mark.parametrize("name", SCALAR[:4])
def test_smooth_losses_on_centers(name):
    x, y, _ = regression()
    y = targets(name, y)
    solution = rk.fit(rk.RBF(), x, y, scalar(name), 0.01, **options(True))
    assert_minimal(solution, getattr(risk_oracle, name), x, y, 0.01, **options(True))


def test_a_softmax_and_its_intercept():
    x, y, _ = regression()
    labels = targets("softmax", y)
    solution = rk.fit(rk.RBF(), x, labels, softmax, 0.01, outputs=3, **options())
    assert_minimal(solution, risk_oracle.softmax, x, labels, 0.01, outputs=3, **options())
    assert abs(solution.intercept.mean()) < 1e-6 < abs(solution.intercept).max()


def test_a_softmax_on_centers_with_many_rows():
    x, y, _ = regression(9000)
    labels, extra = targets("softmax", y), dict(outputs=3, centers=x[:30])
    solution = rk.fit(rk.RBF(), x, labels, softmax, 0.1, **extra)
    assert_minimal(solution, risk_oracle.softmax, x, labels, 0.1, **extra)


def test_an_elementwise_loss_is_summed_over_more_targets_than_rows():
    x, y = normal(0, 4, D), normal(2, 4, 9).at[:, 3].set(0)
    z, solution = normal(1, M, D), rk.fit(rk.RBF(), x, y, optax.l2_loss, 0.1)
    expected = oracles.ridge_predictions(oracles.rbf, x, y, 0.1, z)
    assert_close(solution.predict(z), expected, 1e-3)
    assert solution.predict(z[:0]).shape == (0, 9)


def test_a_loss_that_is_written_with_corners_that_cancel_at_zero():
    x, y, _ = regression()
    y = targets("by_hand", y - jnp.median(y))  # Even classes, so that b starts at 0 too.
    extra = dict(options(), weights=jnp.ones(N))
    solution = rk.fit(rk.RBF(), x, y, scalar("by_hand"), 0.1, **extra)
    assert_minimal(solution, risk_oracle.logistic, x, y, 0.1, **extra)


@pytest.mark.parametrize("centers", [False, True])
@pytest.mark.parametrize("name", ["hinge", "absolute"])
def test_a_corner_does_not_converge_and_points_to_svm(name, centers):
    x, y, _ = regression()
    with pytest.warns(rk.ConvergenceWarning, match="svm"):
        solution = rk.fit(rk.RBF(), x, targets(name, y), scalar(name), 0.1, **options(centers))
    assert not solution.converged and np.isfinite(solution.objective)


def test_a_rounded_corner_converges_only_to_the_minimiser(x64):
    x, y, _ = regression()
    solution = rk.fit(rk.RBF(), x, y, scalar("sharp"), 0.1, **options())
    assert solution.converged
    # The optimality condition: reg · α is minus the weighted slope.
    alpha = np.asarray(solution.function.coefficients)
    residuals = oracles.rbf(x, x) @ alpha + float(solution.intercept) - np.asarray(y)
    assert_close(0.1 * alpha, -uneven_weights() * np.clip(residuals / 1e-4, -1, 1), 1e-6)


@pytest.mark.parametrize("reg", [1e-4, 1e-7])
def test_an_ill_conditioned_fit_is_accurate_or_says_that_it_is_not(reg):
    x, y, z = regression()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rk.ConvergenceWarning)
        solution = rk.fit(rk.RBF(4.0), x, y, scalar("squared"), reg, **options())
    assert bool(caught) != bool(solution.converged)
    if solution.converged:
        kernel = partial(oracles.rbf, lengthscale=4.0)
        expected = oracles.ridge_predictions(kernel, x, y, reg, z, **options())
        assert_predictions(solution.predict(z), expected)


@pytest.mark.parametrize("centers", [False, True])
@pytest.mark.parametrize("scale", [1e-15, 0.0, 1e15])
def test_the_answer_scales_with_the_targets(scale, centers):
    x, y, z = regression()
    solution = rk.fit(rk.RBF(), x, scale * y, scalar("squared"), 0.1, **options(centers))
    expected = oracles.ridge_predictions(oracles.rbf, x, y, 0.1, z, **options(centers))
    assert_predictions(solution.predict(z), scale * expected)


def test_the_error_is_the_duality_gap_and_tol_bounds_it(x64):
    x, y, _ = regression()
    y, loss = targets("logistic", y), scalar("logistic")
    with pytest.warns(rk.ConvergenceWarning, match="max_steps"):
        early = rk.fit(rk.RBF(), x, y, loss, 0.1, max_steps=1, **options())
    gram, alpha = oracles.rbf(x, x), np.asarray(early.function.coefficients)
    predictions = (gram @ alpha + float(early.intercept))[:, None]
    r = np.asarray(uneven_weights()) * risk_oracle.logistic(predictions, np.asarray(y))[1][:, 0]
    r += 0.1 * alpha
    assert early.steps == 1 and not early.converged
    assert_close(early.error, r @ gram @ r / 0.2 / early.objective, 1e-6)
    _, least = minimiser(risk_oracle.logistic, x, y, 0.1, **options())
    assert 0 < early.objective - least <= early.error * early.objective

    loose, tight = (rk.fit(rk.RBF(), x, y, loss, 0.1, tol=t, **options()) for t in (1e-3, 1e-22))
    assert tight.error <= 1e-22 < loose.error <= 1e-3


def test_starting_at_the_answer_or_far_out(capsys):
    x, y, _ = regression()
    y = targets("logistic", y)
    fit = partial(rk.fit, rk.RBF(), x, y, optax.sigmoid_binary_cross_entropy, 0.1, progress=True)
    zero = rk.ridge(rk.RBF(), x, 0 * y, 0.1)
    cold = fit(init=zero)
    assert "fit" in capsys.readouterr().err
    assert fit(init=cold).steps <= 1 < cold.steps
    far = fit(init=rk.ridge(rk.RBF(), x, 1000 - 2000 * y, 0.1))
    assert_minimal(far, risk_oracle.logistic, x, y, 0.1)


def test_what_a_loss_captures_is_never_stale_and_never_recompiles():
    x, y, _ = regression()
    name = "squared"

    def loss(f, y):
        return scalar(name)(f, y)

    rk.fit(rk.RBF(), x, y, loss, 0.1, **options())
    name, y, extra = "huber", 3 * y, options()
    with compilations() as seen:
        solution = rk.fit(rk.RBF(0.8), x, y, loss, 0.3, **extra)
    assert not seen
    assert_minimal(solution, risk_oracle.huber, x, y, 0.3, lengthscale=0.8, **extra)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: optax.softmax_cross_entropy_with_integer_labels(p, jnp.int32(1)),
        lambda p: optax.safe_softmax_cross_entropy(p, p),
        lambda p: optax.sigmoid_binary_cross_entropy(p, p),
        lambda p: jax.nn.softmax(jax.nn.relu(p)) + jnp.logaddexp(p, 0) + jnp.sinc(p),
        lambda p: jax.scipy.special.xlogy(p, p) + jax.scipy.special.fresnel(p)[0],
    ],
)
def test_the_libraries_own_derivative_rules_make_no_new_program(function):
    """JAX moves them between its modules, and a loss with an unknown one compiles on every call."""
    first, second = (jax.tree.structure(stage(function, jnp.ones(3))) for _ in range(2))
    assert first == second


def test_bad_arguments():
    x, y, _ = regression()
    labels, fit = targets("softmax", y), partial(rk.fit, rk.RBF(), x)
    for wrong in (labels + 1, labels - 1):
        with pytest.raises(ValueError, match="class label from 0 to 2"):
            fit(wrong, softmax, 0.1, outputs=3)
    with pytest.raises(ValueError, match="reg must be finite and positive"):
        fit(y, optax.l2_loss, 0.0)
    with pytest.raises(ValueError, match=r"reg has shape \(2,\)"):
        fit(y, optax.l2_loss, [0.1, 0.2])
    with pytest.raises(ValueError, match=r"loss of one row has shape \(40,\)"):
        fit(y, lambda f, _: (f - y) ** 2, 0.1)
    with pytest.raises((TypeError, ValueError, IndexError), match="outputs="):
        fit(labels, softmax, 0.1)
    with pytest.raises(TypeError, match="Newton"):
        fit(y, optax.l2_loss, 0.1, solver=rk.CG())


def test_vmap_in_which_bad_values_give_nan():
    x, y, z = regression()
    labels = targets("softmax", y)
    batch = jnp.array([0.1, 1.0, 0.0, 0.1]), jnp.stack([labels, 2 - labels, labels, labels - 1])

    def fit(reg, labels):
        solution = rk.fit(rk.RBF(), x, labels, softmax, reg, outputs=3)
        return solution.predict(z), solution.converged

    predictions, converged = jax.jit(jax.vmap(fit))(*batch)
    assert converged.tolist() == [True, True, False, False] and np.isnan(predictions[2:]).all()
    for i in range(2):
        predict, _ = minimiser(risk_oracle.softmax, x, batch[1][i], batch[0][i], outputs=3)
        assert_predictions(predictions[i], predict(z))


@pytest.mark.parametrize("centers", [False, True])
def test_derivatives_of_a_softmax(centers, x64):
    x, y, z = regression()
    labels, u = targets("softmax", y), np.asarray(normal(4, M, 3))
    inputs = dict(lengthscale=jnp.array([1.0, 1.5, 0.8]), reg=jnp.asarray(0.3), x=x)
    inputs |= dict(weights=uneven_weights(), centers=options(centers)["centers"])
    fixed = dict(y=labels, outputs=3, intercept=True)

    def score(inputs):
        inputs = dict(inputs)
        solution = rk.fit(rk.RBF(inputs.pop("lengthscale")), loss=softmax, **inputs, **fixed)
        return jnp.sum(u * solution.predict(z)) + solution.objective

    def exact(inputs):
        predict, objective = minimiser(risk_oracle.softmax, **inputs, **fixed)
        return np.sum(u * predict(z)) + objective

    assert_gradient(jax.jit(jax.grad(score))(inputs), exact, inputs, 1e-4)


def test_a_tangent_in_the_targets_and_in_what_the_loss_captures():
    x, y, z = regression()

    def predict(inputs):
        def loss(f, y):
            return optax.huber_loss(f, y, delta=inputs["delta"])

        return rk.fit(rk.RBF(), x, inputs["y"], loss, 0.1).predict(z)

    def exact(inputs):
        delta = inputs["delta"]  # Scaling f and y by it leaves Huber's with a threshold of 1.
        return delta * minimiser(risk_oracle.huber, x, inputs["y"] / delta, 0.1)[0](z)

    inputs = dict(y=np.asarray(y), delta=np.float32(0.05))
    direction = oracles.random_direction(inputs)
    single = jax.tree.map(lambda a: a.astype(np.float32), direction)
    tangent = jax.jit(lambda inputs: jax.jvp(predict, (inputs,), (single,))[1])(inputs)
    assert_close(tangent, oracles.directional_derivative(exact, inputs, direction, 1e-6), 2e-3)


@pytest.mark.slow
def test_a_large_softmax_on_centers_holds_neither_matrix():
    def fit(x, y):
        return rk.fit(rk.RBF(), x, y.astype(int), softmax, 0.5, outputs=7, centers=x[:4000])

    assert temporary_bytes(fit, placeholder(500_000, 2), placeholder(500_000)) < 3e9
