"""Ridge regression: exact, on centres, and made small by projection."""

from dataclasses import dataclass

from bench.data import SHAPES
from bench.harness import Case, contender, our_contender
from bench.lazy import jax, rk
from bench.reference import SAMPLE, evaluate, gamma, rmse, solve_ridge, status

SETTINGS = {
    "kin40k": {"lengthscale": 1.7, "reg": 0.01},
    "protein": {"lengthscale": 0.7, "reg": 0.1},
    "pol": {"lengthscale": 2.0, "reg": 0.1},
}


def regression(data, name, n_train, n_test=1000):
    return data.split(name, n_train, n_test) | SETTINGS[name]


def kernel_ridge(p):
    from sklearn.kernel_ridge import KernelRidge

    return KernelRidge(alpha=p.reg, kernel="rbf", gamma=gamma(p.lengthscale)).fit(p.x, p.y)


@dataclass
class Ridge(Case):
    """An exact fit. With no `n` it takes every row, and predicts on training rows."""

    dataset: str
    n: int | None = None
    cholesky: bool = False

    def inputs(self, data):
        if self.n:
            return regression(data, self.dataset, self.n)
        p = regression(data, self.dataset, SHAPES[self.dataset].rows, 0)
        return p | {"x_test": p["x"][:1000], "y_test": p["y"][:1000]}

    def score(self, p, result):
        alpha = result["coefficients"]
        fitted = evaluate(p.x[:SAMPLE], p.x, alpha, p.lengthscale)
        return {
            "test RMSE" if self.n else "training RMSE": rmse(result["answer"], p.y_test),
            "residual": rmse(fitted + p.reg * alpha[:SAMPLE], p.y[:SAMPLE]),
        }

    @our_contender
    def ours(self, p, clock):
        kernel, solver = rk.RBF(p.lengthscale), rk.Cholesky() if self.cholesky else None
        fit = clock(lambda: rk.ridge(kernel, p.x, p.y, p.reg, solver=solver))
        return status(fit) | {
            "answer": fit.predict(p.x_test),
            "coefficients": fit.function.coefficients,
            "full matrices": self.matrices(p, clock),
        }

    @contender("sklearn.kernel_ridge")
    def sklearn(self, p, clock):
        model = clock(lambda: kernel_ridge(p))
        return {
            "answer": model.predict(p.x_test),
            "coefficients": model.dual_coef_,
            "full matrices": self.matrices(p, clock),
        }

    def matrices(self, p, clock):
        """The memory that the fit added to the process, in n × n matrices."""
        return (clock.stages[""].peak - clock.baseline) / (len(p.x) ** 2 * p.x.dtype.itemsize)


class SmallRidge(Case):
    """An eager fit with a prediction, at a size where overhead is all."""

    def inputs(self, data):
        return regression(data, "kin40k", 200, 200)

    def oracle(self, p):
        return evaluate(p.x_test, p.x, solve_ridge(p.x, p.y, p.lengthscale, p.reg), p.lengthscale)

    @our_contender
    def ours(self, p, clock):
        answer = clock(lambda: rk.ridge(rk.RBF(p.lengthscale), p.x, p.y, p.reg).predict(p.x_test))
        return {"answer": answer}

    @contender("sklearn.kernel_ridge")
    def sklearn(self, p, clock):
        return {"answer": clock(lambda: kernel_ridge(p).predict(p.x_test))}


@dataclass
class Centers(Case):
    """Ridge on 4000 uniformly drawn centres, the same for every contender."""

    dataset: str
    n: int

    def inputs(self, data):
        p = data.split(self.dataset, self.n, 20_000)
        centers = p["x"][: data.size(4000)]
        return p | {"centers": centers, "lengthscale": 2.0, "reg": 1e-7 * len(p["x"])}

    def score(self, p, result):
        return {"test RMSE": rmse(result["answer"], p.y_test)}

    @our_contender
    def ours(self, p, clock):
        kernel = rk.RBF(p.lengthscale)
        fit = clock(lambda: rk.ridge(kernel, p.x, p.y, p.reg, centers=p.centers))
        return {"answer": fit.predict(p.x_test)} | status(fit)

    @contender("sklearn.kernel_approximation", "sklearn.linear_model")
    def nystroem(self, p, clock):
        from sklearn import kernel_approximation, linear_model

        features = kernel_approximation.Nystroem(
            gamma=gamma(p.lengthscale), n_components=len(p.centers), random_state=p.seed
        )
        model = linear_model.Ridge(p.reg, fit_intercept=False, copy_X=False)
        clock(lambda: model.fit(features.fit(p.centers).transform(p.x), p.y))
        return {"answer": model.predict(features.transform(p.x_test))}

    @contender("torch", "falkon")
    def falkon(self, p, clock):
        return self.time_falkon(p, clock, never_store_kernel=True)

    @contender("torch", "falkon")
    def falkon_stored(self, p, clock):
        """Falkon told to keep the whole n × m matrix, which by default it does only for large d."""
        return self.time_falkon(p, clock, store_kernel_d_threshold=1)

    def time_falkon(self, p, clock, **settings):
        import falkon

        gpu = p.x.is_cuda
        options = falkon.FalkonOptions(
            use_cpu=not gpu, keops_active="auto" if gpu else "no", **settings
        )
        x, y = p.x.cpu(), p.y.cpu()[:, None]  # Falkon streams its rows from the host.
        model = falkon.Falkon(
            falkon.kernels.GaussianKernel(p.lengthscale, options),
            penalty=p.reg / len(x),
            M=len(p.centers),
            center_selection=falkon.center_selection.FixedSelector(p.centers.cpu()),
            options=options,
        )
        clock(lambda: model.fit(x, y))
        return {"answer": model.predict(p.x_test.cpu())[:, 0]}


class Project(Case):
    """A fit on protein, all but the test rows, shrunk to 2000 selected centres."""

    def inputs(self, data):
        return regression(data, "protein", 43_730, 2000) | {"m": data.size(2000)}

    def score(self, p, result):
        return {f"test RMSE {when}": rmse(result[when], p.y_test) for when in ("before", "after")}

    @our_contender
    def ours(self, p, clock):
        kernel, key = rk.RBF(p.lengthscale), jax.random.key(p.seed)
        f = rk.ridge(kernel, p.x, p.y, p.reg).function
        centers = clock(lambda: rk.select_centers(kernel, p.x, p.m, key=key), "select")
        small = clock(lambda: rk.project(f, centers), "project")
        return {
            "before": clock(lambda: f(p.x_test), "predict before"),
            "after": clock(lambda: small(p.x_test), "predict after"),
        }


TYPES = ("float32", "float64")
ALONE = ("nystroem", "falkon", "falkon_stored")
CASES = [
    Ridge("cholesky/n14000", "kin40k", 14_000, cholesky=True, dtype="float64"),
    # From here on, KernelRidge's one LAPACK call kills the process.
    *(
        Ridge(f"cholesky/n{n}", "kin40k", n, cholesky=True, dtype="float64", skip=("sklearn",))
        for n in (16_000, 24_000)
    ),
    SmallRidge("ridge/n200", dtype="float64"),
    *(Ridge(f"ridge/{name}/{t}", name, 14_000, dtype=t) for name in SETTINGS for t in TYPES),
    Ridge("ridge/protein/all", "protein", skip=("sklearn",)),
    *(Centers(f"centers/nycflights/{t}", "nycflights", 253_853, dtype=t) for t in TYPES),
    Centers("centers/generated/250k", "generated", 250_000, skip=ALONE),
    Centers("centers/generated/2500k", "generated", 2_500_000, skip=ALONE),
    Project("project/protein"),
]
