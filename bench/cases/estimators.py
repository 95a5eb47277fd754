"""The scikit-learn estimators, as their users run them: once, so compilation counts."""

from dataclasses import dataclass

import numpy as np

from bench.harness import Case, contender
from bench.lazy import jax, rk
from bench.reference import rmse

CACHE_MB = 8000  # For the peers' kernel columns.


class Classifier(Case):
    """A subclass writes `run` once, for any `SVC`. All get NumPy arrays."""

    def score(self, p, result):
        return {"accuracy": np.mean(result["labels"] == p.y_test)}

    @contender("jaxrkhs.estimators", compiles=True)
    def ours(self, p, clock):
        return self.run(p, clock, rk.estimators.SVC())

    @contender("sklearn.svm")
    def libsvm(self, p, clock):
        from sklearn.svm import SVC

        return self.run(p, clock, SVC(cache_size=CACHE_MB))

    @contender("sklearnex.svm")
    def intelex(self, p, clock):
        from sklearnex.svm import SVC

        return self.run(p, clock, SVC(cache_size=CACHE_MB))


class GridSearch(Classifier):
    """5 folds of 20 settings, and the refit of the best."""

    grid = {"C": [0.1, 1.0, 10.0, 100.0], "gamma": [0.01, 0.03, 0.1, 0.3, 1.0]}

    def inputs(self, data):
        return data.split("magic", 14_000, 5000)

    def run(self, p, clock, model):
        from sklearn.model_selection import GridSearchCV

        search = GridSearchCV(model, self.grid, cv=5)
        clock(lambda: search.fit(p.x, p.y), repeat=False)
        scores = search.cv_results_["mean_test_score"]
        return {"answer": scores, "labels": search.predict(p.x_test)} | search.best_params_


class ManyClasses(Classifier):
    """45 pairs of classes."""

    def inputs(self, data):
        return data.split("fashion_mnist", 20_000, 10_000)

    def run(self, p, clock, model):
        model.set_params(C=10.0, gamma=0.02)
        labels = clock(lambda: model.fit(p.x, p.y).predict(p.x_test), repeat=False)
        return {"labels": labels, "support vectors": len(model.support_)}


@dataclass
class Overhead(Case):
    """An estimator against the verb that it calls, from NumPy arrays to predictions."""

    verb: str
    n: int

    def inputs(self, data):
        return data.split("protein", self.n, 10_000)

    def score(self, p, result):
        return {"test RMSE": rmse(result["answer"], p.y_test)}

    @contender("jaxrkhs.estimators", compiles=True)
    def ours(self, p, clock):
        kind = rk.estimators.KernelRidge if self.verb == "ridge" else rk.estimators.SVR
        model = kind(kernel="rbf", gamma=0.5)
        return {"answer": clock(lambda: model.fit(p.x, p.y).predict(p.x_test))}

    @contender("jaxrkhs", compiles=True)
    def core(self, p, clock):
        def run():
            verb = getattr(rk, self.verb)
            fit = verb(rk.RBF(1.0), p.x, p.y, 1.0, intercept=self.verb == "svr")
            return jax.device_get(fit.predict(p.x_test))

        return {"answer": clock(run)}


CASES = [
    GridSearch("estimators/grid_search"),
    ManyClasses("estimators/many_classes"),
    Overhead("estimators/ridge/3000", "ridge", 3000),
    Overhead("estimators/ridge/20000", "ridge", 20_000),
    Overhead("estimators/svr", "svr", 20_000),
]
