"""The names that the examples in docstrings take for granted."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxrkhs as rk


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, rk=rk)
