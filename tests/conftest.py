"""Settings and fixtures that every test shares."""

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "quick",
    max_examples=15,
    derandomize=True,
    database=None,
    deadline=None,
    # The first example compiles, and the fixtures below hold no state between examples.
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("quick")
pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Runs a test in float32 with x64 off, and in float64 with x64 on."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
