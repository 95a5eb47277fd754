"""Programs that differentiate through a fit, on jaxrkhs and on plain `jax.numpy`."""

import numpy as np

from bench.cases.ridge import regression
from bench.harness import Case, contender, our_contender
from bench.lazy import eqx, jax, jnp, optax, rk
from bench.reference import accuracy, dense_ridge, rmse


def our_ridge(lengthscale, x, y, reg, z, features=None):
    kernel = rk.RBF(lengthscale) if features is None else rk.Mapped(rk.RBF(lengthscale), features)
    return rk.ridge(kernel, x, y, reg).predict(z)


def plain_ridge(lengthscale, x, y, reg, z, features=None):
    if features is not None:
        x, z = jax.vmap(features)(x), jax.vmap(features)(z)
    return dense_ridge(lengthscale, x, y, reg, z)


def batches(data, n, steps, size):
    rng = np.random.default_rng(data.seed)
    rows = [rng.choice(n, data.size(size), replace=False) for _ in range(data.size(steps))]
    return np.stack(rows)


def train(clock, loss, model, p, rate):
    """Times Adam on `loss(model, x, y)` over the rows in `p.batches`, and gives the model."""
    optimizer = optax.adam(rate)

    @eqx.filter_jit
    def update(model, state, x, y, rows):
        updates, state = optimizer.update(eqx.filter_grad(loss)(model, x[rows], y[rows]), state)
        return eqx.apply_updates(model, updates), state

    def run():
        trained, state = model, optimizer.init(eqx.filter(model, eqx.is_array))
        for rows in p.batches:
            trained, state = update(trained, state, p.x, p.y, rows)
        return trained

    return clock(run)


class Use(Case):
    """A subclass writes `run` once, for either of the two ridge functions."""

    @our_contender
    def ours(self, p, clock):
        return self.run(p, clock, our_ridge)

    @contender("jax", "equinox", "optax")
    def jax_numpy(self, p, clock):
        return self.run(p, clock, plain_ridge)


class DeepKernel(Use):
    """An MLP under an RBF kernel learns to predict half of each batch from the other half."""

    def inputs(self, data):
        p = regression(data, "kin40k", 36_000, 4000)
        return p | {"batches": batches(data, len(p["x"]), 300, 2048), "m": data.size(8000)}

    def score(self, p, result):
        return {f"test RMSE {when}": rmse(result[when], p.y_test) for when in ("before", "after")}

    def run(self, p, clock, ridge):
        def loss(network, x, y):
            (x, z), (y, target) = jnp.array_split(x, 2), jnp.array_split(y, 2)
            return jnp.mean((ridge(1.0, x, y, 0.1, z, network) - target) ** 2)

        def predict(network):
            return ridge(1.0, p.x[: p.m], p.y[: p.m], 0.1, p.x_test, network)

        start = eqx.nn.MLP(8, 8, 128, 2, jax.nn.gelu, key=jax.random.key(p.seed))
        return {"after": predict(train(clock, loss, start, p, 1e-2)), "before": predict(start)}


class FewShot(Use):
    """256 tasks of 10 classes, with 5 examples and 5 queries each, and the gradient over them."""

    def inputs(self, data):
        p, rng = data.split("fashion_mnist", 20_000, 0), np.random.default_rng(data.seed)
        classes = [np.flatnonzero(p["y"] == label) for label in np.unique(p["y"])]
        rows = np.concatenate([rng.choice(c, (2, data.size(256), 5)) for c in classes], axis=2)
        labels = np.repeat(np.arange(len(classes)), 5)
        x, z = p["x"][rows]
        return {"x": x, "z": z, "labels": labels, "y": np.eye(len(classes))[labels]}

    def score(self, p, result):
        return {"accuracy": np.mean([accuracy(task, p.labels) for task in result["answer"]])}

    def run(self, p, clock, ridge):
        def loss(lengthscale, x, z):
            scores = jax.vmap(lambda x, z: ridge(lengthscale, x, p.y, 0.1, z))(x, z)
            return jnp.mean((scores - p.y) ** 2), scores

        gradient = jax.jit(jax.grad(loss, has_aux=True))
        slope, scores = clock(lambda: gradient(8.0, p.x, p.z))
        return {"answer": scores, "in the lengthscale": slope}


class Distillation(Use):
    """100 training images and their targets, learned so that a fit on them predicts the rest."""

    def inputs(self, data):
        p = data.split("fashion_mnist", 20_000, 10_000)
        return p | {"y": np.eye(10)[p["y"]], "batches": batches(data, len(p["x"]), 500, 1000)}

    def score(self, p, result):
        return {f"accuracy {key}": accuracy(result[key], p.y_test) for key in ("before", "after")}

    def run(self, p, clock, ridge):
        def predict(support, z):
            return ridge(8.0, *support, 0.01, z)

        def loss(support, x, y):
            return jnp.mean((predict(support, x) - y) ** 2)

        start = (p.x[:100], p.y[:100])
        learned = train(clock, loss, start, p, 1e-2)
        return {"before": predict(start, p.x_test), "after": predict(learned, p.x_test)}


CASES = [
    DeepKernel("uses/deep_kernel"),
    FewShot("uses/few_shot"),
    Distillation("uses/distillation"),
]
