"""Choosing hyperparameters: gradients, paths, and the quality of what `tune` finds."""

from dataclasses import dataclass

import numpy as np

from bench.cases.ridge import regression
from bench.data import SHAPES
from bench.harness import Case, contender, our_contender
from bench.lazy import jax, jnp, rk, torch
from bench.reference import gamma, rbf, rmse, status

# The test RMSE of an exact Gaussian process: Wang et al. 2019, table 3.
PUBLISHED = {"kin40k": 0.080, "protein": 0.511, "pol": 0.088, "elevators": 0.399}


def elevators(data):
    """`theta` is the 18 lengthscales, and then `reg`."""
    return data.split("elevators", 4000, 1000) | {"theta": np.r_[np.linspace(3, 6, 18), 0.1]}


def time_gradient(clock, function, *args):
    compiled = jax.jit(jax.value_and_grad(function))
    value, gradient = clock(lambda: compiled(*args), "gradient")
    return {"answer": gradient, "value": value}


def tinygp_process(theta, x):
    from tinygp import GaussianProcess, kernels, transforms

    kernel = transforms.Linear(1 / theta[:-1], kernels.ExpSquared())
    return GaussianProcess(kernel, x, diag=theta[-1])


class Likelihood(Case):
    def inputs(self, data):
        return elevators(data)

    @our_contender
    def ours(self, p, clock):
        def likelihood(theta, x, y):
            return rk.log_marginal_likelihood(rk.RBF(theta[:-1]), x, y, theta[-1])

        return time_gradient(clock, likelihood, p.theta, p.x, p.y)

    @contender("jax", "tinygp")
    def tinygp(self, p, clock):
        def likelihood(theta, x, y):
            return tinygp_process(theta, x).log_probability(y)

        return time_gradient(clock, likelihood, p.theta, p.x, p.y)

    @contender("jax", "gpjax")
    def gpjax(self, p, clock):
        import gpjax as gpx

        def likelihood(theta, x, y):
            kernel = gpx.kernels.RBF(lengthscale=theta[:-1])
            prior = gpx.gps.Prior(
                kernel=kernel, mean_function=gpx.mean_functions.Zero(), jitter=0.0
            )
            model = prior * gpx.likelihoods.Gaussian(obs_stddev=jnp.sqrt(theta[-1]))
            return gpx.objectives.conjugate_mll(model, gpx.Dataset(X=x, y=y[:, None]))

        return time_gradient(clock, likelihood, p.theta, p.x, p.y)

    @contender("torch", "gpytorch")
    def gpytorch(self, p, clock):
        import gpytorch

        natural = gpytorch.constraints.Positive(transform=None, inv_transform=None)
        kernel = gpytorch.kernels.RBFKernel(p.x.shape[1], lengthscale_constraint=natural).to(p.x)
        kernel.lengthscale, reg = p.theta[:-1], p.theta[-1:].clone().requires_grad_()

        def run():
            covariance = kernel(p.x).add_diagonal(reg)
            normal = gpytorch.distributions.MultivariateNormal(torch.zeros_like(p.y), covariance)
            value = normal.log_prob(p.y)
            return value, torch.autograd.grad(value, (kernel.raw_lengthscale, reg))

        with gpytorch.settings.fast_computations(False, False, False):  # That is, by Cholesky.
            value, (in_lengthscale, in_reg) = clock(run, "gradient")
        return {"answer": torch.cat([in_lengthscale[0], in_reg]), "value": value}


class Validation(Case):
    """The mean squared validation error of a ridge fit, alone and with its gradient."""

    def inputs(self, data):
        return elevators(data)

    def solver(self):
        return None

    def time(self, p, clock, predict):
        def loss(theta, x, y, x_test, y_test):
            return jnp.mean((predict(theta, x, y, x_test) - y_test) ** 2)

        args, value = (p.theta, p.x, p.y, p.x_test, p.y_test), jax.jit(loss)
        clock(lambda: value(*args), "value")
        result = time_gradient(clock, loss, *args)
        cost = clock.stages["gradient"].warm / clock.stages["value"].warm
        return result | {"gradient time over value time": cost}

    @our_contender
    def ours(self, p, clock):
        def predict(theta, x, y, z):
            return rk.ridge(rk.RBF(theta[:-1]), x, y, theta[-1], solver=self.solver()).predict(z)

        return self.time(p, clock, predict)

    @contender("jax", "tinygp")
    def tinygp(self, p, clock):
        return self.time(p, clock, lambda theta, x, y, z: tinygp_process(theta, x).predict(y, z))


class ValidationCG(Validation):
    """The same through CG, on all of kin40k but the validation rows."""

    def inputs(self, data):
        p = regression(data, "kin40k", 39_000)
        return p | {"theta": np.r_[np.full(8, p["lengthscale"]), p["reg"]]}

    def solver(self):
        return rk.CG()


class Path(Case):
    """The best of 50 values of `reg`, and the fit there."""

    def inputs(self, data):
        return regression(data, "kin40k", 2000) | {"regs": np.geomspace(1e-4, 10, 50)}

    def oracle(self, p):
        spectrum, basis = np.linalg.eigh(rbf(p.x, p.x, p.lengthscale))
        inverse = 1 / (spectrum[:, None] + p.regs)
        residuals = basis @ (inverse * (basis.T @ p.y)[:, None]) / (basis**2 @ inverse)
        return np.mean(residuals**2, 0)

    def score(self, p, result):
        return {"test RMSE": rmse(result["values"], p.y_test)}

    @our_contender
    def ours(self, p, clock):
        def run():
            path = rk.ridge_path(rk.RBF(p.lengthscale), p.x, p.y, p.regs)
            reg = p.regs[jnp.argmin(path.loo_mse)]
            return path.loo_mse, reg, path.solution(reg)

        loo_mse, reg, fit = clock(run)
        return {"answer": loo_mse, "values": fit.predict(p.x_test), "reg": reg}

    @contender("sklearn.kernel_ridge", "sklearn.model_selection")
    def sklearn(self, p, clock):
        from sklearn.kernel_ridge import KernelRidge
        from sklearn.metrics.pairwise import rbf_kernel
        from sklearn.model_selection import GridSearchCV

        model, width = KernelRidge(kernel="precomputed"), gamma(p.lengthscale)
        search = GridSearchCV(model, {"alpha": p.regs}, scoring="neg_mean_squared_error", cv=5)
        clock(lambda: search.fit(rbf_kernel(p.x, gamma=width), p.y))
        values = search.predict(rbf_kernel(p.x_test, p.x, gamma=width))
        return {"values": values, "reg": search.best_params_["alpha"]}


@dataclass
class Tune(Case):
    """`tune` and then `ridge`, with Matérn 3/2 and a lengthscale a feature, on 64% of the rows."""

    dataset: str

    def inputs(self, data):
        rows = SHAPES[self.dataset].rows
        p = data.split(self.dataset, int(0.64 * rows), int(0.2 * rows))
        return p | {"comparable": data.directory is not None and data.scale == 1}

    def score(self, p, result):
        error = rmse(result["answer"], p.y_test)
        published = {"over published": error / PUBLISHED[self.dataset]} if p.comparable else {}
        return {"test RMSE": error} | published

    @our_contender
    def ours(self, p, clock):
        kernel = rk.Matern(1.5, rk.median_lengthscale(p.x) * jnp.ones(p.x.shape[1]))
        tuned = clock(lambda: rk.tune(kernel, p.x, p.y, 0.1, key=jax.random.key(p.seed)), "tune")
        fit = clock(lambda: rk.ridge(tuned.kernel, p.x, p.y, tuned.reg), "ridge")
        return {"answer": fit.predict(p.x_test), "reg": tuned.reg} | status(fit)


CASES = [
    Likelihood("likelihood/elevators", dtype="float64"),
    Validation("validation/elevators", dtype="float64"),
    ValidationCG("validation/kin40k", skip=("tinygp",)),
    Path("path/kin40k", dtype="float64"),
    *(Tune(f"tune/{name}", name) for name in PUBLISHED),
]
