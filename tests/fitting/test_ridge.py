"""Ridge agrees with the exact minimiser on every path."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxrkhs as rk
from tests import oracles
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

paths = pytest.mark.parametrize("path", ["cholesky", "cg", "centers"])
exact = partial(oracles.ridge_predictions, oracles.rbf)


def centers_of(path):
    return normal(9, 12, D) if path == "centers" else None


def ridge(path, x, y, reg, lengthscale=1.0, **options):
    # A low rank leaves the iterations of CG some work on small data.
    solver = {"cholesky": rk.Cholesky(), "cg": rk.CG(rank=4)}.get(path)
    options.setdefault("centers", centers_of(path))
    return rk.ridge(rk.RBF(lengthscale), x, y, reg, solver=solver, **options)


@paths
def test_predictions_and_objective(path, dtype):
    x, y, z = regression()
    solution = ridge(path, x, y, 0.1)
    f = solution.function
    assert solution.converged and f.coefficients.dtype == dtype
    assert_predictions(solution.predict(z), exact(x, y, 0.1, z, centers=centers_of(path)))
    objective = oracles.ridge_objective(oracles.rbf, x, y, 0.1, f.centers, f.coefficients)
    assert_close(solution.objective, objective)


@paths
def test_weights_an_intercept_and_a_reg_for_each_target(path, dtype):
    x, y, z = regression()
    targets, regs = jnp.stack([y, 100 + x[:, 2], 1e-3 * y**2], axis=1), jnp.array([0.1, 1, 0.03])
    options = dict(weights=uneven_weights(), intercept=True, centers=centers_of(path))
    solution = ridge(path, x, targets, regs, **options)
    assert_predictions(solution.predict(z), exact(x, targets, regs, z, **options))


@paths
def test_a_weight_of_zero_removes_a_row_and_of_two_doubles_it(path):
    x, y, z = regression()
    counts = np.arange(N) % 3
    rows = np.repeat(np.arange(N), counts)
    solution = ridge(path, x, jnp.where(counts == 0, 1e6, y), 0.1, weights=jnp.array(counts, float))
    expected = exact(x[rows], y[rows], 0.1, z, centers=centers_of(path))
    assert_predictions(solution.predict(z), expected)


@paths
def test_repeated_rows(path):
    x, y, z = regression()
    x = x[np.arange(N) % 7]
    expected = exact(x, y, 0.1, z, centers=centers_of(path))
    assert_predictions(ridge(path, x, y, 0.1).predict(z), expected)


@pytest.mark.parametrize("path", ["cholesky", "cg", "default", "centers"])
def test_thousands_of_rows(path):
    x, y, z = regression(2603)
    centers = x[:300] if path == "centers" else None
    solver = {"cholesky": rk.Cholesky(), "cg": rk.CG()}.get(path)
    solution = rk.ridge(rk.RBF(0.5), x, y, 0.1, solver=solver, centers=centers)
    kernel = partial(oracles.rbf, lengthscale=0.5)
    expected = oracles.ridge_predictions(kernel, x, y, 0.1, z, centers=centers)
    assert_predictions(solution.predict(z), expected)


@pytest.mark.parametrize("solver", [None, "Cholesky", "CG"])
def test_quality_does_not_drop_at_a_solver_switch(solver, x64):
    x, z = np.linspace(0, 10, 400), np.linspace(0.1, 9.9, M)
    solution = rk.ridge(rk.RBF(), x, np.sin(3 * x), 1e-6, solver=solver and getattr(rk, solver)())
    assert_predictions(solution.predict(z), exact(x, np.sin(3 * x), 1e-6, z))


@paths
@pytest.mark.parametrize("reg", [1e-3, 1e-5, 1e-7])
def test_an_ill_conditioned_fit_is_accurate_or_says_that_it_is_not(path, reg):
    x, y, z = regression()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rk.ConvergenceWarning)
        solution = ridge(path, x, y, reg, lengthscale=4.0)
    assert bool(caught) != bool(solution.converged)
    if solution.converged:
        kernel = partial(oracles.rbf, lengthscale=4.0)
        expected = oracles.ridge_predictions(kernel, x, y, reg, z, centers=centers_of(path))
        assert_predictions(solution.predict(z), expected)


def test_no_regularisation_interpolates(x64):
    x, y, _ = regression()
    assert_predictions(rk.ridge(rk.RBF(), x, y, 0.0).predict(x), y)


@pytest.mark.parametrize("reg", [0.0, 1e-8])
def test_a_singular_system_never_fails_silently(reg):
    x = jnp.array([0.0, 0, 1])
    try:
        solution = rk.ridge(rk.RBF(), x, jnp.array([1.0, 3, 5]), reg)
    except (ValueError, rk.ConvergenceWarning) as error:
        assert "reg" in str(error)
    else:
        assert_predictions(solution.predict(x), [2, 2, 5])


def test_repeated_centers():
    x, y, z = normal(0, N, 1), normal(1, N), normal(2, M, 1)
    centers = jnp.array([[0.0], [0.0], [1.0]])
    solution = rk.ridge(rk.RBF(), x, y, 0.1, centers=centers)
    assert_predictions(solution.predict(z), exact(x, y, 0.1, z, centers=centers[1:]))


def test_the_intercept_is_not_penalised():
    solution = rk.ridge(rk.RBF(), [0, 1, 2], [100, 101, 102], 1.0, intercept=True)
    assert_close(solution.intercept, 101, 1e-6)
    assert_close(solution.function.coefficients, [-0.536289, 0, 0.536289])


@paths
@pytest.mark.parametrize("scale", [1e-20, 0.0, 1e15])
def test_the_answer_scales_with_the_targets(path, scale):
    x, y, z = regression()
    expected = scale * exact(x, y, 0.1, z, centers=centers_of(path))
    assert_predictions(ridge(path, x, scale * y, 0.1).predict(z), expected)


def test_a_gradient_through_cg_scales_with_the_loss():
    x, y, z = regression()
    gradient = jax.jit(jax.grad(lambda y, scale: scale * ridge("cg", x, y, 0.1).predict(z).sum()))
    expected = exact(x, np.eye(N), 0.1, z).sum(axis=0)
    for scale in (1.0, 1e-20):
        assert_close(gradient(y, scale), scale * expected, 2e-3)


@paths
def test_more_targets_than_rows_with_a_zero_column(path):
    x, z, regs = normal(0, 4, D), normal(1, M, D), jnp.linspace(0.1, 2, 9)
    y = normal(2, 4, 9).at[:, 3].set(0)
    solution = ridge(path, x, y, regs)
    assert_predictions(solution.predict(z), exact(x, y, regs, z, centers=centers_of(path)))
    assert solution.predict(z[:0]).shape == (0, 9)


@pytest.mark.parametrize("path", ["cholesky", "cg"])
def test_one_row_and_one_column(path):
    x, y, z = regression(1)
    assert_predictions(ridge(path, x, y[:, None], 0.1).predict(z).ravel(), exact(x, y, 0.1, z))


def test_an_unfinished_fit_warns_with_its_duality_gap_and_resumes():
    x, y, z = regression()
    with pytest.warns(rk.ConvergenceWarning, match="max_steps"):
        early = ridge("cg", x, y, 0.1, max_steps=2)
    assert not early.converged and early.steps == 2
    a = np.asarray(early.function.coefficients)
    gap = np.sum((oracles.rbf(x, x) @ a + 0.1 * a - np.asarray(y)) ** 2) / 2
    assert_close(early.error, gap / oracles.ridge_objective(oracles.rbf, x, y, 0.1, x, a), 1e-2)
    assert_predictions(ridge("cg", x, y, 0.1, init=early).predict(z), exact(x, y, 0.1, z))


@paths
def test_starting_from_the_answer_leaves_little_to_do(path):
    x, y, z = regression()
    cold = ridge(path, x, y, 0.1)
    warm = ridge(path, x, y, 0.1, init=cold)
    assert warm.steps <= 1
    assert_predictions(warm.predict(z), cold.predict(z))


@paths
def test_progress_and_the_key_do_not_change_the_answer(path, capsys):
    x, y, z = regression()
    solution = ridge(path, x, y, 0.1, key=jax.random.key(3), progress=True)
    assert_predictions(solution.predict(z), exact(x, y, 0.1, z, centers=centers_of(path)))
    assert capsys.readouterr().err or path == "cholesky"


@paths
def test_new_hyperparameters_do_not_recompile(path):
    x, y, _ = regression()
    ridge(path, x, y, 0.1)
    with compilations() as seen:
        ridge(path, x, y, 0.3, lengthscale=0.8)
    assert not seen


@paths
def test_vmap_over_kernels_regs_and_targets(path):
    x, y, z = regression()
    batch = jnp.array([1.0, 0.6]), jnp.array([0.1, 2.0]), jnp.stack([y, y**2])
    solutions = jax.jit(jax.vmap(lambda scale, reg, y: ridge(path, x, y, reg, scale)))(*batch)
    assert solutions.converged.tolist() == [True, True]
    predictions = jax.vmap(lambda solution: solution.predict(z))(solutions)
    for actual, scale, reg, y in zip(predictions, *batch, strict=True):
        kernel = partial(oracles.rbf, lengthscale=scale)
        expected = oracles.ridge_predictions(kernel, x, y, reg, z, centers=centers_of(path))
        assert_predictions(actual, expected)
    with pytest.raises(ValueError, match=r"\(2,"):
        solutions.predict(z)


@paths
def test_derivatives_in_every_input(path, x64):
    x, y, z = regression()
    u = np.asarray(normal(4, M))
    inputs = dict(lengthscale=jnp.array([1.0, 1.5, 0.8]), reg=jnp.asarray(0.3), x=x, y=y)
    inputs |= dict(weights=uneven_weights(), centers=centers_of(path))
    if path == "centers":
        # The oracle takes roots of the weights here, so it cannot step below zero.
        inputs["weights"] += 0.5

    def loss(inputs):
        return u @ ridge(path, **inputs, intercept=True).predict(z)

    def exact_loss(inputs):
        inputs = dict(inputs)
        kernel = partial(oracles.rbf, lengthscale=inputs.pop("lengthscale"))
        return u @ oracles.ridge_predictions(kernel, **inputs, queries=z, intercept=True)

    assert_gradient(jax.jit(jax.grad(loss))(inputs), exact_loss, inputs, 1e-4)
    direction = oracles.random_direction(inputs)
    tangent = jax.jit(lambda inputs: jax.jvp(loss, (inputs,), (direction,))[1])(inputs)
    assert_close(tangent, oracles.directional_derivative(exact_loss, inputs, direction), 1e-4)


@pytest.mark.parametrize("path", ["cg", "centers"])
@pytest.mark.slow
def test_a_large_fit_and_its_gradient_never_store_the_matrix(path):
    def loss(kernel, x, y):
        options = dict(solver=rk.CG(rank=50)) if path == "cg" else dict(centers=x[:2000])
        return rk.ridge(kernel, x, y, 0.1, **options).predict(x[:M]).sum()

    n = 500_000
    assert temporary_bytes(jax.grad(loss), rk.RBF(), placeholder(n, D), placeholder(n)) < 2e9


@pytest.mark.parametrize("path", ["cholesky", "cg"])
def test_export_of_a_fit_inside_a_users_shard_map(path):
    x, y, z = regression()
    mesh, columns = Mesh(np.array(jax.devices()[:1]), ("targets",)), PartitionSpec(None, "targets")
    fit = jax.shard_map(
        lambda y: ridge(path, x, y, 0.1).predict(z), mesh=mesh, in_specs=columns, out_specs=columns
    )
    y = y[:, None]
    assert_predictions(jax.export.export(jax.jit(fit))(y).call(y), exact(x, y, 0.1, z))
