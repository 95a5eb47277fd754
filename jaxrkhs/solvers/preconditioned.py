"""Preconditioned functional gradient descent, pass by pass, with a way back from a bad step."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from .. import checks
from ..iteration import iterate, like, select
from ..progress import pressed
from ..tracing import Device, deferred
from .descent import as_update
from .directions import Batch, Flattened, Whitened, table
from .optimizers import Momentum, Optimizer, Pace
from .problem import Outcome, Problem, Settings, share
from .quadratic import OnRows, model_of
from .risk import best_intercept, by_system, objectives, shortfall

MAX_PASSES = 4000
_BATCH = 2048  # Twice the rank that is flattened: more rows would not allow a longer step.
_SLACK = 0.5  # A pass has diverged if it gives back this share of all that was gained.
_PATIENCE = 10, 4  # The step is halved after 10 passes and a 4th of all so far with no gain.
_STRIKES = 3  # So many halvings that bring nothing have met rounding, or a corner.
_CLOSE = 1e-4  # The gradient's square, over that at 0, from which the steps need precise values.
_MARGIN = 2  # The steps go on until the estimated error is this many times inside the allowance.


@dataclasses.dataclass(frozen=True)
class Descent:
    """Functional gradient descent, f ← f − η P ∇J, where P flattens the top of K's spectrum.

    It finds the same minimiser as the other solvers. A step is one batch, and costs batch_size · n
    kernel values, or batch_size · m with m `centers`. Memory is n · rank, or n + m². As with `CG`,
    K is kept where its values are costly and it is small beside the memory.

    Args:
        optimizer: any optax optimizer, which is given η P ∇J with the automatic η; so
            `optax.sgd(1.0)` takes that step. By default, Nesterov's momentum. optax's L-BFGS and
            line searches use the wrong inner product, and are refused.
        batch_size: the most rows a step. By default 2048 where there are over 4096 rows and no
            `centers`, and otherwise all of them.

    A pass on which J shoots up is taken back, with half the step and a fresh optimizer state; the
    step is also halved when the gradient has long stopped shrinking. `tol=0` takes exactly
    `max_steps` steps and never warns. `init=`, from the same problem and solver, resumes exactly
    and takes up to `max_steps` more. `history` has J for each pass of this call, as its batches
    saw it, and then the final J.

    >>> x = jnp.linspace(0, 5, 50)
    >>> solver = rk.Descent(batch_size=10)
    >>> bool(rk.fit(rk.RBF(), x, jnp.sin(x), optax.huber_loss, 0.1, solver=solver).converged)
    True
    """

    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if self.optimizer is not None:
            as_update(self.optimizer)
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", checks.count(self.batch_size, "batch_size", 1))


def batches(problem: Problem, batch_size: int | None) -> int:
    """How many make a pass."""
    n = len(problem.y)
    automatic = _BATCH if problem.centers is None and n > 2 * _BATCH else n
    return -(-n // (batch_size or automatic))


class Plan(eqx.Module):
    """A `Descent`, as the compiled program takes it. A `fixed` run takes all its steps."""

    optimizer: Optimizer | None
    state: Any
    batches: int = eqx.field(static=True)
    entries: int = eqx.field(static=True)  # Of the history.
    fixed: bool = eqx.field(static=True)

    @classmethod
    def of(cls, optimizer: Any, state: Any, batches: int, max_steps: int, fixed: bool) -> "Plan":
        passes = max(max_steps // batches, MAX_PASSES) + 3
        return cls(optimizer, state, batches, 1 << passes.bit_length(), fixed)  # Few programs.


class _Run(NamedTuple):
    """All that the next step depends on. J and the gradient's size are relative to f = 0."""

    coefficients: Array  # With the intercept below them.
    optimizer: list[Array]
    table: list[Array]
    steps: Array
    key: Array
    signature: Array
    begun: Array  # The coefficients at the start of this pass,
    safe: Array  # and at the start of the best.
    objective: Array  # Summed over this pass so far, like the next two.
    size: Array
    stiffness: Array
    last_stiffness: Array
    damping: Array
    best: Array
    worst: Array
    smallest: Array
    waited: Array
    strikes: Array
    distance: Array  # The error over what is allowed, when the strikes were last pardoned.


class _Loop(NamedTuple):
    run: _Run
    history: Array
    passes: Array
    size: Array  # Of the gradient in the last pass,
    due: Array  # and where the error is next worth measuring.
    objective: Array
    converged: Array
    steps: Array
    error: Array
    done: Array


def _signature(problem: Problem, plan: Plan) -> Array:
    """Numbers that tell whether a saved run belongs to this problem."""

    def digest(leaf: Array) -> Array:
        flat = leaf.astype(float).ravel()
        return jnp.sum((jnp.abs(flat) + flat / 2) * (1 + jnp.arange(flat.size) * 0.618034 % 1))

    # The loss is code, and shows only in its values.
    probe = jnp.cos(jnp.arange(len(problem.y) * problem.outputs)).reshape(-1, problem.outputs)
    sampled = jnp.nan_to_num(problem.losses(probe), posinf=0)
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves((problem, plan.batches, sampled))]
    return jnp.stack([digest(leaf) for leaf in leaves]).astype(problem.kernel.dtype)


def _saved(plan: Plan, signature: Array) -> tuple[_Run | None, Array]:
    """The run that `init` left, and whether it was on this problem."""
    if isinstance(plan.state, dict) and plan.state.keys() == set(_Run._fields):
        run = _Run(**plan.state)
        if run.signature.shape == signature.shape:
            return run, jnp.allclose(run.signature, signature, rtol=1e-6, atol=0)
    return None, jnp.array(False)


def _review(run: _Run, optimizer: Any, least: Array) -> tuple[_Run, Array]:
    """At the end of a pass: keep it, or go back. Also gives its J, or else the best."""
    size, stiffness = run.size.max(), jnp.maximum(run.stiffness, least)
    rounding = jnp.sqrt(jnp.finfo(size.dtype).eps)
    ceiling = run.best + _SLACK * (run.worst - run.best) + rounding
    first = jnp.isinf(run.best)
    sound = jnp.isfinite(run.objective + size) & (first | (run.objective <= ceiling))
    gained = size < 0.99 * run.smallest
    waited = jnp.where(gained, 0, run.waited + 1)
    kept = run._replace(
        safe=jnp.where(run.objective <= run.best + rounding, run.begun, run.safe),
        best=jnp.minimum(run.best, run.objective),
        worst=jnp.maximum(run.worst, run.objective),
        last_stiffness=stiffness,
        # A step that was too long for a stiffening loss is now short for that reason.
        damping=jnp.minimum(run.damping * jnp.maximum(stiffness / run.last_stiffness, 1), 1),
        smallest=jnp.where(gained, size, run.smallest),
        strikes=jnp.where(size < run.smallest / 2, 0, run.strikes),
        waited=waited,
    )
    # Batches see J while it falls, so `best` can lie out of reach of a short pass from `safe`.
    stuck = ~first & jnp.all(run.begun == run.safe) & (run.objective <= run.worst + rounding)
    back = run._replace(
        coefficients=run.safe, optimizer=optimizer.init(run.safe), damping=run.damping / 2,
        table=[jnp.zeros_like(a) for a in run.table], best=jnp.where(stuck, ceiling, run.best),
    )  # fmt: skip
    shown, run = jnp.where(sound, run.objective, run.best), select(sound, kept, back)
    return run._replace(
        begun=run.coefficients, objective=0 * least, size=jnp.zeros_like(run.size), stiffness=least
    ), shown


@deferred(lambda problem, *_: problem.footprint)
def solve_descent(
    device: Device, problem: Problem, settings: Settings, plan: Plan
) -> tuple[Outcome, Array]:
    """The outcome, whose steps count those of a resumed run; and the steps taken now."""
    model, optimizer = model_of(device, problem, plan.batches), plan.optimizer or Momentum()
    n, dtype, wide = len(problem.y), problem.kernel.dtype, device.wide

    # The units come from f = 0, so that a resumed run has the same.
    origin, zeros = model.origin(), jnp.zeros((n, problem.outputs), wide)
    b = best_intercept(problem, zeros, origin.intercept, problem.is_shift_invariant())
    flat, present = zeros + b[None], problem.weights[:, None] > 0
    at_zero = objectives(problem, flat, zeros).sum()
    pull = jnp.where(present, problem.slopes(flat).astype(wide) ** 2 / problem.weights[:, None], 0)
    least = problem.stiffness(flat)
    unit, pull, least = (
        jnp.where((a > 0) & (a < jnp.inf), a, 1)
        for a in (jnp.abs(at_zero), by_system(problem, pull), least)
    )

    signature = _signature(problem, plan)
    saved, resumed = _saved(plan, signature)
    start = origin._replace(intercept=b) if settings.start is None else model.enter(settings.start)
    start, none, zero = model.stack(start).astype(dtype), jnp.int32(0), jnp.zeros((), dtype)
    worst = jnp.nan_to_num(at_zero / unit, posinf=0).astype(dtype)
    run = _Run(
        start, optimizer.init(start), table(problem, plan.batches), none, settings.key, signature,
        start, start, zero, jnp.zeros(len(pull), dtype), least, least, zero + 1,
        worst if settings.start is None else zero + jnp.inf, worst, zero + jnp.inf, none, none,
        zero + jnp.inf,
    )  # fmt: skip
    if saved is not None and jax.tree.map(jnp.shape, saved) == jax.tree.map(jnp.shape, run):
        run = select(resumed, saved, run)
    before = run.steps
    kind: Any = Flattened if isinstance(model, OnRows) else Whitened
    directions = kind(model, plan.batches, least, run.key)

    def step(order: Array | None, run: _Run) -> _Run:
        rows = None if order is None else order[run.steps % plan.batches]
        batch = Batch(rows, plan.batches, run.smallest < _CLOSE)
        stiffness = jnp.maximum(run.stiffness, run.last_stiffness)
        way = directions(model.unstack(run.coefficients), run.table, batch, stiffness)
        pace = Pace(run.damping, way.rate, run.smallest, plan.batches)
        coefficients, state = optimizer.step(
            run.coefficients, way.vector.astype(dtype), run.optimizer,
            (plan.batches * way.objective).astype(dtype), pace,
        )  # fmt: skip
        new = run._replace(
            coefficients=coefficients, optimizer=state, table=way.table, steps=run.steps + 1,
            objective=run.objective + way.objective / unit,
            size=run.size + by_system(problem, way.size[None]) / pull,
            stiffness=jnp.maximum(run.stiffness, way.stiffness),
        )  # fmt: skip
        return like(new, run)

    def advance(loop: _Loop) -> _Loop:
        """To the end of the pass, or of the run."""
        run, order = loop.run, None
        if plan.batches > 1:
            key = jax.random.fold_in(checks.wrap_key(run.key), run.steps // plan.batches)
            order = jnp.pad(
                jax.random.permutation(key, n), (0, -n % plan.batches), constant_values=n
            )
            order = order.reshape(-1, plan.batches).T
        left = jnp.minimum(plan.batches - run.steps % plan.batches, settings.max_steps - loop.steps)
        end = run.steps + left
        run = lax.while_loop(
            lambda run: (run.steps < end) & ~pressed(settings.label, run.steps),
            lambda run: step(order, run),
            run,
        )
        reviewed, shown = _review(run, optimizer, least)
        stalled = reviewed.waited > _PATIENCE[0] + run.steps // (plan.batches * _PATIENCE[1])
        slowed = reviewed._replace(
            damping=reviewed.damping / 2, waited=none, strikes=reviewed.strikes + 1
        )
        ended = loop._replace(
            run=select(stalled, slowed, reviewed), size=jnp.sqrt(run.size.max()),
            history=loop.history.at[loop.passes].set((shown * unit).astype(dtype)),
            passes=loop.passes + 1, due=jnp.where(stalled, jnp.inf, loop.due),
        )  # fmt: skip
        loop = select(run.steps % plan.batches == 0, ended, loop._replace(run=run))
        return loop._replace(steps=run.steps - before)

    def measure(loop: _Loop) -> _Loop:
        run, default = loop.run, jnp.isnan(settings.tol)
        point = model.unstack(run.coefficients.astype(wide))
        at, last = model.read(point), None if plan.fixed else default & (run.strikes >= _STRIKES)
        change, error, unseen, faithful, unsolved = directions.estimate(
            point, at, run.last_stiffness, last
        )
        softness = model.diagonal.max() / problem.reg.min()
        off = shortfall(problem, at.predictions, at.curvature, change, softness)
        off = jnp.maximum(off, unseen) + unsolved
        off = jnp.where(default, off, jnp.sqrt(share(error, settings.tol)))
        excess = jnp.where(default, _MARGIN * off, off)
        converged = (off <= 1) & jnp.isfinite(at.objective) & (faithful | ~default)
        # Rounding on stiff rows hides from the gradient what flat rows still gain.
        gaining = (unsolved > 0) & ~converged & (off < run.distance / 2)
        pardoned = run._replace(
            strikes=none, distance=off, damping=jnp.minimum(run.damping * 2**_STRIKES, 1)
        )
        new = loop._replace(
            run=select(gaining, like(pardoned, run), run),
            objective=at.objective, error=error, converged=converged,
            due=loop.size / jnp.clip(jnp.nan_to_num(excess), 1.3, 100), done=excess <= 1,
        )  # fmt: skip
        return like(new, loop)

    def over(loop: _Loop) -> Array:
        spent = loop.steps >= settings.max_steps
        return spent if plan.fixed else spent | (loop.run.strikes >= _STRIKES)

    def visit(loop: _Loop) -> _Loop:
        wanted = over(loop) if plan.fixed else over(loop) | (loop.size <= loop.due)
        loop = lax.cond(wanted, measure, lambda same: same, loop)
        done = over(loop) | loop.done
        return lax.cond(done, lambda same: same, advance, loop)._replace(done=done)

    history, no = jnp.full(plan.entries, jnp.nan, dtype), jnp.array(False)
    loop = _Loop(run, history, none, zero + 1, zero + 1, zero, no, none, zero + jnp.inf, no)
    loop = iterate(visit, loop, settings.max_steps, settings.label)
    point = model.unstack(loop.run.coefficients.astype(wide))
    history = loop.history.at[loop.passes].set(loop.objective)
    return Outcome(
        model.leave(point), loop.objective, loop.error, loop.converged, loop.run.steps, history,
        loop.run._asdict(),
    ), loop.steps  # fmt: skip
