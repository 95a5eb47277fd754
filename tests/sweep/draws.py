"""Random problems. A `Setup` fixes what is compiled, and each seed then draws new values for it."""

from typing import NamedTuple

import numpy as np

import jaxrkhs as rk
from tests import oracles

UNSEEN = 64


class Setup(NamedTuple):
    verb: str
    kernel: str
    n: int
    d: int
    dtype: str
    intercept: bool = False

    def __str__(self):
        return "-".join(map(str, self[:5])) + "-intercept" * self.intercept


def _matern32(x, z, scale):
    t = np.sqrt(3 * oracles.squared_distances(x, z, scale))
    return (1 + t) * np.exp(-t)


# For each family: its kernel and its oracle at a lengthscale, and whether a shift leaves it alone.
FAMILIES = {
    "rbf": (rk.RBF, oracles.rbf, True),
    "matern12": (lambda s: rk.Matern(0.5, s), oracles.exponential, True),
    "matern32": (lambda s: rk.Matern(1.5, s), _matern32, True),
    "rational": (
        lambda s: rk.RationalQuadratic(s / s * 2, s),
        lambda x, z, s: oracles.rational_quadratic(x, z, 2.0, s),
        True,
    ),
    "periodic": (
        lambda s: rk.Periodic(4 * s, s / s * 2),
        lambda x, z, s: oracles.periodic(x, z, 4 * s, 2.0),
        True,
    ),
    "polynomial": (
        lambda s: rk.Polynomial(2, s / s, s),
        lambda x, z, s: oracles.polynomial(x, z, 2, 1.0, s),
        False,
    ),
    "sum": (
        lambda s: rk.RBF(s) + rk.Matern(1.5, 4 * s) * rk.RBF(2 * s),
        lambda x, z, s: oracles.rbf(x, z, s) + _matern32(x, z, 4 * s) * oracles.rbf(x, z, 2 * s),
        True,
    ),
}


def _twins(x, rng):
    x[1::2] = x[:-1:2] + rng.choice([0, 1e-4]) * x[1::2]
    return x


def _outliers(x, rng):
    return x * np.where(rng.random((len(x), 1)) < 0.02, 100, 1)


def _clusters(x, rng):
    return x + rng.choice([3, 1000]) * rng.normal(size=(3, x.shape[1]))[rng.integers(0, 3, len(x))]


LAYOUTS = {
    "normal": lambda x, rng: x,
    "twins": _twins,
    "outliers": _outliers,
    "clusters": _clusters,
    "lattice": lambda x, rng: np.round(x),
    "curve": lambda x, rng: np.sin(x[:, :1] * np.arange(1, x.shape[1] + 1)),
    "uneven": lambda x, rng: x * 10 ** rng.uniform(-2, 1, x.shape[1]),
}

WEIGHTS = {
    "equal": lambda n, rng: np.ones(n),
    "counts": lambda n, rng: rng.integers(0, 4, n) + (np.arange(n) < 2),
    "spread": lambda n, rng: 10 ** rng.uniform(-2, 2, n),
}


class Draw:
    """Arrays in the setup's float type. `conditioning` is reg over the top eigenvalue of W K."""

    def __init__(self, setup, seed):
        rng, n = np.random.default_rng([seed, setup.n, setup.d]), setup.n
        self.setup, self.rng = setup, rng
        make, oracle, stationary = FAMILIES[setup.kernel]
        layout, weighting = rng.choice(list(LAYOUTS)), rng.choice(list(WEIGHTS))
        latent = rng.normal(size=(n + UNSEEN, setup.d))
        points = LAYOUTS[layout](latent.copy(), rng)
        reach = 10 ** rng.uniform(-0.7, 1)
        shift = rng.choice([0, 0, 1000]) * stationary
        unit, amplitude, mass = (self.magnitude() for _ in range(3))
        self.points = self.rounded((points + shift) * unit)  # The rows, and then some unseen ones.
        self.x = self.points[:n]
        lengthscale = self.rounded(unit * reach * np.sqrt(setup.d) / 2)
        amplitude = self.rounded(amplitude)
        self.kernel = amplitude * make(lengthscale)
        self.oracle = lambda x, z: float(amplitude) * oracle(x, z, float(lengthscale))
        self.gram = self.oracle(self.x, self.x)
        self.weights = self.rounded(mass * WEIGHTS[weighting](n, rng))

        projections = latent[:n] @ rng.normal(size=(setup.d, 3)) / np.sqrt(setup.d)
        self.signal = np.sin(2 * projections) + rng.choice([0, 0.1, 1]) * rng.normal(size=(n, 3))
        self.conditioning = 10 ** rng.uniform(-7 if setup.dtype == "float32" else -9, 1)
        self.reg = self.rounded(self.conditioning * self._top_eigenvalue())
        self.description = (
            f"{setup} seed {seed}: {layout}, {weighting} weights, reach {reach:.2g}, "
            f"shift {shift}, conditioning {self.conditioning:.1e}"
        )

    def magnitude(self):
        return 10 ** (self.rng.uniform(-6, 6) * self.rng.integers(2))

    def rounded(self, values):
        return np.asarray(values, self.setup.dtype)

    def targets(self):
        """Real targets of any size, at times far from 0; and that size."""
        size = self.magnitude()
        return self.rounded(size * (self.signal[:, 0] + self.rng.choice([0, 0, 100]))), size

    def classes(self):
        """0 or 1, and both among the rows with weight."""
        labels = self.signal[:, 0] > self.rng.choice([0, 0.8])
        labels[:2] = [False, True][: len(labels)]
        return self.rounded(labels)

    def _top_eigenvalue(self):
        v = np.abs(self.rng.normal(size=len(self.x)))
        for _ in range(10):
            v = self.weights * (self.gram @ (v / np.linalg.norm(v)))
        return np.linalg.norm(v)
