"""Data sets, read from `NAME.npz` files or generated with the same shape.

A file holds `x` and `y`, with classes numbered from 0. Where it also holds `n_train`, that many
leading rows are the standard training set.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    rows: int
    features: int
    classes: int = 0
    raw_spread: float | None = None  # The features' deviation, in a set that is not standardised.
    unit: float = 1.0  # What the file's features are divided by.


SHAPES = {
    "a9a": Shape(48_842, 123, 2, raw_spread=0.25),
    "covtype": Shape(581_012, 54, 7),
    "elevators": Shape(16_599, 18),
    "fashion_mnist": Shape(30_000, 784, 10, raw_spread=0.3, unit=255.0),
    "ijcnn1": Shape(141_691, 22, 2, raw_spread=0.2),
    "keggdirected": Shape(48_827, 20),
    "kin40k": Shape(40_000, 8),
    "magic": Shape(19_020, 10, 2),
    "nycflights": Shape(273_853, 8),
    "pol": Shape(15_000, 26),
    "protein": Shape(45_730, 9),
    "generated": Shape(2_520_000, 8),  # Has no file.
}


@dataclass
class Data:
    directory: Path | None
    scale: float
    seed: int

    def size(self, n):
        """`n` at this run's scale."""
        return max(min(n, 50), round(n * self.scale))

    def normal(self, **shapes):
        rng = np.random.default_rng(self.seed)
        return {name: rng.standard_normal(shape) for name, shape in shapes.items()}

    def split(self, name, n_train, n_test):
        """Shuffled `x`, `y`, `x_test` and `y_test`, standardised by the training rows."""
        shape, rng = SHAPES[name], np.random.default_rng(self.seed)
        n_train, n_test = self.size(n_train), self.size(n_test)
        if self.directory is None or name == "generated":
            x, y = generate(shape, n_train + n_test, rng)
            boundary = 0
        else:
            with np.load(self.directory / f"{name}.npz") as file:
                x, y, boundary = file["x"] / shape.unit, file["y"], int(file.get("n_train", 0))
        if not boundary:
            train, test = np.split(rng.permutation(len(x)), [n_train])
        else:
            train, test = rng.permutation(boundary), boundary + rng.permutation(len(x) - boundary)
        train, test = train[:n_train], test[:n_test]
        x, x_test, y, y_test = x[train], x[test], y[train], y[test]
        if shape.raw_spread is None:
            x, x_test = standardise(x, x_test)
        if not shape.classes:
            y, y_test = standardise(y, y_test)
        return {"x": x, "y": y, "x_test": x_test, "y_test": y_test, "seed": self.seed}


def standardise(train, test):
    mean, spread = train.mean(0, dtype=float), train.std(0, dtype=float)
    spread = np.where(spread > 0, spread, 1.0)
    return (train - mean) / spread, (test - mean) / spread


def generate(shape, n, rng):
    """Points near a subspace of at most 8 dimensions, and noisy smooth functions of them."""
    rank, outputs = min(shape.features, 8), max(shape.classes, 1)
    mixing = np.linalg.qr(rng.standard_normal((shape.features, rank)))[0].T
    frequencies = rng.standard_normal((rank, 16)) / np.sqrt(rank)
    amplitudes = rng.standard_normal((16, outputs)) / np.sqrt(8)
    latent = rng.standard_normal((n, rank))
    x = latent @ mixing * np.sqrt(shape.features / rank)
    x += 0.1 * rng.standard_normal(x.shape)
    y = np.sin(latent @ frequencies) @ amplitudes + 0.2 * rng.standard_normal((n, outputs))
    return x * (shape.raw_spread or 1.0), y.argmax(1) if shape.classes else y[:, 0]


def with_signs(split, positive):
    """The split with the label +1 for the `positive` classes, and -1 for the others."""
    return split | {k: np.where(np.isin(split[k], positive), 1.0, -1.0) for k in ("y", "y_test")}
