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
    compilations,
    normal,
    placeholder,
    temporary_bytes,
)
from tests.kernels.catalogue import KERNELS, ExponentialDot


def operands(n=N, m=M, d=D):
    return normal(0, n, d), normal(1, m, d), normal(2, m)


def product(lengthscale, x, z, v):
    return rk.matvec(rk.RBF(lengthscale), x, z, v)


def exact_product(lengthscale, x, z, v):
    return oracles.rbf(x, z, lengthscale) @ np.asarray(v, np.float64)


@pytest.mark.parametrize("name", ["algebra", "own call", "own pairwise"])
def test_many_columns_over_ragged_tiles(name):
    build, oracle = KERNELS[name]
    x, z, v = normal(0, 2603, D), normal(1, 2511, D), normal(2, 2511, 3)
    assert_close(rk.matvec(build(), x, z, v)[::7], oracle(x[::7], z) @ np.asarray(v))


def test_a_matrix_on_one_set_of_points_over_ragged_tiles(dtype):
    x, v = normal(0, 4211, 10), normal(1, 4211)
    assert_close(product(3.0, x, x, v)[::10], exact_product(3.0, x[::10], x, v))


def test_points_may_be_matrices():
    x, z = normal(0, N, 2, 2), normal(1, M, 2, 2)
    assert_close(rk.gram(ExponentialDot(), x, z), np.exp(oracles.linear(x, z) / 4))


def test_no_rows():
    x, z, v = operands(n=0)
    assert rk.gram(rk.RBF(), x, z).shape == (0, M)
    assert_close(product(1.0, z, x, v[:0]), np.zeros(M))


@pytest.mark.parametrize("size", [(N, M, D), (2603, 700, 10)])
def test_first_derivatives(size, x64):
    inputs = (jnp.asarray(2.0), *operands(*size))
    direction, u = oracles.random_direction(inputs), np.asarray(normal(3, size[0]))

    @jax.jit
    def derivatives(inputs):
        gradient = jax.grad(lambda inputs: u @ product(*inputs))(inputs)
        return gradient, jax.jvp(product, inputs, direction)[1]

    gradient, tangent = derivatives(inputs)
    assert_gradient(gradient, lambda inputs: u @ exact_product(*inputs), inputs)
    expected = oracles.directional_derivative(lambda a: exact_product(*a), inputs, direction)
    assert_close(tangent, expected, 1e-6)


@pytest.mark.parametrize("name", ["rbf", "own profile"])
def test_hessian_inside_scan(name, x64):
    build, oracle = KERNELS[name]
    x, _, v = operands(m=N)

    def total(scale):
        def body(v, _):
            return rk.matvec(build(), scale * x, scale * x, v), None

        return jax.lax.scan(body, v, length=2)[0].sum()

    def exact(scale):
        return np.sum(np.linalg.matrix_power(oracle(scale * x, scale * x), 2) @ np.asarray(v))

    expected = (exact(1 + 1e-4) - 2 * exact(1.0) + exact(1 - 1e-4)) / 1e-8
    assert_close(jax.jit(jax.hessian(total))(1.0), expected, 1e-5)


@pytest.mark.parametrize("mapped", [(0,), (1,), (3,), (0, 1, 2, 3)])
def test_vmap(mapped):
    first = (jnp.asarray(1.0), *operands())
    second = [1.5 * a if i in mapped else a for i, a in enumerate(first)]
    stacked = [jnp.stack([a, second[i]]) if i in mapped else a for i, a in enumerate(first)]
    axes = [0 if i in mapped else None for i in range(4)]
    expected = [exact_product(*first), exact_product(*second)]
    assert_close(jax.vmap(product, axes)(*stacked), expected)


def energy(lengthscale, x, v):
    return jnp.sum(product(lengthscale, x, x, v) ** 2)


def scanned_energy(lengthscale, x, v):
    return jax.lax.scan(lambda v, _: (product(lengthscale, x, x, v), None), v, length=3)[0].sum()


@pytest.mark.parametrize(
    ("function", "gigabytes"),
    [
        pytest.param(jax.grad(energy, (0, 1, 2)), 1, id="grad"),
        pytest.param(jax.jacfwd(energy), 1, id="jvp"),
        pytest.param(jax.grad(scanned_energy, (0, 1, 2)), 2, id="grad of scan"),
        pytest.param(jax.hessian(energy), 2, id="hessian"),
        pytest.param(jax.grad(jax.grad(scanned_energy)), 2, id="grad of grad of scan"),
    ],
)
def test_derivatives_never_store_the_matrix(function, gigabytes):
    n = 1_000_000
    assert temporary_bytes(function, 1.0, placeholder(n, 8), placeholder(n)) < gigabytes * 1e9


def test_gram_hides_no_array_of_all_differences():
    def total(kernel, x):
        return jnp.sum(rk.gram(kernel, x) ** 2)

    for function in (rk.gram, jax.grad(total, (0, 1))):
        assert temporary_bytes(function, rk.RBF(), placeholder(4000, 512)) < 10 * 4 * 4000**2


def test_a_feature_map_runs_once_a_point():
    counts = []

    def count(points):
        counts.append(points.size // D)
        return points

    def feature_map(point):
        return jax.pure_callback(count, placeholder(D), point, vmap_method="expand_dims")

    x, z, v = operands(4211, 4099)
    result = rk.matvec(2.0 * rk.Mapped(rk.RBF(), feature_map) + rk.Constant(0.0), x, z, v)
    assert_close(result[::50], 2 * exact_product(1.0, x[::50], z, v))
    assert 0 < sum(counts) < 1.5 * (len(x) + len(z))


def test_a_variable_that_a_feature_map_captures_is_never_stale():
    x, z, _ = operands()
    captured = {}
    kernel = rk.Mapped(rk.RBF(), lambda point: captured["number"] * captured["array"] * point)
    for number, array, compiles in [(1.0, 1.0, True), (2.0, 1.0, True), (2.0, 0.25, False)]:
        captured.update(number=number, array=jnp.full(D, array))
        with compilations() as seen:
            assert_close(rk.gram(kernel, x, z), oracles.rbf(x, z, 1 / (number * array)))
        assert compiles or not seen


def test_new_hyperparameters_do_not_recompile():
    x, z, v = operands(n=13)
    with compilations() as first:
        product(0.5, x, z, v)
    with compilations() as later:
        for lengthscale in np.linspace(0.5, 3, 200).tolist():
            product(lengthscale, x, z, v)
    assert first and not later


def test_export():
    inputs = (jnp.asarray(1.0), *operands())
    exported = jax.export.export(jax.jit(product), platforms=("cpu", "cuda", "tpu"))(*inputs)
    assert_close(exported.call(*inputs), exact_product(*inputs))


@pytest.mark.parametrize("size", [(N, M, D), (2604, 2511, 10)])
def test_inside_a_users_shard_map(size):
    x, z, v = operands(*size)
    rows, whole = PartitionSpec("rows"), PartitionSpec()
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    sharded = jax.shard_map(
        product, mesh=mesh, in_specs=(whole, rows, whole, whole), out_specs=rows
    )
    assert_close(jax.jit(sharded)(2.0, x, z, v), exact_product(2.0, x, z, v))
