"""Linear systems on all the data: by a Cholesky factor, or without storing K.

Both run the same conjugate gradients, and differ in the preconditioner. With the exact factor one
step solves the system, and any further one refines it against the kernel itself. A small system
is factorised in the widest type, and needs no such steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import checks
from ..linalg import Gram, Iterate, LowRank, System, Triangle, conjugate_gradients, pivoted_cholesky
from ..pairwise import count
from ..progress import report
from ..tracing import Device, deferred


@dataclasses.dataclass(frozen=True)
class Cholesky:
    """Factorise K + reg·I. Time n³/3 whatever the conditioning, and memory n²/2.

    Up to 1024 rows it holds all of K, in float64. Sharded inputs are gathered.
    """


@dataclasses.dataclass(frozen=True)
class CG:
    """Preconditioned conjugate gradients. Time n² a step, and memory n·rank.

    The preconditioner is a randomly pivoted Cholesky factor of `rank` columns. By default it grows
    until the rest of the spectrum is below `reg`, or more would cost more time than it saves, or
    too much memory. Where kernel values are costly and K is small beside the memory, K is kept.
    """

    rank: int | None = None

    def __post_init__(self) -> None:
        if self.rank is not None:
            object.__setattr__(self, "rank", checks.count(self.rank, "rank"))


@dataclasses.dataclass(frozen=True)
class Race:
    """`CG` for as many steps as a factorisation would cost, and then `Cholesky` if need be."""

    steps: int
    finish: bool = True  # If not, that is left to the caller, who need not compile it beforehand.


type Method = Cholesky | CG | Race

# The largest n at which `Cholesky` beats `CG` on a typical problem with one column.
_CROSSOVER = {"cpu": 3500, "gpu": 20000, "tpu": 8000}
_SHARDED_CROSSOVER = 1000  # Up to here it is worth gathering the rows for it.
_COLUMNS_A_PASS = 24  # So many columns double the cost of a step.
_ROWS_A_STEP = 100  # A factorisation costs about n / this many steps.
_DENSE_SHARE = 1 / 8  # Of the memory, that a default may spend on n²/2 numbers.
_FACTOR_SHARE = 1 / 32  # The same for the preconditioner.
_RANK_A_ROOT = 14  # rank / √n at which building the preconditioner costs what the steps do.
_NEGLIGIBLE = 0.25  # Eigenvalues below this share of reg do not slow the steps.
_LOST = 0.01  # A direct solve that leaves this share of its right-hand side has broken down.

# The residual at which a solve for a derivative stops, and beyond which it gives NaN.
_DERIVATIVE_RESIDUAL = {4: (2e-5, 2e-2), 8: (1e-10, 1e-4)}
MAX_STEPS = 2000


def choose(n: int, columns: int, regs: int, dtype: Any, sharded: bool = False) -> Method:
    """The fastest method for this size on the default device."""
    limit = _CROSSOVER[jax.default_backend()] * (1 + (columns - 1) / _COLUMNS_A_PASS)
    if (sharded and n > _SHARDED_CROSSOVER) or not checks.affordable(
        n * n / 2, dtype, _DENSE_SHARE
    ):
        return CG()
    return Cholesky() if n <= limit / math.sqrt(regs) else Race(regs * n // _ROWS_A_STEP + 20)


def default_rank(n: int, dtype: Any) -> int:
    memory = _FACTOR_SHARE * checks.device_memory() // (n * jnp.dtype(dtype).itemsize)
    return min(n, 256 * max(1, round(min(_RANK_A_ROOT * math.sqrt(n), memory) / 256)))


def low_rank(system: System, rank: int | None, key: Array) -> LowRank:
    """The factor for `System.woodbury`: of the given rank, or else of as much as pays."""
    n = count(system.x)
    most = default_rank(n, system.kernel.dtype) if rank is None else min(max(rank, 1), n)
    negligible = _NEGLIGIBLE * system.reg.min() if rank is None else 0.0
    weights = system.curvature.values.max(axis=1).astype(system.kernel.dtype)
    return pivoted_cholesky(
        system.kernel, system.x, most, checks.wrap_key(key), weights, negligible
    )


class Solved(NamedTuple):
    iterate: Iterate
    steps: Array
    broke: Array


def solve(
    device: Device,
    system: System,
    method: Method,
    rhs: Array,
    judge: Callable[[System, Array, Array, Array], tuple[Array, Array]],
    max_steps: Array,
    key: Array,
    *,
    start: Array | None = None,
    total: Array | None = None,
    triangle: Triangle | None = None,
    label: str | None = None,
) -> tuple[Solved, Triangle | None]:
    """Solve for β with Σ R β = `total`, until `judge(system, rhs, β, residual)` is content.

    Also returns the Cholesky factor if it made a single one, to be handed back as `triangle`.
    """
    start = jnp.zeros_like(rhs) if start is None else start
    total = jnp.zeros_like(rhs[0]) if total is None else total

    def run(system: System, precondition: Any, gram: Gram, cap: Array, *vectors: Array) -> Solved:
        rhs, start, total = vectors
        precondition, adjust = system.constrained(precondition, rhs)
        return Solved(
            *conjugate_gradients(
                functools.partial(system.apply, gram),
                precondition,
                rhs,
                lambda beta, residual, _: judge(system, rhs, beta, residual),
                cap,
                start=adjust(start, total),
                coupled=system.coupled,
                label=label,
            )
        )

    def directly(gram: Gram, system: System, rhs: Array, start: Array, total: Array) -> Solved:
        steps = jnp.minimum(max_steps, 1)
        beta = system.solve_directly(gram, rhs, total, start, steps > 0)
        residual = rhs - system.apply(gram, beta)
        excess, error = judge(system, rhs, beta, residual)
        if label is not None:
            steps *= ~report(label, steps, steps, jnp.array(True), error=error.max())
        # So much is left only where the coefficients are too large for their float type.
        lost = ~(jnp.sum(system.without_intercept(residual) ** 2) <= _LOST**2 * jnp.sum(rhs**2))
        return Solved(Iterate(beta, residual, excess), steps, lost & (steps > 0))

    def factorised(system: System, triangle: Any, *vectors: Array) -> tuple[Solved, Any]:
        if system.small and triangle is None:
            gram = Gram.of(device, system.kernel, system.x)
            return by_column(functools.partial(directly, gram), system, *vectors), None
        if len(system.reg) > 1:
            return by_column(
                lambda *one: factorised(one[0], None, *one[1:])[0], system, *vectors
            ), None
        triangle = system.factorise(label=label) if triangle is None else triangle
        gram = Gram(device, system.kernel, system.x)
        solved = run(system, lambda v: triangle.solve(v).astype(v.dtype), gram, max_steps, *vectors)
        return solved._replace(broke=solved.broke | (triangle.jitter > 0)), triangle

    if isinstance(method, Cholesky):
        return factorised(system, triangle, rhs, start, total)
    rank = method.rank if isinstance(method, CG) else None
    cap = jnp.minimum(max_steps, method.steps) if isinstance(method, Race) else max_steps
    woodbury = system.woodbury(device, low_rank(system, rank, key)) if rank != 0 else lambda v: v
    first = run(
        system, woodbury, Gram.kept(device, system.kernel, system.x), cap, rhs, start, total
    )
    if isinstance(method, CG) or not method.finish:
        return first, None

    def finish() -> Solved:
        second, _ = factorised(system, None, rhs, start, total)
        return second._replace(steps=first.steps + second.steps)

    cut_short = ((first.steps >= cap) | first.broke) & (first.steps < max_steps)
    return lax.cond(cut_short & jnp.any(first.iterate.excess > 1), finish, lambda: first), None


def by_column(function: Callable[..., Solved], system: Any, *vectors: Array) -> Solved:
    """`function(system, *vectors)` for each `reg` in turn, with its own column of the vectors."""
    if len(system.reg) == 1:
        return function(system, *vectors)

    def one(item: tuple[Array, ...]) -> Solved:
        reg, *own = (x[..., None] for x in item)
        return function(dataclasses.replace(system, reg=reg), *own)

    each = lax.map(one, tuple(x.T for x in (system.reg, *vectors)))
    iterate = jax.tree.map(lambda x: x[..., 0].T, each.iterate)
    return Solved(iterate, each.steps.max(), each.broke.any())


def derivative_residual(dtype: Any) -> tuple[float, float]:
    """The relative residual to aim at for a derivative, and how many times that is still usable."""
    aim, worst = _DERIVATIVE_RESIDUAL[jnp.dtype(dtype).itemsize]
    return aim, worst / aim


@deferred(lambda system, *_: count(system.x) ** 2)
def solve_system(
    device: Device,
    system: System,
    rhs: Array,
    total: Array,
    triangle: Triangle | None,
    key: Array,
    method: Method,
) -> tuple[Array, Array]:
    """(β, b) of the system, with Σ R β = `total`, as accurately as a derivative needs; or NaN."""
    dtype, axis = rhs.dtype, None if system.coupled else 0
    aim, usable = derivative_residual(dtype)
    rhs, total = rhs.astype(device.wide), total.astype(device.wide)
    unit = checks.magnitude(
        jnp.vstack([rhs, total[None]]).reshape(-1, 1 if system.coupled else len(total))
    )

    def judge(system: System, rhs: Array, beta: Array, residual: Array) -> tuple[Array, Array]:
        def size(v: Array) -> Array:
            return jnp.sqrt(jnp.sum(v * v, axis=axis)).reshape(-1)

        rest = system.without_intercept(residual)
        # A total alone, with no right-hand side, shows in the part that the intercept takes.
        scale = jnp.maximum(size(rhs), size(residual - rest))
        error = jnp.where(size(rest) == 0, 0, size(rest) / scale)
        return error / aim, error

    steps = jnp.int32(MAX_STEPS)
    solved, _ = solve(
        device,
        system,
        method,
        rhs / unit,
        judge,
        steps,
        key,
        total=total / unit[0],
        triangle=triangle,
    )
    beta, residual, excess = solved.iterate
    unit = jnp.where(excess[None] <= usable, unit, jnp.nan)
    return (beta * unit).astype(dtype), (system.intercept_of(residual) * unit[0]).astype(dtype)
