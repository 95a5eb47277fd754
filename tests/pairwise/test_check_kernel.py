import jax.numpy as jnp
import pytest

import jaxrkhs as rk
from tests.helpers import D, N, normal
from tests.kernels.catalogue import KERNELS


class Lopsided(rk.Kernel):
    def __call__(self, x, z):
        return jnp.exp(-jnp.sum((x - z) ** 2)) + (x[0] - z[0]) / 10


class Box(rk.Radial):
    def profile(self, r2):
        return jnp.where(r2 < 2, 1.0, 0.0)


@pytest.mark.parametrize("name", ["rbf", "periodic", "polynomial"])
def test_valid_kernels_pass_even_where_the_matrix_is_singular(name):
    x = normal(0, N // 2, D)
    assert rk.check_kernel(KERNELS[name][0](), jnp.concatenate([x, x])) is None


@pytest.mark.parametrize(("build", "evidence"), [(Lopsided, "symmetric"), (Box, "eigenvalue")])
def test_invalid_kernels_are_refused_with_the_evidence(build, evidence):
    with pytest.raises(ValueError, match=evidence):
        rk.check_kernel(build(), normal(0, N, D))
