"""`matvec` and `ridge` under each transformation, beside plain `jax.numpy`."""

from dataclasses import dataclass

import numpy as np

from bench.cases.ridge import regression
from bench.harness import Case, contender, our_contender
from bench.lazy import jax, jnp, rk
from bench.reference import dense_rbf, dense_ridge, evaluate, solve_ridge


@dataclass
class Transformed(Case):
    """`grad` is in 8 lengthscales and `vmap` over 4 kernels; both are compiled."""

    verb: str
    transform: str

    def inputs(self, data):
        n = 5000 if self.verb == "matvec" else 2000
        p = regression(data, "kin40k", n, n) | {"reg": 0.1}
        scale = np.full(8, p["lengthscale"])
        return p | {"scale": np.outer([0.7, 0.8, 0.9, 1], scale) if self.is_mapped() else scale}

    def is_mapped(self):
        return self.transform == "vmap"

    def oracle(self, p):
        def exact(scale):
            x, z = p.x / scale, p.x_test / scale
            return evaluate(
                z, x, p.y if self.verb == "matvec" else solve_ridge(x, p.y, 1, p.reg), 1
            )

        if self.transform == "grad":  # By central differences.
            steps = 1e-5 * np.eye(len(p.scale))
            rises = [np.mean(exact(p.scale + h) ** 2 - exact(p.scale - h) ** 2) for h in steps]
            return np.array(rises) / 2e-5
        return np.apply_along_axis(exact, -1, p.scale)

    def time(self, p, clock, **verbs):
        function = verbs[self.verb]
        transformed = {
            "eager": function,
            "jit": jax.jit(function),
            "grad": jax.jit(jax.grad(lambda *args: jnp.mean(function(*args) ** 2))),
            "vmap": jax.jit(jax.vmap(function, (0, None, None, None))),
        }[self.transform]
        return {"answer": clock(lambda: transformed(p.scale, p.x, p.y, p.x_test))}

    @our_contender
    def ours(self, p, clock):
        def matvec(scale, x, y, z):
            return rk.matvec(rk.RBF(scale), z, x, y)

        def ridge(scale, x, y, z):
            return rk.ridge(rk.RBF(scale), x, y, p.reg).predict(z)

        return self.time(p, clock, matvec=matvec, ridge=ridge)

    @contender("jax")
    def jax_numpy(self, p, clock):
        def matvec(scale, x, y, z):
            return jnp.dot(dense_rbf(z, x, scale), y, precision="highest")

        def ridge(scale, x, y, z):
            return dense_ridge(scale, x, y, p.reg, z)

        return self.time(p, clock, matvec=matvec, ridge=ridge)


CASES = [
    Transformed(f"transform/{verb}/{transform}", verb, transform)
    for verb in ("matvec", "ridge")
    for transform in ("eager", "jit", "grad", "vmap")
]
