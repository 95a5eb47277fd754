"""The suite of `--gpu`: the other families' problems at a card's sizes, with peers that use one."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bench.cases import losses, pairwise, ridge, selection
from bench.harness import Case, contender, our_contender
from bench.lazy import jax, jnp, rk, torch
from bench.reference import SAMPLE, dense_rbf, dense_ridge, evaluate, status

DEADLINE = 460  # Eight minutes, less the time to make one case's data and to score it.
BLOCK = 8192  # The rows that a peer takes at once: enough to fill a card.
MEASURED = {}  # The ceilings, once their case has run.


def dot(a, b):
    return jnp.dot(a, b, precision="highest")


def factorise(matrix, reg):
    return jax.scipy.linalg.cho_factor(matrix + reg * jnp.eye(len(matrix)), lower=True)


def blocked_matvec(lengthscale, x, z, v):
    def row(point):
        if len(point) <= 8:  # Up to here XLA fuses the differences, and stores no block.
            return jnp.sum(jnp.exp(-0.5 * jnp.sum((point - z) ** 2, 1)) * v)
        return jnp.sum(dense_rbf(point[None], z, 1.0)[0] * v)

    x, z = x / lengthscale, z / lengthscale
    return jax.lax.map(jax.checkpoint(row), x, batch_size=min(BLOCK, len(x)))


def torch_rbf(x, z, lengthscale):
    x, z = x / lengthscale, z / lengthscale
    exponent = torch.addmm(-0.5 * z.square().sum(1), x, z.T)
    return exponent.sub_(0.5 * x.square().sum(1, keepdim=True)).exp_()


class Ceilings(Case):
    """What XLA gets from the device on the simplest programs."""

    chain = 64  # So many exponentials for each number read that memory does not count.

    def inputs(self, data):
        return {"n": data.size(8192), "seed": data.seed}

    def score(self, p, result):
        MEASURED.update(result)
        return {}

    @contender("jax")
    def hardware(self, p, clock):
        def rate(stage, amount, function, operand):
            compiled = jax.jit(function)
            clock(lambda: compiled(operand), stage)
            return amount / clock.stages[stage].warm

        def product(stage, operand, precision):
            square = lambda a: jnp.dot(a, a, precision=precision)  # noqa: E731
            return rate(stage, 2 * p.n**3 / 1e12, square, operand)

        def exponentials(a):
            for _ in range(self.chain):
                a = jnp.exp(-a)
            return a

        a = jax.random.normal(jax.random.key(p.seed), (p.n, p.n))
        long = jnp.tile(a, (8, 1))
        return {
            "float32 TFLOP/s": product("float32", a, "highest"),
            "TF32 TFLOP/s": product("TF32", a, "tensorfloat32"),
            "bfloat16 TFLOP/s": product("bfloat16", a.astype(jnp.bfloat16), None),
            "Gexp/s": rate("exp", self.chain * long.size / 1e9, exponentials, long),
            "GB/s": rate("memory", 2 * long.nbytes / 1e9, jnp.negative, long),
        }


@dataclass
class Matvec(pairwise.Matvec):
    n: int = field(kw_only=True)

    def inputs(self, data):
        n = data.size(self.n)
        return data.normal(x=(n, self.d), z=(n, self.d), v=n) | {"lengthscale": self.d**0.5}

    def score(self, p, result):
        """A pair takes one exponential and 2d operations, and the slower of the two is the limit.

        Float32 accuracy on the tensor cores takes three products in TF32, or six in bfloat16.
        """
        if not MEASURED:
            return {}
        costs = {"float32": 1, "TF32": 3, "bfloat16": 6}
        teraflops = max(MEASURED[f"{name} TFLOP/s"] / cost for name, cost in costs.items())
        limits = {"exp": MEASURED["Gexp/s"], "product": 1e3 * teraflops / (2 * self.d)}
        lowest = min(limits, key=limits.get)
        return {f"share of the {lowest} ceiling": result["Gpairs/s"] / limits[lowest]}

    @contender("jax")
    def jax_numpy(self, p, clock):
        product = jax.jit(partial(blocked_matvec, p.lengthscale))
        return self.time(p, clock, lambda: product(p.x, p.z, p.v))


class Gram(pairwise.Gram):
    def inputs(self, data):
        return data.normal(x=(data.size(32_768), self.d)) | {"lengthscale": self.d**0.5}

    @contender("jax")
    def jax_numpy(self, p, clock):
        gram = jax.jit(lambda x: dense_rbf(x, x, p.lengthscale))
        return {"answer": clock(lambda: gram(p.x))[:SAMPLE]}


class Ridge(ridge.Ridge):
    """`reg` is about 2e-5 λmax(K) at every size, which float32 can resolve."""

    def inputs(self, data):
        p = super().inputs(data)
        return p | {"reg": 3e-6 * len(p["x"])}


class Solvers(Ridge):
    """One problem for every solver; `ours` is the default choice."""

    def time_solver(self, p, clock, solver):
        kernel = rk.RBF(p.lengthscale)
        fit = clock(lambda: rk.ridge(kernel, p.x, p.y, p.reg, solver=solver))
        answer = fit.predict(p.x_test)
        return {"answer": answer, "coefficients": fit.function.coefficients} | status(fit)

    @our_contender
    def ours_cholesky(self, p, clock):
        return self.time_solver(p, clock, rk.Cholesky())

    @our_contender
    def ours_cg(self, p, clock):
        return self.time_solver(p, clock, rk.CG())

    @our_contender
    def ours_descent(self, p, clock):
        return self.time_solver(p, clock, rk.Descent())

    @contender("jax")
    def jax_numpy(self, p, clock):
        @jax.jit
        def solve(x, y):
            return jax.scipy.linalg.cho_solve(factorise(dense_rbf(x, x, p.lengthscale), p.reg), y)

        alpha = clock(lambda: solve(p.x, p.y))
        answer = dot(dense_rbf(p.x_test, p.x, p.lengthscale), alpha)
        return {"answer": answer, "coefficients": alpha}

    def time_torch(self, p, clock, solve):
        alpha = clock(solve)[:, 0]
        return {"answer": torch_rbf(p.x_test, p.x, p.lengthscale) @ alpha, "coefficients": alpha}

    @contender("torch")
    def torch_cholesky(self, p, clock):
        def solve():
            matrix = torch_rbf(p.x, p.x, p.lengthscale)
            matrix.diagonal().add_(p.reg)
            return torch.cholesky_solve(p.y[:, None], torch.linalg.cholesky(matrix))

        return self.time_torch(p, clock, solve)

    @contender("torch", "gpytorch")
    def gpytorch_cg(self, p, clock):
        from gpytorch import kernels, settings

        kernel, reg = kernels.RBFKernel().to(p.x), p.x.new_tensor([p.reg])
        kernel.lengthscale = p.lengthscale
        with (
            torch.no_grad(),
            settings.cg_tolerance(1e-3),  # The default of 1 is far from float32 accuracy.
            settings.max_cholesky_size(0),
            settings.min_preconditioning_size(0),
            settings.max_preconditioner_size(100),
        ):
            return self.time_torch(
                p,
                clock,
                lambda: kernel(p.x).evaluate_kernel().add_diagonal(reg).solve(p.y[:, None]),
            )


@dataclass
class Centers(ridge.Centers):
    m: int

    def inputs(self, data):
        p = super().inputs(data)
        return p | {"centers": p["x"][: data.size(self.m)]}

    @contender("jax")
    def jax_numpy(self, p, clock):
        """Linear ridge on the Nyström features, with the jitter that the float type needs."""
        solve, jitter = jax.scipy.linalg.solve_triangular, self.m * float(np.finfo(self.dtype).eps)

        @jax.jit
        def add(sums, lower, centers, x, y):
            features = solve(lower, dense_rbf(centers, x, p.lengthscale), lower=True)
            return sums[0] + dot(features, features.T), sums[1] + dot(features, y)

        def run():
            lower, _ = factorise(dense_rbf(p.centers, p.centers, p.lengthscale), jitter)
            sums = jnp.zeros_like(lower), jnp.zeros_like(lower[0])
            for start in range(0, len(p.x), BLOCK):
                x, y = p.x[start : start + BLOCK], p.y[start : start + BLOCK]
                sums = add(sums, lower, p.centers, x, y)
            weights = jax.scipy.linalg.cho_solve(factorise(sums[0], p.reg), sums[1])
            return solve(lower, weights, lower=True, trans="T")

        return {"answer": dot(dense_rbf(p.x_test, p.centers, p.lengthscale), clock(run))}


class Logistic(losses.Logistic):
    most_steps = 50

    @contender("jax")
    def jax_numpy(self, p, clock):
        """Newton's method on the stored K, until the predictions move by 3√ε of their spread."""
        tol = 3 * float(np.finfo(self.dtype).eps) ** 0.5

        @jax.jit
        def step(gram, y, alpha):
            wrong = jax.nn.sigmoid(-y * dot(gram, alpha))
            gradient, root = self.reg * alpha - y * wrong, jnp.sqrt(wrong * (1 - wrong))
            factor = factorise(root[:, None] * gram * root, self.reg)
            correction = root * jax.scipy.linalg.cho_solve(factor, root * dot(gram, gradient))
            change = (correction - gradient) / self.reg
            alpha += change
            return alpha, jnp.abs(dot(gram, change)).max() <= tol * dot(gram, alpha).std()

        def run():
            gram = dense_rbf(p.x, p.x, p.lengthscale)
            alpha, steps, converged = jnp.zeros_like(p.y), 0, False
            while steps < self.most_steps and not converged:
                (alpha, converged), steps = step(gram, p.y, alpha), steps + 1
            return {"coefficients": alpha, "steps": steps, "converged": converged}

        result = clock(run)
        answer = dot(dense_rbf(p.x_test, p.x, p.lengthscale), result["coefficients"])
        return result | {"answer": answer, "centers": p.x}


class SVM(losses.SVM):
    def score(self, p, result):
        """With no peer on the card, the error is the duality gap in float64, over the objective."""
        support = result["coefficients"] != 0
        centers, alpha = result["centers"][support], result["coefficients"][support]
        figures = super().score(p, result | {"centers": centers, "coefficients": alpha})
        dual = np.abs(alpha).sum() - alpha @ evaluate(centers, centers, alpha, p.lengthscale) / 2
        return figures | {"gap": 1 - dual / figures["objective"]}


class MatvecGradient(pairwise.MatvecGradient):
    def inputs(self, data):
        n, d = data.size(65_536), 8
        return data.normal(x=(n, d), z=(n, d), v=n, u=n) | {"lengthscale": d**0.5}

    @contender("jax")
    def jax_numpy(self, p, clock):
        def form(lengthscale, x, z, v, u):
            return jnp.sum(u * blocked_matvec(lengthscale, x, z, v))

        gradient = jax.jit(jax.value_and_grad(form, (0, 1, 2)))
        _, (in_scale, in_x, _) = clock(lambda: gradient(p.lengthscale, p.x, p.z, p.v, p.u))
        return {"answer": in_x[:SAMPLE], "in the lengthscale": in_scale}

    @contender("torch")
    def tiled_torch(self, p, clock):
        def run():
            leaves = (p.x.new_tensor(p.lengthscale), p.x, p.z)
            scale, x, z = (t.detach().requires_grad_() for t in leaves)
            for start in range(0, len(x), BLOCK):
                rows = slice(start, start + BLOCK)
                (p.u[rows] @ (torch_rbf(x[rows], z, scale) @ p.v)).backward()
            return scale.grad, x.grad

        in_scale, in_x = clock(run)
        return {"answer": in_x[:SAMPLE], "in the lengthscale": in_scale}


def elevators(data):
    return selection.elevators(data) | data.split("elevators", 16_000, 1000)


class Validation(selection.Validation):
    def inputs(self, data):
        return elevators(data)

    @contender("jax")
    def jax_numpy(self, p, clock):
        return self.time(p, clock, lambda t, x, y, z: dense_ridge(t[:-1], x, y, t[-1], z))


class Likelihood(selection.Likelihood):
    def inputs(self, data):
        return elevators(data)

    @contender("jax")
    def jax_numpy(self, p, clock):
        def likelihood(theta, x, y):
            lower, _ = factorise(dense_rbf(x, x, theta[:-1]), theta[-1])
            whitened = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
            half_logdet = jnp.sum(jnp.log(jnp.diagonal(lower)))
            return -jnp.sum(whitened**2) / 2 - half_logdet - len(x) * jnp.log(2 * jnp.pi) / 2

        return selection.time_gradient(clock, likelihood, p.theta, p.x, p.y)


def with_ceilings(plan):
    """`matvec` is held against the ceilings, so they run whenever it does."""
    if plan[0][0] is CEILINGS or not any(isinstance(case, Matvec) for case, _ in plan):
        return plan
    return [(CEILINGS, CEILINGS.contenders()), *plan]


# Peers that would run on the host, or that the default suite covers.
LEFT_OUT = ("sklearn", "nystroem", "libsvm", "intelex", "falkon_stored", "gpjax", "tinygp")
DENSE = {"skip": LEFT_OUT, "exact_by": "jax_numpy"}
ALONE = {"skip": (*LEFT_OUT, "falkon", "jax_numpy"), "once": True}
CEILINGS = Ceilings("ceilings")
CASES = [
    CEILINGS,
    *(
        Matvec(f"matvec/d{d}", d, n=n, seconds=8)
        for d, n in [(3, 131_072), (32, 131_072), (128, 65_536), (784, 32_768)]
    ),
    *(Gram(f"gram/d{d}", d, skip=LEFT_OUT, seconds=8) for d in (8, 784)),
    Solvers("ridge", "kin40k", 30_000, **DENSE),
    Centers("centers", "generated", 500_000, 4000, **DENSE),
    Logistic("newton", **DENSE),
    SVM("svm", "magic", 30_000, gamma=0.1, C=10.0, skip=(*LEFT_OUT, "ours_no_intercept")),
    MatvecGradient("gradient/matvec", seconds=8),
    Validation("gradient/ridge", **DENSE),
    Likelihood("gradient/likelihood", **DENSE),
    # The aims on an H100 are 30 s and 60 s. The longer comes last, to have all the time left.
    Centers("target/centers", "generated", 10_000_000, 20_000, seconds=50, **ALONE),
    Ridge("target/ridge", "kin40k", 1_000_000, seconds=80, **ALONE),
]
