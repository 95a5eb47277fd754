"""Runs one drawn problem, and holds the result against float64 NumPy."""

import enum
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrkhs as rk
from tests.fitting import risk_oracle
from tests.helpers import PREDICTION_TOLERANCE
from tests.sweep.draws import Draw

# The conditioning at about which a float type runs out. The hinge feels rounding in the first
# order, and its pair steps slow down as C grows, so it has float32's limit in both types.
LIMIT = {"float32": 1e-5, "float64": 1e-8}


class Verdict(enum.Enum):
    RIGHT = "right"
    HONEST = "ill-conditioned, and reported as not converged"
    MARGINAL = "within a factor of 10 of ill-conditioned, and reported as not converged"
    UNDECIDED = "beyond the oracle's own precision"
    WRONG = "wrong, yet reported as converged"
    GAVE_UP = "well-conditioned, yet not converged"


FAULTS = Verdict.WRONG, Verdict.GAVE_UP


def verdict(draw, converged, excess, limit=None):
    """`excess` is the error over what is promised."""
    if converged:
        return Verdict.RIGHT if excess <= 1 else Verdict.WRONG, excess
    ease = draw.conditioning / (limit or LIMIT[draw.setup.dtype])
    return (
        Verdict.HONEST if ease < 1 else Verdict.MARGINAL if ease < 10 else Verdict.GAVE_UP,
        excess,
    )


def minimiser(loss, gram, cross, y, weights, reg, intercept, outputs):
    """Predictions through `cross`, by Newton's method on the coefficients; or None."""
    n, k, weights, reg = len(y), outputs, weights.astype(float), float(reg)
    eye, y = np.eye(k), y.astype(float)
    alpha, b = np.zeros((n, k)), np.zeros(k)

    def objective(alpha, b):
        values = gram @ alpha
        return weights @ loss(values + b, y)[0] + reg * np.sum(alpha * values) / 2

    for _ in range(200):
        _, slopes, bends = loss(gram @ alpha + b, y)
        bends = bends * (weights / reg)[:, None, None]
        system = np.einsum("iab,ij->iajb", bends, gram).reshape(n * k, -1)
        system[np.diag_indices(n * k)] += 1
        rhs = (alpha + (weights / reg)[:, None] * slopes).ravel()
        if intercept:  # The corner stands in for curvature where there is none, as in a softmax.
            corner = -1e-9 * np.mean(weights / reg) * eye
            system = np.block([[system, bends.reshape(-1, k)], [np.tile(eye, n), corner]])
            rhs = np.append(rhs, alpha.sum(axis=0))
        step = np.append(np.linalg.solve(system, -rhs), np.zeros(k))
        way, rise = step[: n * k].reshape(n, k), step[n * k :][:k]
        rise = rise - rise.mean() * (k > 1)
        predictions, change = cross @ alpha + b, cross @ way + rise
        if np.abs(change).max() <= 3e-8 * predictions.std(0).min() + 1e-15 * np.abs(b).max():
            return predictions + change
        t, now = 1.0, objective(alpha, b)
        while not objective(alpha + t * way, b + t * rise) <= now + 1e-9 * abs(now):
            t /= 2
        alpha, b = alpha + t * way, b + t * rise
    return None


def restricted(draw, centers, cutoff=0.0, rough=False):
    """The kernel of the centres' span, among the rows and from all the points.

    A `rough` one shows what float64 leaves open: it rounds otherwise, and where some directions of
    the span are lost it gives up one more.
    """
    centers = np.unique(centers, axis=0)
    roots = np.sqrt(np.diag(among := draw.oracle(centers, centers)))
    values, vectors = np.linalg.eigh(
        among / np.outer(roots, roots) + rough * 4e-15 * np.eye(len(roots))
    )
    kept = values > max(cutoff, 1e-14) * values[-1]
    kept[np.argmax(kept)] = not rough or kept.all() or kept.sum() == 1
    basis = vectors[:, kept] / np.sqrt(values[kept]) / roots[:, None]
    rows, queries = (draw.oracle(x, centers) @ basis for x in (draw.x, draw.points))
    return rows @ rows.T, queries @ rows.T


def smooth(draw, name, solver=None, on_centers=False):
    setup, outputs, scale, hardship = draw.setup, 1, 0.0, 1.0
    centers = draw.x[: max(min(setup.n // 8, 100), 1)] if on_centers else None
    options = dict(solver=solver, centers=centers, weights=draw.weights, intercept=setup.intercept)
    if name == "squared":
        (y, _), loss = draw.targets(), None
        scale = np.abs(y).max()
    elif name == "huber":
        y, loss = draw.rounded(3 * draw.signal[:, 0]), optax.huber_loss
    elif name == "logistic":
        y, loss = draw.classes(), optax.sigmoid_binary_cross_entropy
    elif name == "poisson":
        y = draw.rounded(draw.rng.poisson(np.exp(draw.signal[:, 0])) + (np.arange(setup.n) == 0))
        loss, hardship = (lambda f, y: jnp.exp(f) - y * f), y.max()
    else:
        y, loss = draw.signal.argmax(1), optax.softmax_cross_entropy_with_integer_labels
        y[:2], options["outputs"], outputs = (0, 1), 3, 3
        y[2 + np.argmax(draw.weights[2:])] = 2
    verb = rk.ridge if loss is None else partial(rk.fit, loss=loss)
    try:
        solution = verb(draw.kernel, draw.x, y, reg=draw.reg, **options)
    except ValueError as error:
        assert "Raise reg" in str(error)
        return verdict(draw, False, np.inf)
    actual = np.asarray(solution.predict(draw.points), float).reshape(-1, outputs)

    def exact(gram, cross):
        given = y, draw.weights, draw.reg, setup.intercept, outputs
        return minimiser(getattr(risk_oracle, name), gram, cross, *given)

    def excess(found, expected):
        rounding = 8 * np.finfo(setup.dtype).eps * max(np.abs(expected).max(), scale)
        allowed = PREDICTION_TOLERANCE[setup.dtype] * expected.std(axis=0) + rounding
        squares = np.split((found - expected) ** 2, [setup.n])  # On the rows, and off them.
        return np.max(np.sqrt([part.mean(axis=0) for part in squares]) / (allowed + 1e-30))

    if on_centers:
        expected, other = (exact(*restricted(draw, centers, rough=r)) for r in (False, True))
    else:
        expected = other = exact(draw.gram, draw.oracle(draw.points, draw.x))
    if expected is None or other is None or excess(other, expected) > 0.3:
        return Verdict.UNDECIDED, np.nan
    limit = hardship * LIMIT[setup.dtype]
    if on_centers and not solution.converged:  # The centres' own matrix has a conditioning too.
        coarse = exact(*restricted(draw, centers, LIMIT[setup.dtype]))
        limit = np.inf if coarse is None or excess(coarse, expected) > 1 else limit
    return verdict(draw, solution.converged, excess(actual, expected), limit)


def support_vectors(draw, regression):
    """Any feasible α bounds J* from below, so the result carries its own proof."""
    if regression:
        y, size = draw.targets()
        width = draw.rounded(size * draw.rng.choice([0, 0.1, 1]))
        verb, numbers = rk.svr, (draw.rounded(size / draw.reg), width)
    else:
        y, width, verb, numbers = 2 * draw.classes() - 1, 0.0, rk.svm, (1 / draw.reg,)
    solution = _traced(verb, draw.kernel, draw.x, y, numbers, draw.weights, draw.setup.intercept)
    alpha, b = np.asarray(solution.function.coefficients, float), float(solution.intercept)
    bounds, y, width = float(numbers[0]) * draw.weights.astype(float), y.astype(float), float(width)
    values = draw.gram @ alpha
    losses = np.abs(values + b - y) - width if regression else 1 - y * (values + b)
    objective = alpha @ values / 2 + bounds @ np.maximum(losses, 0)
    alpha = np.clip(alpha, -bounds * (regression | (y < 0)), bounds * (regression | (y > 0)))
    if draw.setup.intercept and alpha.sum():
        heavy = alpha * (np.sign(alpha) == np.sign(alpha.sum()))
        alpha -= heavy * alpha.sum() / heavy.sum()
    bound = y @ alpha - width * np.abs(alpha).sum() - alpha @ draw.gram @ alpha / 2
    excess = (objective - bound) / (1e-4 * objective + 1e-300)
    # The rows on a corner pay C for each rounding of their prediction.
    rounding = np.finfo(draw.setup.dtype).eps * (
        np.abs(y).max() + np.abs(alpha * np.diag(draw.gram)).max()
    )
    blurred = (
        rounding * bounds[(alpha != 0) & (np.abs(alpha) < 0.999 * bounds)].sum() > 1e-4 * objective
    )
    return verdict(
        draw, solution.converged, excess, np.inf if blurred and regression else LIMIT["float32"]
    )


@jax.jit(static_argnums=(0, 6))
def _traced(verb, kernel, x, y, numbers, weights, intercept):
    """Under `jit` all the rows stay, in their order."""
    return verb(kernel, x, y, *numbers, weights=weights, intercept=intercept)


def values(draw):
    """`gram`, and `matvec` with a vector that does not cancel."""
    roots, accuracy = np.sqrt(np.diag(draw.gram)), {"float32": 1e-4, "float64": 1e-10}
    allowed = accuracy[draw.setup.dtype] * np.outer(roots, roots)
    error = np.abs(np.asarray(rk.gram(draw.kernel, draw.x)) - draw.gram) / allowed
    product = np.asarray(rk.matvec(draw.kernel, draw.x, draw.x, draw.weights))
    off = np.abs(product - draw.gram @ draw.weights) / (allowed @ draw.weights)
    return verdict(draw, True, np.max([error.max(), off.max()]))


def leave_one_out(draw):
    (y, _), weights = draw.targets(), draw.weights + draw.weights.max() * (draw.weights == 0)
    inverse = np.linalg.inv(draw.gram + np.diag(float(draw.reg) / weights.astype(float)))
    expected = inverse @ y / np.diag(inverse)
    actual = np.asarray(rk.loo_residuals(draw.kernel, draw.x, y, draw.reg, weights=weights))
    allowed = PREDICTION_TOLERANCE[draw.setup.dtype] * np.linalg.norm(y.astype(float))
    return verdict(draw, True, np.linalg.norm(actual - expected) / allowed)


VERBS = {
    "values": values,
    "loo": leave_one_out,
    "ridge": partial(smooth, name="squared"),
    "cholesky": partial(smooth, name="squared", solver=rk.Cholesky()),
    "cg": partial(smooth, name="squared", solver=rk.CG()),
    "descent": partial(smooth, name="squared", solver=rk.Descent()),
    "batches": partial(smooth, name="squared", solver=rk.Descent(batch_size=32)),
    "centers": partial(smooth, name="squared", on_centers=True),
    "huber": partial(smooth, name="huber"),
    "logistic": partial(smooth, name="logistic"),
    "poisson": partial(smooth, name="poisson"),
    "softmax": partial(smooth, name="softmax"),
    "logistic_descent": partial(smooth, name="logistic", solver=rk.Descent()),
    "logistic_centers": partial(smooth, name="logistic", on_centers=True),
    "huber_descent": partial(smooth, name="huber", solver=rk.Descent()),
    "softmax_centers": partial(smooth, name="softmax", on_centers=True),
    "svm": partial(support_vectors, regression=False),
    "svr": partial(support_vectors, regression=True),
}


def judge(setup, seed):
    """The verdict on one case, and a line that describes it."""
    with jax.enable_x64(setup.dtype == "float64"), warnings.catch_warnings():
        warnings.simplefilter("ignore", rk.ConvergenceWarning)
        draw = Draw(setup, seed)
        with np.errstate(over="ignore", invalid="ignore"):
            found, excess = VERBS[setup.verb](draw)
    return found, f"{draw.description}; {excess:.2g} of the allowed error: {found.value}"
