"""Each public function, eagerly and under each transformation, beside plain `jax.numpy`.

A case is a function of one lengthscale a feature. `grad` is that of its mean square, and `vmap` is
over four sets of lengthscales; both are compiled. The peer computes in float32 throughout.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from bench.harness import Case, contender, our_contender
from bench.lazy import jax, jnp, optax, rk
from bench.reference import dense_rbf

REG, REGS, CENTERS = 0.1, np.logspace(-2, 1, 8), 10  # One row in so many is a centre.
STEPS, RATE = 50, 1e-4  # Of descent.
NEWTON_STEPS = 8  # What the peer needs to reach our accuracy.
STRIP = 1000  # Rows at a time, where the peer's K would be too large to store.


def squares(x, z, s):
    x, z = x / s, z / s
    r2 = jnp.sum(x**2, 1)[:, None] + jnp.sum(z**2, 1) - 2 * jnp.dot(x, z.T, precision="highest")
    return jnp.maximum(r2, 1e-12)


def matern(x, z, s):
    t = jnp.sqrt(3 * squares(x, z, s))
    return (1 + t) * jnp.exp(-t)


def periodic(x, z, s):
    return dense_rbf(*(jnp.hstack([jnp.cos(a) / s, jnp.sin(a) / s]) for a in (x, z)), 1.0)


def polynomial(x, z, s):
    return (jnp.dot(x / s, (z / s).T, precision="highest") + 1) ** 2


FAMILIES = {
    "rbf": (lambda s: rk.RBF(s), dense_rbf),
    "matern": (lambda s: rk.Matern(1.5, s), matern),
    "rational": (
        lambda s: rk.RationalQuadratic(1.5, s),
        lambda x, z, s: (1 + squares(x, z, s) / 3) ** -1.5,
    ),
    "periodic": (lambda s: rk.Periodic(2 * np.pi, s), periodic),
    "polynomial": (lambda s: rk.Polynomial(2, 1.0, s), polynomial),
    "mapped_sum": (
        lambda s: rk.Mapped(rk.RBF(s), jnp.tanh) + rk.Matern(1.5, s),
        lambda x, z, s: dense_rbf(jnp.tanh(x), jnp.tanh(z), s) + matern(x, z, s),
    ),
}


def risk(f, y):
    return jnp.sum((f.at_centers() - y) ** 2) + REG * rk.squared_norm(f)


class Ours:
    """Each takes the kernel and the data."""

    def gram(k, p):
        return rk.gram(k, p.x, p.z)

    def diagonal(k, p):
        return rk.diagonal(k, p.x)

    def matvec(k, p):
        return rk.matvec(k, p.z, p.x, p.y)

    def norm(k, p):
        return rk.norm(rk.Function(k, p.x, p.y))

    def mmd2(k, p):
        return rk.mmd2(k, p.x, p.z + 0.5)

    def project(k, p):
        return rk.project(rk.Function(k, p.x, p.y), p.x[::CENTERS])(p.z)

    def grad(k, p):
        return rk.grad(risk)(rk.Function(k, p.x, p.y), p.y).coefficients

    def descend(k, p):
        f, functional = rk.Function(k, p.x, jnp.zeros_like(p.y)), lambda f: risk(f, p.y)
        return rk.descend(functional, f, optax.sgd(RATE), tol=0, max_steps=STEPS).predict(p.z)

    def ridge(k, p):
        return rk.ridge(k, p.x, p.y, REG).predict(p.z)

    def centers(k, p):
        return rk.ridge(k, p.x, p.y, REG, centers=p.x[::CENTERS]).predict(p.z)

    def fit(k, p):
        return rk.fit(k, p.x, p.y > 0, optax.sigmoid_binary_cross_entropy, REG).predict(p.z)

    def solve(k, p):
        return rk.factor(k, p.x, REG).solve(p.y)

    def variance(k, p):
        return rk.factor(k, p.x, REG).variance(p.z[::CENTERS])

    def loo_residuals(k, p):
        return rk.loo_residuals(k, p.x, p.y, REG)

    def likelihood(k, p):
        return rk.log_marginal_likelihood(k, p.x, p.y, REG)

    def ridge_path(k, p):
        return rk.ridge_path(k, p.x, p.y, REGS).loo_mse

    def median(k, p):
        return rk.median_lengthscale(p.x / p.scale)


def lower(gram, shift=REG):
    return jnp.linalg.cholesky(gram + shift * jnp.eye(len(gram)))


def solve(lower, v):
    return jax.scipy.linalg.cho_solve((lower, True), v)


def whiten(lower, v):
    return jax.scipy.linalg.solve_triangular(lower, v, lower=True)


def times(k, x, z, v):
    if len(x) <= 5 * STRIP:
        return k(x, z) @ v
    strips = x.reshape(-1, STRIP, x.shape[1])
    return jax.lax.map(jax.checkpoint(lambda rows: k(rows, z) @ v), strips).ravel()


class Plain:
    """The same, where the kernel is a function from two batches to their matrix."""

    def gram(k, p):
        return k(p.x, p.z)

    def diagonal(k, p):
        return jax.vmap(lambda row: k(row[None], row[None])[0, 0])(p.x)

    def matvec(k, p):
        return times(k, p.z, p.x, p.y)

    def norm(k, p):
        return jnp.sqrt(p.y @ times(k, p.x, p.x, p.y))

    def mmd2(k, p):
        x, z, n = p.x, p.z + 0.5, len(p.x)
        xx, zz, xz = (times(k, *pair, jnp.ones(n)).mean() for pair in ((x, x), (z, z), (x, z)))
        return (xx + zz - 2) / (n - 1) - 2 * xz / n

    def project(k, p):
        centers = p.x[::CENTERS]
        return k(p.z, centers) @ solve(lower(k(centers, centers), 1e-4), k(centers, p.x) @ p.y)

    def grad(k, p):
        return 2 * (times(k, p.x, p.x, p.y) - p.y + REG * p.y)

    def descend(k, p):
        def step(alpha, _):
            return alpha - 2 * RATE * (gram @ alpha - p.y + REG * alpha), None

        gram = k(p.x, p.x)
        return k(p.z, p.x) @ jax.lax.scan(step, jnp.zeros_like(p.y), length=STEPS)[0]

    def ridge(k, p):
        return k(p.z, p.x) @ solve(lower(k(p.x, p.x)), p.y)

    def centers(k, p):
        centers = p.x[::CENTERS]
        root = lower(k(centers, centers), 1e-4)
        features = whiten(root, k(centers, p.x))
        return solve(lower(features @ features.T), features @ p.y) @ whiten(root, k(centers, p.z))

    def fit(k, p):
        alpha, gram = jnp.zeros_like(p.y), k(p.x, p.x)
        for _ in range(NEWTON_STEPS):
            chance = jax.nn.sigmoid(gram @ alpha)
            r, root = chance - (p.y > 0) + REG * alpha, jnp.sqrt(chance * (1 - chance) + 1e-20)
            alpha -= (r - root * solve(lower(root[:, None] * gram * root), root * (gram @ r))) / REG
        return k(p.z, p.x) @ alpha

    def solve(k, p):
        return solve(lower(k(p.x, p.x)), p.y)

    def variance(k, p):
        return 1 - jnp.sum(whiten(lower(k(p.x, p.x)), k(p.x, p.z[::CENTERS])) ** 2, axis=0)

    def loo_residuals(k, p):
        inverse = solve(lower(k(p.x, p.x)), jnp.eye(len(p.x)))
        return inverse @ p.y / jnp.diagonal(inverse)

    def likelihood(k, p):
        root = lower(k(p.x, p.x))
        constant = len(p.y) * np.log(2 * np.pi)
        return -(p.y @ solve(root, p.y) + constant) / 2 - jnp.log(jnp.diagonal(root)).sum()

    def ridge_path(k, p):
        values, vectors = jnp.linalg.eigh(k(p.x, p.x))
        inverse = 1 / (values[:, None] + REGS)
        residuals = vectors @ (inverse * (p.y @ vectors)[:, None]) / (vectors**2 @ inverse)
        return jnp.mean(residuals**2, axis=0)

    def median(k, p):
        x = p.x[:1000]
        return jnp.sqrt(jnp.median(squares(x, x, p.scale)[np.triu_indices(len(x), 1)]))


@dataclass
class Wide(Case):
    verb: str
    family: str
    n: int
    stages: tuple[str, ...] = ("eager", "jit", "grad", "vmap")

    def inputs(self, data):
        p = data.split("keggdirected" if self.n <= 5000 else "nycflights", self.n, self.n)
        scale = np.full(p["x"].shape[1], np.sqrt(p["x"].shape[1]))
        scales = np.outer([0.7, 0.8, 0.9, 1], scale)
        return {"x": p["x"], "y": p["y"], "z": p["x_test"], "scale": scale, "scales": scales}

    def time(self, p, clock, verb, kernel):
        def function(scale, x, y, z):
            return verb(kernel(scale), SimpleNamespace(x=x, y=y, z=z, scale=scale))

        transformed = {
            "eager": function,
            "jit": jax.jit(function),
            "grad": jax.jit(jax.grad(lambda *args: jnp.mean(function(*args) ** 2))),
            "vmap": jax.jit(jax.vmap(function, (0, None, None, None))),
        }
        answers = {}
        for stage in self.stages:
            call, scale = transformed[stage], p.scales if stage == "vmap" else p.scale
            found = clock(lambda c=call, s=scale: c(s, p.x, p.y, p.z), stage)
            answers[f"answer {stage}"] = np.ravel(found)[:1000].copy()
        return answers

    @our_contender
    def ours(self, p, clock):
        return self.time(p, clock, getattr(Ours, self.verb), FAMILIES[self.family][0])

    @contender("jax")
    def jax_numpy(self, p, clock):
        def kernel(scale):
            return lambda x, z: FAMILIES[self.family][1](x, z, scale)

        return self.time(p, clock, getattr(Plain, self.verb), kernel)


def case(verb, family, n, *stages):
    return Wide(f"wide/{verb}/{family}/{n}", verb, family, n, *stages, brief=True)


MATRIX_FREE = "matvec", "norm", "mmd2", "grad"
CUBIC = "fit", "solve", "variance", "loo_residuals", "likelihood", "ridge_path"
CASES = [
    *(case(v, f, n) for v in ("gram", "matvec", "ridge") for f in FAMILIES for n in (200, 5000)),
    *(case("diagonal", "polynomial", n) for n in (200, 5000)),
    *(
        case(verb, "rbf", n)
        for verb in (*MATRIX_FREE[1:], "project", "descend", "centers")
        for n in (200, 5000)
    ),
    *(case(verb, "rbf", n) for verb in CUBIC for n in (200, 2000)),
    *(case("median", "rbf", n) for n in (200, 1000)),
    *(case(verb, "rbf", 50_000, ("jit", "grad")) for verb in MATRIX_FREE),
    *(case(verb, "rbf", 50_000, ("jit",)) for verb in ("project", "centers")),
]
