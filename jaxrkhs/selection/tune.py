"""Choosing the kernel's parameters and `reg` by gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .. import checks
from ..fitting.request import Request
from ..iteration import iterate, select
from ..kernels import Kernel
from ..kernels.base import hold
from ..progress import interruptible
from ..tracing import Program, compiled, stage
from .criteria import require_rows_left
from .objective import Objective, Parameters, trainable

_STEPS = 200

# Adam's first step sizes. Over the default steps a logarithm can move by a factor of 1e8; but a
# period that moves by a few percent is lost, and so are the weights of a network.
_LOG_RATE, _PERIOD_RATE, _WEIGHT_RATE = 0.2, 0.002, 0.01
_MOMENTS = 0.8, 0.95  # Short memories, as the gradient changes by orders of magnitude.
_LEAST_SLOPE = 1e-12  # Adam's eps. A lengthscale that is far too long has a tiny, but true, slope.

# Far from the data's scale the criterion is flat, so a coarse search comes first. It scales these
# groups of parameters in turn, by powers of e up to the given one.
_AMPLITUDE = ("scale", "value", "reg"), 30.0
_SEARCH = (("lengthscale",), 14.0), (("reg",), 10.0)
_TRIALS = np.arange(1, 8) / 7  # Each way.
_LEAST_GAIN = 0.01  # That moves the start.


class Tuned(eqx.Module):
    """What `tune` found. It is a pytree.

    Attributes:
        kernel: the kernel, with its new parameters.
        reg: shaped as it was given.
        history: the criterion at the start and after each step. On batches it is a noisy estimate.
    """

    kernel: Kernel
    reg: Float[Array, "..."]
    history: Float[Array, " steps"]


def tune(
    kernel: Kernel,
    x: ArrayLike,
    y: ArrayLike,
    reg: ArrayLike,
    *,
    criterion: str = "loo",
    frozen: Callable[[Any], Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    key: Array | None = None,
    progress: bool = False,
) -> Tuned:
    """Improve `kernel` and `reg` for `ridge`, by gradient steps in log space.

    Up to 1000 rows each step takes them all, and the best step is returned. Beyond, it takes a few
    neighbourhoods of rows, so that its time hardly grows with n. The optimum is a local one.

    Args:
        reg: the start; a scalar, or one for each column of y. It is kept above a floor, below
            which `ridge` may not converge: at most 2e-7 of K's trace in float32, 1e-11 in float64.
        criterion: "loo" is the mean of the squared `loo_residuals`. It sees only the ratio of reg
            to the kernel's scale. "likelihood" is minus `log_marginal_likelihood`, for error bars:
            give the kernel a scale to learn, as in `1.0 * kernel`.
        frozen: picks what to hold still, as in `lambda k: k.period`; or a tuple of such parts. The
            matrix of a `Precomputed` never trains.
        optimizer: any from optax. By default, a coarse search for the right orders of magnitude,
            and then Adam with a falling step size.
        max_steps: how many steps to take; 200 by default.
        weights, intercept: as in `ridge`. The likelihood has no intercept: add a `Constant` kernel.
        key: seeds the batches.

    It works under `jit` and `vmap`. To a derivative its results are constants.
    Sharded inputs are gathered.

    >>> x = jnp.linspace(0, 1000, 40)
    >>> tuned = rk.tune(rk.RBF(1.0), x, jnp.sin(x / 100), 1.0)
    >>> bool(tuned.kernel.lengthscale > 100), bool(tuned.history[-1] < 1e-4 * tuned.history[0])
    (True, True)
    """
    if criterion not in ("loo", "likelihood"):
        raise ValueError(f'criterion must be "loo" or "likelihood", not {criterion!r}.')
    likelihood = criterion == "likelihood"
    if likelihood and intercept:
        raise ValueError("The likelihood has no intercept. Centre y, or add a Constant kernel.")
    request = Request.of(kernel, x, y, weights)
    require_rows_left(request, intercept)
    regs = request.scalar(reg, "reg", each=True)
    checks.nonnegative(regs, "reg")
    steps = _STEPS if max_steps is None else checks.count(max_steps, "max_steps")
    valid = _valid(request.problem(regs, intercept))

    kernel, columns = hold(kernel), request.y.reshape(len(request.y), -1)
    static = trainable(kernel, frozen), likelihood, bool(intercept)
    objective = Objective(kernel, request.x, columns, request.weights, *static)
    search, words = optimizer is None and steps > 0, checks.key(key)
    optimizer = optax.with_extra_args_support(_adam(steps) if optimizer is None else optimizer)
    # Feature maps and optimizers are Python that may capture values, so they are staged afresh.
    inputs = objective, regs, words, valid
    begin = stage(functools.partial(_begin, optimizer, steps, search), *inputs)
    shapes = jax.eval_shape(Program.__call__, begin, *inputs)
    step = stage(functools.partial(_step, optimizer), *shapes)
    end = stage(functools.partial(_end, np.shape(reg)), *shapes)
    label = "tune" if progress else None
    tuned = interruptible(lambda: _run(begin, step, end, inputs, label), progress)
    if checks.eager() and checks.known(tuned) and np.isnan(np.asarray(tuned.reg)).any():
        raise ValueError(
            "The criterion is not finite for this kernel and reg. Raise reg, or see whether the "
            "kernel passes check_kernel."
        )
    return tuned


_valid = compiled(lambda problem: problem.valid())


class _State(NamedTuple):
    parameters: Parameters
    optimizer: Any
    kept: Parameters  # The best so far; on batches, the last that had a value.
    error: Array  # The criterion there.
    values: Array
    before_search: Array | None
    key: Array
    steps: Array
    done: Array


@compiled(gather=True, static_argnums=4)
def _run(begin: Program, step: Program, end: Program, inputs: Any, label: str | None) -> Tuned:
    begin, step, end, inputs = lax.stop_gradient((begin, step, end, inputs))
    objective, state = begin(*inputs)
    last = iterate(lambda state: step(objective, state), state, len(state.values) - 1, label)
    return end(objective, last)


def _begin(
    optimizer: Any, steps: int, search: bool, objective: Objective, reg: Array, key: Array,
    valid: Array,
) -> tuple[Objective, _State]:  # fmt: skip
    keys = jax.random.split(checks.wrap_key(key), 3)
    objective = objective.shuffled(keys[0])
    start = objective.parameters(reg)
    start, before = _search(objective, start, keys[1]) if search else (start, None)
    values = jnp.full(steps + 1, jnp.nan, reg.dtype)
    return objective, _State(
        start, optimizer.init(start), start, values[0], values, before,
        jax.random.key_data(keys[2]), jnp.int32(-1), ~valid,
    )  # fmt: skip


def _step(optimizer: Any, objective: Objective, state: _State) -> _State:
    """Judge the parameters that `steps + 1` updates have made, and update them again."""
    parameters, index = state.parameters, state.steps + 1
    batch = objective.draw(parameters, jax.random.fold_in(checks.wrap_key(state.key), index))
    value, slope = objective.value_and_grad(parameters, batch)
    extras = {"value": value, "grad": slope, "value_fn": objective.value_fn(batch)}
    updates, advanced = optimizer.update(slope, state.optimizer, parameters, **extras)
    sound = jnp.isfinite(value) & jnp.isfinite(optax.tree.norm(slope))
    # A step into a breakdown is taken half back.
    retreat = jax.tree.map(lambda a, b: (a + b) / 2, parameters, state.kept)
    moved = optax.apply_updates(parameters, updates), advanced
    new, advanced = select(sound, moved, (retreat, state.optimizer))
    better = sound & (objective.batched | ~(value > jnp.nanmin(state.values)))
    found = parameters, objective.criterion(value)
    kept, error = select(better, found, (state.kept, state.error))
    values = state.values.at[index].set(jnp.where(sound, value, jnp.nan))
    done = index >= len(values) - 1
    return _State(new, advanced, kept, error, values, state.before_search, state.key, index, done)


def _end(shape: tuple[int, ...], objective: Objective, state: _State) -> Tuned:
    before = state.before_search
    values = state.values if before is None else state.values.at[0].set(before)
    kept = jax.tree.map(lambda a: jnp.where(jnp.isnan(state.error), jnp.nan, a), state.kept)
    kernel, reg = objective.natural(kept)
    return Tuned(kernel, reg.reshape(shape), objective.criterion(values))


def _by_name(function: Callable[[str | None], float], parameters: Parameters) -> Parameters:
    """`function` of each leaf's field name; of `None` where the leaf is not a logarithm."""

    def one(path: tuple[Any, ...], _: Array) -> float:
        names = [getattr(part, "name", None) for part in path]
        if names == ["reg"]:
            return function("reg")
        return function(names[-2] if names[-3:-2] == ["fields"] and names[-1] == "value" else None)

    return jax.tree.map_with_path(one, parameters)


def _adam(steps: int) -> optax.GradientTransformation:
    def scale(updates: Any, _: Any) -> Any:
        special = {"period": _PERIOD_RATE, None: _WEIGHT_RATE}
        rates = _by_name(lambda name: special.get(name, _LOG_RATE), updates)
        return jax.tree.map(jnp.multiply, updates, rates)

    schedule = optax.cosine_decay_schedule(1.0, max(steps, 1))
    return optax.chain(optax.adam(schedule, *_MOMENTS, _LEAST_SLOPE), optax.stateless(scale))


def _search(objective: Objective, start: Parameters, key: Array) -> tuple[Parameters, Array]:
    """The start, with each group of parameters at its best scale; and the value that it had."""
    groups = (_AMPLITUDE, *_SEARCH, _AMPLITUDE) if objective.likelihood else _SEARCH
    moves = [_by_name(lambda name, g=g: g[1] * (name in g[0]), start) for g in groups]
    batch, dtype = objective.draw(start, key), start.reg.dtype
    amounts = jnp.asarray(np.r_[0, np.c_[_TRIALS, -_TRIALS].ravel()], dtype)

    def line(parameters: Parameters, move: Parameters) -> tuple[Parameters, Array]:
        def at(amount: Array) -> Parameters:
            return jax.tree.map(lambda p, m: (p + amount * m).astype(p.dtype), parameters, move)

        values = lax.map(lambda amount: objective.value(at(amount), batch), amounts)
        # The shortest move that is about as good as any.
        return at(amounts[jnp.argmax(values <= jnp.nanmin(values) + _LEAST_GAIN)]), values[0]

    found, values = lax.scan(line, start, jax.tree.map(lambda *m: jnp.array(m, dtype), *moves))
    return found, values[0]
