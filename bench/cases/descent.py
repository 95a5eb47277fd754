"""Functional gradient descent, plain and preconditioned."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.cases.ridge import regression
from bench.harness import Case, contender, our_contender
from bench.lazy import jax, jnp, optax, rk, torch
from bench.reference import accuracy, rbf


def fewest(enough, most):
    """The least count that is `enough`, by doubling and bisection; `most` if none is."""
    low, high = 0, 1
    while high < most and not enough(high):
        low, high = high, min(2 * high, most)
    return bisect_left(range(high), True, lo=low + 1, key=enough)


class Descend(Case):
    """50 plain steps on a risk plus a norm, beside one pass over K."""

    def inputs(self, data):
        return regression(data, "kin40k", 40_000, 0)

    @our_contender
    def ours(self, p, clock):
        def functional(f):
            return jnp.sum((f(p.x) - p.y) ** 2) / 2 + p.reg / 2 * rk.squared_norm(f)

        kernel, steps = rk.RBF(p.lengthscale), 50
        start = rk.Function(kernel, p.x, jnp.zeros_like(p.y))
        optimizer = optax.sgd(1 / len(p.x))  # Stable, since λmax(K) < n.
        fit = clock(lambda: rk.descend(functional, start, optimizer, tol=0, max_steps=steps))
        clock(lambda: rk.matvec(kernel, p.x, p.x, p.y), "one pass")
        return {
            "objective before": jnp.sum(p.y**2) / 2,
            "after": fit.objective,
            "steps": fit.steps,
            "passes a step": clock.stages[""].warm / steps / clock.stages["one pass"].warm,
        }


@dataclass
class FullBatch(Case):
    """Passes until the training predictions are within 1% of the closed form's, in norm."""

    dataset: str

    def inputs(self, data):
        p = regression(data, self.dataset, 4000, 0)
        spectrum, basis = np.linalg.eigh(rbf(p["x"], p["x"], p["lengthscale"]))
        curvature = spectrum + p["reg"]
        exact = spectrum / curvature * (basis.T @ p["y"])

        def plain_passes(step):
            """Each plain step multiplies the error in an eigenvector by 1 − step·(λ + reg)."""
            rate, goal = np.abs(1 - step * curvature), 0.01 * np.linalg.norm(exact)
            return fewest(lambda t: np.linalg.norm(rate**t * exact) <= goal, 2**40)

        steps = (2 - np.geomspace(1e-7, 1, 50)) / curvature.max()
        return p | {"exact": basis @ exact, "plain": min(map(plain_passes, steps))}

    @our_contender
    def ours(self, p, clock):
        kernel, solver = rk.RBF(p.lengthscale), rk.Descent(batch_size=len(p.x))

        def run(steps):
            return rk.ridge(kernel, p.x, p.y, p.reg, solver=solver, tol=0, max_steps=steps)

        def distance(fit):
            return jnp.linalg.norm(fit.predict(p.x) - p.exact) / jnp.linalg.norm(p.exact)

        clock(lambda: run(1), "one pass")
        steps = fewest(lambda steps: distance(run(steps)) <= 0.01, 2048)
        fit = clock(lambda: run(steps), "to 1%")
        return {
            "passes": fit.steps,
            "plain passes": p.plain,
            "times fewer": p.plain / int(fit.steps),
            "distance": distance(fit),
        }


class MiniBatch(Case):
    """One-hot regression on Fashion-MNIST, for the fewest whole passes that reach the target.

    Each contender finds that number off the clock, and is then timed from a fresh start.
    """

    target, most_passes, batch_size = 0.884, 10, 2000

    def inputs(self, data):
        p = data.split("fashion_mnist", 20_000, 10_000)
        batch_size = data.size(self.batch_size)
        return p | {"y": np.eye(10)[p["y"]], "lengthscale": 5.0, "batch_size": batch_size}

    def score(self, p, result):
        reached = accuracy(result["answer"], p.y_test)
        return {"accuracy": reached, "reached": reached >= self.target}

    @our_contender
    def ours(self, p, clock):
        kernel, solver = rk.RBF(p.lengthscale), rk.Descent(batch_size=p.batch_size)

        def run(passes):
            steps, key = passes * len(p.x) // p.batch_size, jax.random.key(p.seed)
            return rk.ridge(kernel, p.x, p.y, 0.01, solver=solver, tol=0, max_steps=steps, key=key)

        def enough(passes):
            return accuracy(run(passes).predict(p.x_test), p.y_test) >= self.target

        clock(lambda: run(1), "one pass")
        passes = fewest(enough, self.most_passes)
        fit = clock(lambda: run(passes), "to the target")
        return {"answer": fit.predict(p.x_test), "passes": passes}

    @contender("torch", "eigenpro2.kernels")
    def eigenpro(self, p, clock):
        import eigenpro2

        kernel = partial(eigenpro2.kernels.gaussian, bandwidth=p.lengthscale)
        y_test = torch.nn.functional.one_hot(p.y_test.long(), 10)

        def run(passes, **options):
            torch.manual_seed(p.seed)
            model = eigenpro2.KernelModel(kernel, p.x, 10, device=p.x.device)
            options |= {"epochs": passes, "mem_gb": 8, "n_train_eval": 1}
            return model, model.fit(p.x, p.y, p.x_test, y_test, **options)

        log = run(self.most_passes)[1]
        good = (i + 1 for i, (_, test, _) in log.items() if test["multiclass-acc"] >= self.target)
        passes = next(good, self.most_passes)
        model, _ = clock(lambda: run(passes, run_epoch_eval=False), "to the target")
        return {"answer": torch.cat([model(x) for x in p.x_test.split(2000)]), "passes": passes}


CASES = [
    Descend("descend/kin40k"),
    *(FullBatch(f"descent/{name}", name) for name in ("kin40k", "protein")),
    MiniBatch("descent/fashion_mnist"),
]
