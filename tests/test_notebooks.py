"""Each notebook runs at its small size, with warnings as errors, and reaches what it claims."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "notebooks"


@pytest.fixture(autouse=True)
def small_run_that_leaves_the_pictures_alone(monkeypatch):
    def pictures():
        return {path.name: path.stat().st_mtime_ns for path in FOLDER.glob("figures/*")}

    before = pictures()
    monkeypatch.setenv("JAXRKHS_SMALL", "1")
    monkeypatch.syspath_prepend(FOLDER)
    plt.switch_backend("agg")
    yield
    plt.close("all")
    assert pictures() == before


def run(name):
    return runpy.run_path(str(FOLDER / f"{name}.py"))


def test_quickstart():
    names = run("quickstart")
    assert names["distance"] < 1e-3
    assert names["wrong"].mean() < 0.15


def test_rkhs_by_hand():
    names = run("1_rkhs_by_hand")
    squares = [names["by_matrix"], names["w"] @ names["w"], sum(names["squares"])]
    np.testing.assert_allclose(squares, float(names["square"]), rtol=1e-4)


def test_functional_descent():
    names = run("2_functional_descent")
    in_alpha, plain, *converged = (np.asarray(h)[-1] for h in names["histories"].values())
    assert in_alpha > plain > names["best"]
    np.testing.assert_allclose(converged, names["best"], rtol=1e-3)
    assert names["errors"][-1] < names["errors"][0]


def test_svms_and_losses():
    below = run("3_svms_and_losses")["below"]
    np.testing.assert_allclose(list(below.values()), list(below), atol=0.07)


def test_learning_a_kernel():
    names = run("4_learning_a_kernel")
    assert 0.07 < names["noise"] < 0.3
    assert names["last"] < names["first"]


def test_large_data():
    """In its own process, since it sets the number of devices."""
    result = subprocess.run(
        [sys.executable, "-W", "error", FOLDER / "5_large_data.py"],
        env=os.environ | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    *_, resumed, sharded = (float(line.split()[-1][:-1]) for line in result.stdout.splitlines())
    assert resumed < 1e-5
    assert sharded < 2e-3
