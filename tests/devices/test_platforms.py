"""The forms for GPUs and TPUs: their values, computed on the CPU, and their lowered programs."""

import functools
import re

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.interpreters import mlir

import jaxrkhs as rk
from jaxrkhs.tracing.deferred import _deferred_p, _lower
from tests import oracles
from tests.devices.programs import OTHERS, SOLVERS
from tests.helpers import assert_close, assert_predictions, normal, placeholder, regression


@pytest.fixture(scope="class", params=["gpu", "tpu"])
def platform(request):
    """Has the CPU run what would be lowered for another platform."""
    for name in (request.param, "cpu"):
        mlir.register_lowering(_deferred_p, functools.partial(_lower, name), platform="cpu")
        jax.clear_caches()
        if name != "cpu":
            yield name


class TestOnTheCpu:
    @pytest.mark.parametrize(("d", "columns"), [(3, 2), (40, 10)])
    def test_products_matrices_and_gradients(self, platform, d, columns):
        x, z, v = normal(0, 4300, d), normal(1, 300, d), normal(2, 300, columns)
        for shift in (0, 1000 * (np.arange(300) % 2)[:, None]):  # Each takes another form.
            far, exact = z + shift, functools.partial(oracles.rbf, lengthscale=d**0.5)
            assert_close(rk.matvec(rk.RBF(d**0.5), x, far, v), exact(x, far) @ np.asarray(v))
            assert_close(rk.gram(rk.RBF(d**0.5), far), exact(far, far))
        slope = jax.grad(lambda kernel: rk.matvec(kernel, x, z, v).sum())(rk.RBF(d**0.5))
        expected = oracles.directional_derivative(
            lambda scale: np.sum(oracles.rbf(x, z, scale) @ np.asarray(v)), d**0.5, 1.0
        )
        assert_close(slope.lengthscale, expected, 1e-3)

    @pytest.mark.parametrize("path", ["cg", "centers", "direct"])
    def test_ridge(self, platform, path):
        x, y, z = regression(700)
        centers = x[:30] if path == "centers" else None
        solver = rk.Cholesky() if path == "direct" else rk.CG()
        solution = rk.ridge(rk.RBF(), x, y, 0.1, solver=solver, centers=centers)
        expected = oracles.ridge_predictions(oracles.rbf, x, y, 0.1, queries=z, centers=centers)
        assert_predictions(solution.predict(z), expected)
        assert solution.steps < 20

    def test_svm(self, platform):
        x, y, _ = regression(300)
        labels = np.where(y > 0, 1.0, -1.0)
        solution = rk.svm(rk.RBF(), x, labels, 10.0, intercept=True)
        f, alpha = solution.function, np.asarray(solution.function.coefficients, np.float64)
        margins = labels * (oracles.rbf(x, f.centers) @ alpha + float(solution.intercept))
        square = alpha @ oracles.rbf(f.centers, f.centers) @ alpha
        primal = square / 2 + 10 * np.maximum(1 - margins, 0).sum()
        assert abs(alpha.sum()) < 1e-3 and np.abs(alpha).max() <= 10
        assert primal - (np.abs(alpha).sum() - square / 2) < 2e-4 * primal


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS | OTHERS)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_each_verb_and_its_gradient_export_with_no_product_at_default_precision(platform, name):
    network = eqx.nn.Linear(5, 40, key=jax.random.key(0))
    kernel = rk.Mapped(rk.RBF(), network) + rk.Polynomial(2)
    program = jax.jit(jax.value_and_grad((SOLVERS | OTHERS)[name]))
    exported = jax.export.export(program, platforms=[platform])
    text = exported(kernel, placeholder(9000, 5), placeholder(9000)).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    for product in products:
        assert "[HIGHEST, HIGHEST]" in product or "num_primitive_operations = 6" in product, product
    assert "callback" not in text
    assert platform != "tpu" or not re.search(r"[<x]f64>", text)
