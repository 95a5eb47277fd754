"""The rows on which `tune` judges a kernel at one step.

A random subset is sparser than the data, so it favours lengthscales and a `reg` that are too large.
But a prediction depends mostly on the rows nearby. So a batch is a few neighbourhoods at the data's
own density, and only the rows at their cores are scored, each given the rest of its neighbourhood.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..pairwise import Embedded, Points, join, matrix, matrix_diagonal, take
from ..solvers.problem import Problem
from .criteria import leave_one_out, log_likelihoods, mean_square

WHOLE = 1000  # Up to so many rows, every step takes them all.

# Time goes as the cube of a neighbourhood's size, and the noise falls with their number.
_NEIGHBOURHOODS = 8
_CORE, _NEAR = 64, 224
_FAR = 32  # Rows from anywhere, which show the kernel's long range.


def draw(
    kernel: Embedded, x: Points, weights: Array, key: Array
) -> tuple[Int[Array, "batch rows"], Float[Array, "batch rows"]]:
    """Neighbourhoods under the kernel's own correlation, nearest row first; and their weights.

    The rows must be in random order, as ties go to the first.
    """
    present = weights > 0
    shape = _NEIGHBOURHOODS, 1 + _FAR
    chosen = jax.random.choice(key, len(weights), shape, p=present.astype(kernel.dtype))
    anchors, far = chosen[:, 0], chosen[:, 1:]
    norms = jnp.sqrt(jnp.maximum(matrix_diagonal(kernel, x), jnp.finfo(kernel.dtype).tiny))
    closeness = jnp.where(
        present[None], matrix(kernel, take(x, anchors), x) / norms[None], -jnp.inf
    )
    rows = jnp.hstack([lax.top_k(closeness.astype(jnp.float32), _NEAR)[1], far])
    repeated = jnp.tril(rows[:, :, None] == rows[:, None, :], -1).any(axis=2)
    return rows, jnp.where(repeated, 0, weights[rows])


def score(problem: Problem, likelihood: bool) -> Array:
    """The criterion, for one row and one column, on all the rows or on a batch from `draw`."""
    if problem.weights.ndim == 1:
        if likelihood:
            return -log_likelihoods(problem).mean() / jnp.sum(problem.weights > 0)
        return mean_square(leave_one_out(problem), problem.weights).mean()

    def core(rows: tuple[Points, Array, Array]) -> Array:
        def part(start: int) -> Problem:
            x, y, weights = take(rows, slice(start, None))
            return dataclasses.replace(problem, x=x, y=y, weights=weights)

        if likelihood:  # That of the core, given the rest.
            return log_likelihoods(part(0)) - log_likelihoods(part(_CORE))
        return leave_one_out(part(0))[:_CORE]

    # In turn, as two batched calls of LAPACK can wait for each other's threads for ever.
    cores = lax.map(core, (problem.x, problem.y, problem.weights))
    scored = problem.weights[:, :_CORE].ravel()
    if likelihood:
        return -cores.sum(axis=0).mean() / jnp.sum(scored > 0)
    return mean_square(join(cores, len(scored)), scored).mean()
