import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from tests import oracles
from tests.helpers import D, M, N, assert_close, assert_gradient, normal
from tests.kernels.catalogue import KERNELS


def test_algebra_keeps_its_brackets():
    a, b, c = rk.Constant(2.0), rk.Constant(3.0), rk.Constant(4.0)
    point = jnp.zeros(D)
    assert ((a + b) * c)(point, point) == 20
    assert (a + b * c)(point, point) == 14
    assert (2.0 * (a + b))(point, point) == 10


def test_a_negative_scale_is_refused():
    with pytest.raises(ValueError):
        _ = -1.0 * rk.RBF()


def test_a_scale_trains():
    x, z = normal(0, D), normal(1, D)
    gradient = jax.grad(lambda scale: (scale * rk.RBF())(x, z))(2.0)
    assert_close(gradient, oracles.rbf(x[None], z[None])[0, 0])


@pytest.mark.parametrize("name", ["matern 3/2", "rational quadratic", "polynomial", "algebra"])
def test_parameters_past_zero_give_the_same_kernel(name):
    build, oracle = KERNELS[name]
    x, z = normal(0, N, D), normal(1, M, D)
    assert_close(rk.gram(jax.tree.map(lambda leaf: -leaf, build()), x, z), oracle(x, z))


def test_unconstrain_takes_logarithms_and_is_not_callable():
    free = rk.unconstrain(2.0 * rk.RationalQuadratic(3.0, 5.0))
    assert not callable(free)
    assert_close(np.sort(jax.tree.leaves(free)), np.log([2, 3, 5]))


def test_constrain_restores_any_tree():
    network = eqx.nn.MLP(D, 2, 4, 1, key=jax.random.key(0))
    kernel = rk.Mapped(rk.RBF(0.5), network) + rk.Polynomial(2, offset=0.0)
    tree = {"kernel": kernel, "table": rk.Precomputed(jnp.eye(2) - 0.25), "other": -jnp.ones(2)}
    restored = rk.constrain(rk.unconstrain(tree))
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    for actual, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(tree), strict=True):
        assert_close(actual, expected)


def test_a_zero_stays_zero_after_a_step_in_log_space():
    x = normal(0, D)
    free = rk.unconstrain(rk.Polynomial(2, offset=0.0))
    gradient = jax.grad(lambda free: rk.constrain(free)(x, x))(free)
    stepped = rk.constrain(jax.tree.map(lambda a, g: a - 0.1 * g, free, gradient))
    assert stepped.offset == 0
    assert_close(stepped.lengthscale, np.exp(0.4 * np.sum(np.asarray(x) ** 2) ** 2))


def test_the_weights_of_a_feature_map_train(x64):
    network = eqx.nn.MLP(D, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    kernel = rk.Mapped(rk.RBF(0.5), network)
    x, z = normal(0, N, D), normal(1, M, D)
    expected = oracles.rbf(jax.vmap(network)(x), jax.vmap(network)(z), 0.5)
    assert_close(rk.gram(kernel, x, z), expected)
    gradient = jax.jit(jax.grad(lambda kernel: rk.gram(kernel, x, z).sum()))(kernel)
    assert len(jax.tree.leaves(gradient)) == 5
    assert_gradient(gradient, lambda kernel: np.sum(rk.gram(kernel, x, z)), kernel)
