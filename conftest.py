"""What must hold before NumPy loads, and the names that docstring examples take for granted."""

import os

import pytest

# OpenBLAS's threads spin while they wait, which starves the other workers of `pytest -n`.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    import jax
    import optax

    import jaxrkhs as rk

    doctest_namespace.update(jax=jax, jnp=jax.numpy, optax=optax, rk=rk)
