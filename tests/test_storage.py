"""Saving and loading."""

import json
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from tests.helpers import assert_close, normal, regression
from tests.kernels.catalogue import KERNELS, Cauchy

NEEDS_LIKE = ("mapped", "own profile", "own call", "own pairwise")


class Power(rk.Kernel):
    scale: float
    degree: int = eqx.field(static=True)

    def __call__(self, x, z):
        return self.scale * jnp.dot(x, z) ** self.degree


def deep(seed, width=4, activation=jax.nn.relu):
    network = eqx.nn.MLP(3, 2, width, 1, activation, key=jax.random.key(seed))
    return rk.Mapped(rk.RBF(1.0 + seed), network)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.checkpoint"


def assert_survives(path, obj, like=None):
    rk.save(path, obj)
    loaded = rk.load(path, like)
    assert eqx.tree_equal(loaded, obj)
    return loaded


@pytest.mark.parametrize("name", KERNELS)
def test_kernels(path, name, dtype):
    kernel = KERNELS[name][0]()
    assert_survives(path, kernel, kernel if name in NEEDS_LIKE else None)
    assert list(path.parent.iterdir()) == [path]
    if name in NEEDS_LIKE:
        with pytest.raises(ValueError, match="like="):
            rk.load(path)


def test_functions(path):
    f = rk.Function(rk.RBF(2.0), normal(0, 4, 3), normal(1, 4, 2))
    assert_survives(path, rk.Function(rk.Precomputed(np.eye(3)), [2, 0], [1.0, 2.0]))
    assert_survives(path, rk.grad(rk.squared_norm)(f))
    batch = jax.vmap(lambda s: rk.Function(rk.RBF(s), f.centers, f.coefficients))(jnp.ones(5))
    with pytest.raises(ValueError, match="vmap"):
        assert_survives(path, batch)(f.centers)


def test_like_supplies_only_code(path):
    f = rk.Function(deep(0), normal(0, 4, 3), normal(1, 4))
    assert_survives(path, f, deep(1))
    assert_survives(path, f, rk.Function(deep(1), normal(0, 9, 3), normal(1, 9)))
    assert_survives(path, Power(2.0, 3) + rk.RBF(), Power(1.0, 3) + rk.RBF(5.0))


@pytest.mark.parametrize("leaf", [lambda: jax.random.key(3), lambda: jnp.ones(2, jnp.bfloat16)])
def test_arrays_that_numpy_lacks(path, leaf):
    assert_survives(path, Power(leaf(), 3), Power(1.0, 3))


def test_the_laplacian_kernel_needs_no_template(path):
    rk.save(path, rk.kernels.Laplacian(2.0))
    assert rk.load(path)([0.0, 0.0], [1.0, -3.0]) == pytest.approx(np.exp(-2))


def test_a_like_that_does_not_match(path):
    for saved, like in [
        (deep(0), deep(0, width=5)),
        (deep(0), deep(0, activation=jax.nn.gelu)),
        (deep(0), rk.Mapped(rk.RBF(), lambda x: x)),
        (Power(1.0, 2), Power(1.0, 3)),
        (rk.Mapped(rk.RBF(), jnp.tanh), rk.Mapped(rk.RBF(), lambda x: 2 * x)),
        (
            rk.Mapped(rk.RBF(), partial(jnp.clip, max=1)),
            rk.Mapped(rk.RBF(), partial(jnp.clip, max=2)),
        ),
        (Cauchy(), rk.RBF()),
        (rk.RBF(), rk.Matern(1.5)),
        (rk.Matern(0.5), rk.Matern(1.5)),
    ]:
        rk.save(path, saved)
        with pytest.raises(ValueError, match="like does not match"):
            rk.load(path, like)


def test_descent_resumes_exactly(path):
    x, y, _ = regression()
    solver = rk.Descent(optax.sgd(0.5, momentum=0.5), batch_size=10)

    def run(steps, init=None):
        return rk.ridge(rk.RBF(), x, y, 0.1, solver=solver, tol=0, max_steps=steps, init=init)

    half = run(6)
    resumed = run(7, assert_survives(path, half))
    assert eqx.tree_equal(resumed, run(7, half))
    assert resumed.steps == 13


def test_float64_does_not_narrow(path):
    with jax.enable_x64(True):
        f = rk.Function(rk.RBF(), [0.1], [0.1])
    rk.save(path, f)
    with pytest.raises(ValueError, match="float64.*x64"):
        rk.load(path)


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    rk.save(path, rk.RBF(2.0))
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        rk.save(path, rk.RBF(3.0))
    assert rk.load(path).lengthscale == 2
    assert list(path.parent.iterdir()) == [path]


def test_bad_files(path):
    rk.save(path, rk.RBF(2.0))
    whole = path.read_bytes()
    flipped = whole.replace(np.float32(2).tobytes(), np.float32(3).tobytes(), 1)
    for content in [whole[:size] for size in range(0, len(whole), 37)] + [flipped]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short"):
            rk.load(path)
    path.write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match="not a jaxrkhs file"):
        rk.load(path)
    for entries, cause in [
        ({"x": np.ones(2)}, "not a jaxrkhs file"),
        ({"jaxrkhs": json.dumps({"format": 3})}, "newer"),
        ({"jaxrkhs": json.dumps({"format": 1, "object": {"type": "Unknown"}})}, "damaged"),
    ]:
        with open(path, "wb") as file:
            np.savez(file, **entries)
        with pytest.raises(ValueError, match=cause):
            rk.load(path)


def test_what_cannot_be_saved(path):
    with pytest.raises(TypeError, match="not dict"):
        rk.save(path, {})
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda kernel: rk.save(path, kernel))(rk.RBF())


def format_1_solution():
    """What `format_1.npz` holds: each type of the format. That file is never written again."""
    kernel = (
        2.0 * rk.RBF([0.5, 1.5]) * rk.Matern(2.5, 3.0) + rk.RationalQuadratic(4.0, 5.0)
        + rk.Periodic(6.0, 7.0) + rk.Polynomial(2, 8.0, 9.0) + rk.Constant(10.0)
        + rk.Mapped(rk.Linear(), jnp.tanh) + Power(jnp.float32(11), 3)
        + rk.Mapped(rk.Precomputed([[2.0, 1.0], [1.0, 3.0]]), jnp.argmax)
    )  # fmt: skip
    f = rk.Function(kernel, [[0.0, 1.0], [2.0, 0.5]], [1.0, -2.0])
    numbers = map(jnp.asarray, (0.25, 1.5, True, 7, 0.125, [3.0, 1.5]))
    return rk.Solution(f, *numbers, {"optimizer": [jnp.ones(2)], "steps": jnp.int32(7)})


def test_format_1_stays_readable():
    expected = format_1_solution()
    like = jax.tree.map(jnp.zeros_like, expected)
    assert eqx.tree_equal(rk.load(Path(__file__).with_name("format_1.npz"), like), expected)


def test_a_descent_of_format_1_resumes_where_it_stopped():
    """The file holds the first 6 steps of this run, and is never written again."""
    x, y, _ = regression()
    run = partial(rk.ridge, rk.RBF(), x, y, 0.1, solver=rk.Descent(batch_size=10), tol=0)
    resumed = run(max_steps=7, init=rk.load(Path(__file__).with_name("format_1_descent.npz")))
    assert resumed.steps == 13
    assert_close(resumed.function.coefficients, run(max_steps=13).function.coefficients)
