"""Settings and fixtures that every test shares."""

import os

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
# For the tests of sharding, as docs/devices.md asks of CPU meshes. The rest use the first device.
jax.config.update("jax_num_cpu_devices", 4)
os.environ["XLA_FLAGS"] = "--xla_cpu_enable_concurrency_optimized_scheduler=false"
os.environ["PJRT_NPROC"] = "8"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers of `pytest -n` share a card.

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
