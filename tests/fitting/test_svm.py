"""`svm` and `svr`, against scikit-learn and a general solver of quadratic programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from sklearn.svm import SVC, SVR

import jaxrkhs as rk
from tests import helpers, oracles
from tests.helpers import N, assert_close, normal, regression, uneven_weights

pytestmark = pytest.mark.filterwarnings("error::jaxrkhs.ConvergenceWarning")


def classes(n=N):
    x, y, queries = regression(n)
    return x, jnp.where(y + normal(5, n) / 2 > 0, 1.0, -1.0), queries


def hinge(values, y):
    return np.maximum(0, 1 - np.asarray(y) * values)


def tube(values, y):
    return np.maximum(0, np.abs(values - np.asarray(y)) - 0.1)


VERBS = {"svm": (rk.svm, classes, hinge), "svr": (rk.svr, regression, tube)}


def objective(centers, alpha, b, x, y, loss, bounds):
    """J of an expansion in `RBF(1.0)`."""
    alpha = np.asarray(alpha, np.float64)
    values = oracles.rbf(x, centers) @ alpha + float(b)
    return alpha @ oracles.rbf(centers, centers) @ alpha / 2 + np.sum(bounds * loss(values, y))


def objective_of(fit, *problem):
    return objective(fit.function.centers, fit.function.coefficients, fit.intercept, *problem)


def minimum(gram, y, loss, bounds, intercept):
    """J*, from the primal with slack variables, for f = L w with K = L Lᵀ."""
    n, y = len(y), np.asarray(y, np.float64)
    root = np.linalg.cholesky(gram + 1e-13 * np.eye(n))
    predict = np.hstack([root, np.full((n, 1), float(intercept)), np.zeros((n, n))])
    slack = np.eye(2 * n + 1)[n + 1 :]
    if loss is hinge:
        rows, least = [slack + y[:, None] * predict], [np.ones(n)]
    else:
        rows, least = [slack + predict, slack - predict], [y - 0.1, -y - 0.1]
    rows, least = np.vstack([*rows, slack]), np.concatenate([*least, np.zeros(n)])
    return scipy.optimize.minimize(
        lambda v: (v[:n] @ v[:n] / 2 + bounds @ v[n + 1 :], np.r_[v[:n], 0, bounds]),
        np.r_[np.zeros(n + 1), np.full(n, 10.0)],
        jac=True,
        method="SLSQP",
        constraints=scipy.optimize.LinearConstraint(rows, least),
        options={"ftol": 1e-12, "maxiter": 500},
    ).fun


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", VERBS)
def test_reaches_the_minimum_and_bounds_its_distance(name, intercept, dtype):
    verb, data, loss = VERBS[name]
    (x, y, _), weights = data(), uneven_weights()
    bounds = 3 * np.asarray(weights, np.float64)
    best = minimum(oracles.rbf(x, x), y, loss, bounds, intercept)
    fit = verb(rk.RBF(), x, y, 3.0, weights=weights, intercept=intercept)
    reached = objective_of(fit, x, y, loss, bounds)
    assert fit.converged and fit.function.coefficients.dtype == fit.objective.dtype == dtype
    assert -1e-6 <= (reached - best) / reached <= fit.error + 1e-6 <= 1e-4 + 1e-6
    assert fit.objective == pytest.approx(reached, rel=1e-5)
    assert intercept or fit.intercept == 0

    with pytest.warns(rk.ConvergenceWarning, match="raise max_steps"):
        early = verb(rk.RBF(), x, y, 3.0, weights=weights, intercept=intercept, max_steps=7)
    reached = objective_of(early, x, y, loss, bounds)
    assert early.steps == 7 and not early.converged
    assert 1e-2 < (reached - best) / reached <= early.error


@pytest.mark.parametrize(("name", "peer"), [("svm", SVC), ("svr", SVR)])
def test_agrees_with_scikit_learn(name, peer, x64):
    verb, data, _ = VERBS[name]
    (x, y, queries), weights = data(), 0.5 + uneven_weights()
    model = peer(C=3.0, gamma=0.5, tol=1e-9).fit(x, y, sample_weight=np.array(weights))
    fit = verb(rk.RBF(), x, y, 3.0, weights=weights, intercept=True, tol=1e-11)
    expected = getattr(model, "decision_function", model.predict)(queries)
    assert_close(fit.predict(queries), expected, 1e-5)
    np.testing.assert_array_equal(fit.function.centers, x[np.sort(model.support_)])


def test_more_rows_than_a_block_holds():
    (x, y, _), loss = regression(2500), tube
    model = SVR(C=10.0, gamma=0.5, tol=1e-5).fit(x, y)
    theirs = model.support_vectors_, model.dual_coef_[0], model.intercept_[0]
    fit = rk.svr(rk.RBF(), x, y, 10.0, intercept=True)
    assert objective_of(fit, x, y, loss, 10) == pytest.approx(
        objective(*theirs, x, y, loss, 10), rel=1e-4
    )


def test_a_nearly_hard_margin_converges_in_float32():
    x, y, _ = regression()
    y = jnp.sign(y)
    fit = rk.svm(rk.RBF(), x, y, 1e6)
    assert fit.converged
    # With no upper bound, the dual is a non-negative least-squares problem.
    root = np.linalg.cholesky(np.outer(y, y) * oracles.rbf(x, x))
    best = scipy.optimize.nnls(root.T, np.linalg.solve(root, np.ones(N)))[0].sum() / 2
    assert objective_of(fit, x, y, hinge, 1e6) == pytest.approx(best, rel=1e-4)


def test_weight_zero_removes_a_row_and_two_doubles_it(x64):
    x, y, queries = regression()
    weights = np.tile([0, 1, 2, 1], N // 4)
    rows = np.repeat(np.arange(N), weights)
    weighted = rk.svr(rk.RBF(), x, y, weights=weights, intercept=True, tol=1e-12)
    repeated = rk.svr(rk.RBF(), x[rows], y[rows], intercept=True, tol=1e-12)
    assert_close(weighted.predict(queries), repeated.predict(queries), 1e-6)


def test_any_kernel():
    class Gaussian(rk.Kernel):
        def __call__(self, x, z):
            return jnp.exp(-jnp.sum((x - z) ** 2) / 2)

    x, y, _ = classes()
    expected = rk.svm(rk.RBF(), x, y, tol=1e-6)
    halves = [rk.Mapped(rk.RBF(), lambda p, part=part: p[part]) for part in (slice(1), slice(1, 3))]
    for kernel, points in [
        (rk.Precomputed(rk.gram(rk.RBF(), x)), np.arange(N)),
        (halves[0] * halves[1], x),
        (Gaussian(), x),
    ]:
        assert_close(rk.svm(kernel, points, y, tol=1e-6).predict(points), expected.predict(x), 2e-3)


def test_init_resumes_and_may_come_from_another_problem():
    x, y, _ = classes()
    fit = rk.svm(rk.RBF(), x, y, 3.0, intercept=True)
    assert len(fit.function.centers) < N
    assert rk.svm(rk.RBF(), x, y, 3.0, intercept=True, init=fit).steps == 0
    for other in (rk.svm(rk.RBF(), x, y, 30.0), rk.svm(rk.RBF(), x, -y)):
        warm = rk.svm(rk.RBF(), x, y, 3.0, intercept=True, init=other)
        assert objective_of(warm, x, y, hinge, 3) == pytest.approx(float(fit.objective), rel=1e-4)


def test_each_column_is_its_own_fit(x64):
    x, y, C = normal(0, 4, 2), normal(1, 4, 9), np.linspace(0.5, 3, 9)
    fit = rk.svr(rk.RBF(), x, y, C, C / 10, intercept=True, tol=1e-12)
    each = [
        rk.svr(rk.RBF(), x, y[:, i], C[i], C[i] / 10, intercept=True, tol=1e-12) for i in range(9)
    ]
    values = [oracles.rbf(x, s.function.centers) @ s.function.coefficients for s in each]
    assert_close(fit.function(x), np.stack(values, axis=1), 1e-8)
    assert_close(fit.intercept, [s.intercept for s in each], 1e-8)
    assert_close(fit.objective, sum(s.objective for s in each))


def test_one_row():
    assert_close(rk.svm(rk.RBF(), [0.0], [1], 5.0).predict([0.0]), [1.0], 1e-3)


def test_no_support_vectors():
    fit = rk.svr(rk.RBF(), [0.0, 1.0, 2.0], [1.00, 1.02, 1.06], intercept=True)
    assert fit.converged and fit.function.centers.shape == (0,)
    assert 0.96 <= fit.predict(0.5) <= 1.10
    assert rk.norm(fit.function) == 0 == fit.objective


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_svr_is_scale_free(scale):
    x, y, _ = regression()
    fit = rk.svr(rk.RBF(), x, scale * y, scale, scale / 10)
    assert_close(fit.objective / scale**2, rk.svr(rk.RBF(), x, y).objective, 2e-4)


def test_a_hopeless_problem_ends_with_a_finite_model():
    with pytest.warns(rk.ConvergenceWarning, match="Lower C"):
        fit = rk.svm(rk.Linear(), 1e3 * normal(0, N, 3), jnp.sign(normal(1, N)), 1e3)
    assert not fit.converged and np.isfinite(fit.function.coefficients).all()


@pytest.mark.parametrize("intercept", [False, True])
def test_equal_rows_with_opposite_labels(intercept):
    x, y = jnp.repeat(normal(0, N // 2, 3), 2, axis=0), jnp.tile(jnp.array([1.0, -1.0]), N // 2)
    fit = rk.svm(rk.RBF(), x, y, 1e3, intercept=intercept)
    assert fit.objective == pytest.approx(1e3 * N, rel=1e-4)


def test_one_class_has_an_answer_only_without_an_intercept():
    x, y, _ = classes()
    assert helpers.rbf_values(rk.svm(rk.RBF(), x, jnp.ones(N)).function, x).min() > 0.9
    with pytest.raises(ValueError, match="only one class"):
        rk.svm(rk.RBF(), x, y, weights=y > 0, intercept=True)


def test_bad_values_raise():
    x, y, _ = classes()
    with pytest.raises(ValueError, match=r"y must be -1 or \+1"):
        rk.svm(rk.RBF(), x, y > 0)
    with pytest.raises(ValueError, match="C must be finite and positive"):
        rk.svm(rk.RBF(), x, y, 0.0)
    with pytest.raises(ValueError, match="epsilon must be finite and not negative"):
        rk.svr(rk.RBF(), x, y, epsilon=-0.1)
    with pytest.raises(ValueError, match="weights are all zero"):
        rk.svr(rk.RBF(), x, y, weights=np.zeros(N))


def test_under_vmap_all_rows_stay_and_bad_values_give_nan():
    x, y, _ = classes()
    labels = jnp.stack([y, y, y, (y + 1) / 2, jnp.ones(N)])
    Cs = jnp.array([0.5, 3.0, -1.0, 1.0, 1.0])
    fits = jax.jit(jax.vmap(lambda y, C: rk.svm(rk.RBF(), x, y, C, intercept=True)))(labels, Cs)
    assert fits.function.coefficients.shape == (5, N)
    assert fits.converged.tolist() == [True, True, False, False, False]
    assert np.isnan(fits.function.coefficients[2:]).all()
    each = [rk.svm(rk.RBF(), x, y, C, intercept=True).objective for C in (0.5, 3.0)]
    assert_close(fits.objective[:2], each)


def test_new_values_compile_nothing():
    x, y, _ = classes()
    counts = {len(rk.svm(rk.RBF(1.0), x, y).function.centers)}
    with helpers.compilations() as seen:
        for value in (0.3, 2.0, 5.0):
            counts.add(len(rk.svm(rk.RBF(value), x, y, value, tol=1e-3).function.centers))
    assert len(counts) > 2 and not seen


def test_progress(capsys):
    x, y, _ = classes()
    fit = rk.svm(rk.RBF(), x, y, progress=True)
    shown = capsys.readouterr().err
    assert "svm" in shown and f" {fit.steps}/" in shown


@pytest.mark.parametrize(("intercept", "C"), [(False, 2.0), (True, 2.0), (True, 0.01)])
def test_derivatives_of_svr(intercept, C, x64):
    """At the small C every support vector is at its bound."""
    x, y, queries = regression()
    tree = {"kernel": rk.RBF(1.2), "x": x, "y": y, "C": jnp.asarray(C), "epsilon": jnp.asarray(0.2)}
    # Only equal weights leave no row free, and then a change in one of them frees it.
    weights = 0.5 + jnp.abs(normal(7, N)) if C > 1 else jnp.ones(N)
    held, tree = ({}, tree | {"weights": weights}) if C > 1 else ({"weights": weights}, tree)

    def outcome(tree):
        fit = rk.svr(**tree, **held, intercept=intercept, tol=1e-13)
        return jnp.sum(jnp.sin(fit.predict(queries))) + fit.objective

    helpers.assert_gradient(jax.jit(jax.grad(outcome))(tree), jax.jit(outcome), tree, 1e-5)


def test_forward_derivative_of_svm_with_repeated_rows_and_columns(x64):
    x, y, queries = classes(N // 2)
    x, y = jnp.tile(x, (2, 1)), jnp.tile(jnp.stack([y, y[::-1]], axis=1), (2, 1))

    def outcome(tree):
        fit = rk.svm(x=x, y=y, **tree, intercept=True, tol=1e-13)
        return jnp.sum(jnp.sin(fit.predict(queries))) + fit.objective

    tree = {"kernel": rk.RBF(1.2), "C": jnp.asarray(2.0)}
    helpers.assert_gradient(jax.jit(jax.jacfwd(outcome))(tree), jax.jit(outcome), tree, 1e-5)


def test_float32_gradient_with_default_settings():
    def loss(lengthscale, x, y, queries, tol=None):
        return jnp.sum(rk.svm(rk.RBF(lengthscale), x, y, 2.0, tol=tol).predict(queries) ** 2)

    gradient = jax.jit(jax.grad(loss))(1.2, *classes())
    with jax.enable_x64(True):
        above, below = (float(loss(1.2 + h, *classes(), 1e-13)) for h in (1e-5, -1e-5))
    assert gradient == pytest.approx((above - below) / 2e-5, rel=5e-3)
