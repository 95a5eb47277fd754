"""Compiles for an H100, which needs no card: only JAX's CUDA plugin, and `ptxas`."""

import re

import jax
import pytest
from jax.experimental import topologies

import jaxrkhs as rk
from tests.devices.programs import SOLVERS
from tests.helpers import placeholder

pytest.importorskip("jax_cuda13_plugin")

# The card's published figures, in the text form of XLA's description of a target.
CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
TARGET = f"""
platform_name: "CUDA" device_description_str: "NVIDIA H100" dnn_version_info {{major: 9 minor: 12}}
gpu_device_info {{{" ".join(f"{key}: {value}" for key, value in CARD.items())}}}
"""


def for_h100(function, *args):
    card = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    place = jax.sharding.make_single_device_sharding(card.devices[0])
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), args)
    return jax.jit(function).lower(*shapes).compile()


def temporary(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(("d", "columns"), [(8, ()), (8, (4,)), (32, ())])
def test_matvec_in_few_dimensions_writes_no_tile(d, columns):
    x, v = placeholder(10**6, d), placeholder(10**6, *columns)
    program = for_h100(rk.matvec, rk.RBF(), x, x, v)
    assert temporary(program) < 25e6 * d


def test_matvec_in_many_dimensions_uses_the_tensor_cores():
    x = placeholder(10**5, 128)
    program = for_h100(rk.matvec, rk.RBF(), x, x, placeholder(10**5))
    assert re.search("bf16", program.as_text())
    assert temporary(program) < 3e9


@pytest.mark.parametrize("d", [8, 128])
def test_the_gradient_of_matvec(d):
    gradient = jax.grad(lambda *args: rk.matvec(*args).sum(), (0, 1, 2, 3))
    x = placeholder(10**6, d)
    assert temporary(for_h100(gradient, rk.RBF(), x, x, placeholder(10**6))) < 1e9 + 4e7 * d


@pytest.mark.parametrize("name", SOLVERS)
def test_each_solver(name):
    n = 30_000 if name == "cholesky" else 200_000
    program = for_h100(SOLVERS[name], rk.RBF(), placeholder(n, 8), placeholder(n))
    assert temporary(program) < (1.25 * 4 * n * n if name == "cholesky" else 10e9)
