"""Failure is loud."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from tests.helpers import D, M, N, regression


def ones(*shape):
    return np.ones(shape, np.float32)


def arguments(**changes):
    x, y, _ = regression()
    return dict(x=x, y=y, reg=0.1, weights=ones(N)) | changes


def spoiled(value, *shape):
    array = ones(*shape)
    array.flat[3] = value
    return array


# A call on points of shape (7, 3), and what its message must hold.
WRONG_SHAPES = {
    "features": (lambda x: rk.gram(rk.RBF(), x, ones(5, 2)), ["z", "(7, 3)", "(5, 2)"]),
    "vector": (lambda x: rk.matvec(rk.RBF(), x, x, ones(5)), ["v", "(7, 3)", "(5,)"]),
    "lengthscale column": (lambda x: rk.gram(rk.RBF(ones(3, 1)), x), ["lengthscale", "(3, 1)"]),
    "lengthscale count": (lambda x: rk.gram(rk.RBF(ones(2)), x), ["lengthscale", "(2,)"]),
    "coefficients": (lambda x: rk.Function(rk.RBF(), x, ones(5)), ["coefficients", "(5,)"]),
    "query": (lambda x: rk.Function(rk.RBF(), x[:1], ones(1))(ones(1, 1)), ["(1, 1)", "3"]),
    "targets": (lambda x: rk.ridge(rk.RBF(), x, ones(5), 0.1), ["y", "(7, 3)", "(5,)"]),
    "regs": (lambda x: rk.ridge(rk.RBF(), x, ones(7, 2), ones(4)), ["reg", "(7, 2)", "(4,)"]),
    "weights": (
        lambda x: rk.ridge(rk.RBF(), x, ones(7), 0.1, weights=ones(7, 1)),
        ["weights", "(7, 1)"],
    ),
    "centers": (
        lambda x: rk.ridge(rk.RBF(), x, ones(7), 0.1, centers=ones(5, 2)),
        ["centers", "(7, 3)", "(5, 2)"],
    ),
}

BAD_VALUES = {
    "nan point": ("x", spoiled(np.nan, N, D)),
    "infinite target": ("y", spoiled(np.inf, N)),
    "negative reg": ("reg", -1e-3),
    "nan reg": ("reg", np.nan),
    "negative weight": ("weights", spoiled(-1e-3, N)),
    "no weight at all": ("weights", 0 * ones(N)),
}


@pytest.mark.parametrize("transform", [lambda call: call, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("case", WRONG_SHAPES)
def test_wrong_shapes_are_named(case, transform):
    call, fragments = WRONG_SHAPES[case]
    with pytest.raises(ValueError) as raised:
        transform(call)(jnp.ones((7, 3)))
    for fragment in fragments:
        assert fragment in str(raised.value)


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_values_raise_in_an_eager_fit(case):
    name, value = BAD_VALUES[case]
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        rk.ridge(rk.RBF(), **arguments(**{name: value}))


@pytest.mark.parametrize("solver", ["Cholesky", "CG"])
def test_bad_values_do_not_converge_under_jit(solver):
    fit = jax.jit(lambda inputs: rk.ridge(rk.RBF(), **inputs, solver=getattr(rk, solver)()))
    assert fit(arguments()).converged
    for case, (name, value) in BAD_VALUES.items():
        assert not fit(arguments(**{name: value})).converged, case


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rk.gram(rk.RBF(), x),
        lambda x: rk.matvec(rk.RBF(), ones(M, D), x, ones(N)),
        lambda x: rk.Function(rk.RBF(), ones(M, D), ones(M))(x),
        lambda x: rk.mmd2(rk.RBF(), x, ones(M, D)),
        lambda x: rk.factor(rk.RBF(), x, 0.1),
    ],
    ids=["gram", "matvec", "function", "mmd2", "factor"],
)
def test_a_nan_point_raises_in_an_eager_call(call):
    with pytest.raises(ValueError, match="NaN|finite"):
        call(spoiled(np.nan, N, D))


def test_a_broken_down_solve_gives_nan_under_jit():
    indefinite, rows = rk.Precomputed(jnp.array([[1.0, 3], [3, 1]])), jnp.arange(2)
    fit = jax.jit(lambda y: rk.ridge(indefinite, rows, y, 0.1, solver=rk.Cholesky()))
    solution = fit(jnp.array([1.0, -1]))
    assert not solution.converged
    assert np.all(np.isnan(solution.function.coefficients))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: rk.ridge(rk.RBF(), x, x, 0.1, solver=rk.Cholesky()),
        lambda x: rk.factor(rk.RBF(), x, 0.1),
    ],
    ids=["ridge", "factor"],
)
def test_a_dense_request_too_large_for_memory_names_the_size_and_the_alternative(call):
    with pytest.raises((ValueError, MemoryError), match=r"\d ?[GT]i?B") as raised:
        call(np.linspace(0, 1, 500_000, dtype=np.float32))
    assert raised.match("CG|centers")


def test_importing_changes_no_setting_and_does_not_load_scikit_learn():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxrkhs
assert all(jax.config.values[name] == value for name, value in before.items())
assert "sklearn" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
