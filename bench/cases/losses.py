"""Losses other than the square: hinge, ε-insensitive, logistic and softmax."""

from dataclasses import dataclass

import numpy as np

from bench.data import with_signs
from bench.harness import Case, contender, our_contender
from bench.lazy import jax, optax, rk
from bench.reference import accuracy, evaluate, rmse, status

CACHE_MB = 8000  # For the peers' kernel columns.


def expansion(fit):
    f = fit.function
    return {"centers": f.centers, "coefficients": f.coefficients, "intercept": fit.intercept}


def objective(p, result, loss, reg):
    """Σ loss(f(xᵢ) + b, yᵢ) + (reg / 2) ‖f‖², from the expansion that a contender returned."""
    centers, alpha = result["centers"], result["coefficients"]
    values = evaluate(p.x, centers, alpha, p.lengthscale) + result.get("intercept", 0)
    squared_norm = alpha @ evaluate(centers, centers, alpha, p.lengthscale)
    return loss(values, p.y).sum() + reg / 2 * squared_norm


@dataclass
class SupportVectors(Case):
    """What classification and regression share. The objective is ½‖f‖² + C Σ loss."""

    dataset: str
    n: int
    gamma: float
    C: float

    def inputs(self, data):
        return data.split(self.dataset, self.n, 10_000) | {"lengthscale": (2 * self.gamma) ** -0.5}

    def score(self, p, result):
        return self.quality(result["values"], p.y_test) | {
            "objective": self.C * objective(p, result, self.loss, 1 / self.C),
            "support vectors": np.count_nonzero(result["coefficients"]),
        }

    @our_contender
    def ours(self, p, clock):
        result = self.time_ours(p, clock, intercept=True)
        return result | {"answer": result["values"]}

    @our_contender
    def ours_no_intercept(self, p, clock):
        return self.time_ours(p, clock, intercept=False)

    def time_ours(self, p, clock, intercept):
        kernel, verb = rk.RBF(p.lengthscale), getattr(rk, self.verb)
        fit = clock(lambda: verb(kernel, p.x, p.y, self.C, intercept=intercept), "fit")
        values = clock(lambda: fit.predict(p.x_test), "predict")
        return {"values": values} | expansion(fit) | status(fit)

    @contender("sklearn.svm")
    def libsvm(self, p, clock):
        from sklearn import svm

        return self.time_peer(p, clock, svm)

    @contender("sklearnex.svm")
    def intelex(self, p, clock):
        from sklearnex import svm

        return self.time_peer(p, clock, svm)

    def time_peer(self, p, clock, module):
        model = getattr(module, self.estimator)(C=self.C, gamma=self.gamma, cache_size=CACHE_MB)
        clock(lambda: model.fit(p.x, p.y), "fit")
        values = clock(lambda: getattr(model, self.evaluation)(p.x_test), "predict")
        return {
            "answer": values,
            "values": values,
            "centers": model.support_vectors_,
            "coefficients": model.dual_coef_.ravel(),
            "intercept": model.intercept_.item(),
        }


@dataclass
class SVM(SupportVectors):
    positive: tuple[int, ...] = (1,)
    verb, estimator, evaluation = "svm", "SVC", "decision_function"

    def inputs(self, data):
        return with_signs(super().inputs(data), self.positive)

    def loss(self, values, y):
        return np.maximum(0, 1 - y * values)

    def quality(self, values, y):
        return {"accuracy": accuracy(values, y)}


class SVR(SupportVectors):
    verb, estimator, evaluation = "svr", "SVR", "predict"

    def loss(self, values, y):
        return np.maximum(0, np.abs(values - y) - 0.1)  # Every contender's default ε.

    def quality(self, values, y):
        return {"test RMSE": rmse(values, y)}


class Logistic(Case):
    gamma, reg = 0.1, 0.1

    def inputs(self, data):
        p = with_signs(data.split("magic", 14_000, 5000), (1,))
        return p | {"lengthscale": (2 * self.gamma) ** -0.5}

    def score(self, p, result):
        return {
            "accuracy": accuracy(result["answer"], p.y_test),
            "objective": objective(p, result, lambda f, y: np.logaddexp(0, -y * f), self.reg),
        }

    @our_contender
    def ours(self, p, clock):
        def loss(prediction, target):
            return jax.nn.softplus(-target * prediction)

        kernel = rk.RBF(p.lengthscale)
        fit = clock(lambda: rk.fit(kernel, p.x, p.y, loss, self.reg))
        return {"answer": fit.predict(p.x_test)} | expansion(fit) | status(fit)

    @contender("sklearn.linear_model", "sklearn.metrics.pairwise")
    def sklearn(self, p, clock):
        """With K = L Lᵀ, a linear model on the rows of L. Only float64 can factor this K."""
        from scipy.linalg import cholesky, solve_triangular
        from sklearn.linear_model import LogisticRegression
        from sklearn.metrics.pairwise import rbf_kernel

        # The default `tol` of 1e-4 leaves the objective more than 1e-4 above its minimum.
        model = LogisticRegression(C=1 / self.reg, fit_intercept=False, tol=1e-5, max_iter=10_000)
        x = p.x.astype(float)

        def run():
            gram = rbf_kernel(x, gamma=self.gamma)
            gram[np.diag_indices(len(x))] += 1e-8
            lower = cholesky(gram.T, overwrite_a=True, check_finite=False).T
            weights = model.fit(lower.astype(self.dtype, copy=False), p.y).coef_[0]
            return solve_triangular(lower.T, weights, check_finite=False)

        alpha = clock(run)
        return {
            "answer": evaluate(p.x_test.astype(float), x, alpha, p.lengthscale),
            "centers": x,
            "coefficients": alpha,
            "steps": model.n_iter_.item(),
        }


class Softmax(Case):
    def inputs(self, data):
        p = data.split("covtype", 500_000, 50_000)
        return p | {"centers": p["x"][: data.size(4000)], "reg": 1e-6 * len(p["x"])}

    def score(self, p, result):
        return {"accuracy": accuracy(result["answer"], p.y_test)}

    @our_contender
    def ours(self, p, clock):
        kernel, loss = rk.RBF(2.0), optax.softmax_cross_entropy_with_integer_labels
        fit = clock(lambda: rk.fit(kernel, p.x, p.y, loss, p.reg, outputs=7, centers=p.centers))
        return {"answer": fit.predict(p.x_test), "objective": fit.objective} | status(fit)


CASES = [
    SVM("svm/n200", "magic", 200, gamma=0.1, C=10.0, skip=("ours_no_intercept",), brief=True),
    SVM("svm/a9a", "a9a", 32_561, gamma=0.05, C=1.0),
    SVM("svm/ijcnn1", "ijcnn1", 49_990, gamma=2.0, C=32.0),
    SVM("svm/magic", "magic", 14_000, gamma=0.1, C=10.0),
    SVM("svm/covtype", "covtype", 50_000, gamma=0.3, C=10.0, skip=("libsvm",)),
    SVM("svm/fashion_mnist", "fashion_mnist", 20_000, gamma=0.02, C=10.0, positive=(0, 2, 4, 6)),
    SVR("svr/protein", "protein", 20_000, gamma=1.0, C=1.0),
    *(Logistic(f"logistic/magic/{t}", dtype=t) for t in ("float32", "float64")),
    Softmax("softmax/covtype", once=True),
]
