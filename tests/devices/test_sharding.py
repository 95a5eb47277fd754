"""Rows sharded over four devices, and over two processes, give the answer of one device."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, assert_close, assert_predictions, normal, regression

ROWS = 1200


def by_rows(kind=AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    return NamedSharding(mesh, jax.P("rows"))


@pytest.fixture
def data():
    x, y, z = map(np.asarray, regression(ROWS))
    return x, y, z, *jax.device_put((x, y), by_rows())


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_matrices_products_and_norms(kind):
    x, y, z = map(np.asarray, regression(ROWS))
    xs, ys = jax.device_put((x, y), by_rows(kind))
    gram, values = rk.gram(rk.RBF(), xs), rk.matvec(rk.RBF(), xs, xs, ys)
    assert gram.addressable_shards[0].data.shape == (ROWS // 4, ROWS)
    assert values.addressable_shards[0].data.shape == (ROWS // 4,)
    exact = oracles.rbf(x, x)
    assert_close(gram, exact)
    assert_close(values, exact @ y)
    f = rk.Function(rk.RBF(), xs, ys)
    assert_close(rk.squared_norm(f), y @ exact @ y)
    assert_close(f.at_centers(jnp.arange(5)), exact[:5] @ y)
    # One more centre, and a number of queries, that the devices do not divide.
    total = jax.jit(lambda f: (f + rk.representer(f.kernel, z[0]))(z[:7]))(f)
    assert_close(total, oracles.rbf(z[:7], x) @ y + oracles.rbf(z[:7], z[:1])[:, 0])


def ridge(**options):
    return lambda kernel, x, y: rk.ridge(kernel, x, y, 1.0, intercept=True, **options)


def newton(**options):
    return lambda kernel, x, y: rk.fit(kernel, x, y, optax.l2_loss, 1.0, intercept=True, **options)


CENTERS = np.asarray(normal(9, 30, D))
DIVIDED = {
    "cg": ridge(),
    "centers": ridge(centers=CENTERS),
    "newton": newton(),
    "newton on centers": newton(centers=CENTERS),
    "descent": ridge(solver=rk.Descent()),
}


def exact_predictions(name, x, y, z, lengthscale=1.0):
    def kernel(a, b):
        return oracles.rbf(a, b, lengthscale)

    centers = CENTERS if "centers" in name else None
    return oracles.ridge_predictions(kernel, x, y, 1.0, queries=z, centers=centers, intercept=True)


@pytest.mark.parametrize("name", ["newton", "newton on centers", "descent", "cholesky"])
def test_fits(name, data):
    x, y, z, xs, ys = data
    solution = DIVIDED.get(name, ridge(solver=rk.Cholesky()))(rk.RBF(), xs, ys)
    assert_predictions(solution.predict(z), exact_predictions(name, x, y, z))


@pytest.mark.parametrize("name", ["cg", "centers"])
def test_fits_with_their_gradients(name, data):
    x, y, z, xs, ys = data

    def loss(kernel, x, y):
        predictions = DIVIDED[name](kernel, x, y).predict(z)
        return predictions.sum(), predictions

    gradient, predictions = jax.jit(jax.grad(loss, has_aux=True))(rk.RBF(), xs, ys)
    assert_predictions(predictions, exact_predictions(name, x, y, z))
    expected = oracles.directional_derivative(
        lambda scale: exact_predictions(name, x, y, z, scale).sum(), 1.0, 1.0
    )
    assert_close(gradient.lengthscale, expected, 1e-2)


def test_methods_that_gather(data):
    x, y, z, xs, ys = data
    inverse = np.linalg.inv(oracles.rbf(x, x) + np.eye(ROWS))
    assert_close(rk.loo_residuals(rk.RBF(), xs, ys, 1.0), inverse @ y / np.diag(inverse), 1e-3)

    def functional(f):
        return jnp.sum((f(xs) - ys) ** 2) + rk.squared_norm(f)

    descended = rk.descend(functional, rk.Function(rk.RBF(), xs, 0 * ys))
    assert_predictions(descended.predict(z), oracles.rbf(z, x) @ inverse @ y)


def _matvec_gradient(kernel, x, y):
    return jax.grad(lambda x: jnp.sum(rk.matvec(kernel, x, x, y)))(x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matvec gradient", "cg", "centers", "newton", "descent"])
def test_each_of_four_devices_needs_under_two_fifths_of_the_memory(name):
    def memory(sharding):
        x = jax.ShapeDtypeStruct((2_000_000, D), np.float32, sharding=sharding)
        y = jax.ShapeDtypeStruct((2_000_000,), np.float32, sharding=sharding)
        program = jax.jit(DIVIDED.get(name, _matvec_gradient)).lower(rk.RBF(), x, y)
        sizes = program.compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes

    assert memory(by_rows()) < 0.4 * memory(None)


PROCESS = """
import sys
import jax, numpy as np
import jaxrkhs as rk

address, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
data = np.load(f"{folder}/data.npz")
own = [np.split(data[name], 2)[rank] for name in "xy"]
x, y = (jax.make_array_from_process_local_data(rows, part) for part in own)
solution = rk.ridge(rk.RBF(), x, y, 1.0, intercept=True)
assert solution.converged and not solution.function.coefficients.is_fully_addressable
np.save(f"{folder}/{rank}.npy", solution.predict(data["z"]))
"""


def test_two_processes(tmp_path):
    x, y, z = map(np.asarray, regression(ROWS))
    np.savez(tmp_path / "data.npz", x=x, y=y, z=z)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", PROCESS, address, str(i), str(tmp_path)] for i in range(2)]
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for rank in range(2):
        assert_predictions(np.load(tmp_path / f"{rank}.npy"), exact_predictions("cg", x, y, z))
