"""What `tune` minimises, as a function of the logarithms of the parameters that train."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import checks
from ..kernels import Kernel, Precomputed, constrain, unconstrain
from ..linalg.inverse import widened
from ..pairwise import embed, join, matrix_diagonal, split, take
from ..solvers.problem import Problem
from ..tracing import Device, deferred
from . import batches

# reg stays above this share of the trace of W K, so that `ridge` converges; by float size.
_LEAST_REG = {4: 2e-7, 8: 1e-11}
_MANY_ROWS = 10_000  # Beyond, the floor grows as √n, like the rounding of a sum.
_TRACE_ROWS = 64  # That estimate the trace.


class Parameters(NamedTuple):
    """The kernel's parameters that train, unconstrained; and the log of reg less its floor."""

    kernel: Any
    reg: Array


class Objective(eqx.Module):
    """The data, the kernel as it was given, and which of its leaves train."""

    kernel: Kernel
    x: Array
    y: Array
    weights: Array
    trains: tuple[bool, ...] = eqx.field(static=True)
    likelihood: bool = eqx.field(static=True)
    intercept: bool = eqx.field(static=True)

    @property
    def batched(self) -> bool:
        return len(self.x) > batches.WHOLE

    def shuffled(self, key: Array) -> "Objective":
        """With the rows in random order, as batches need them."""
        if not self.batched:
            return self
        order = jax.random.permutation(key, len(self.x))
        return eqx.tree_at(lambda o: (o.x, o.y, o.weights), self, replace_fn=lambda a: a[order])

    def parameters(self, reg: Array) -> Parameters:
        free = unconstrain(self.kernel)
        floor = self._floor(self.kernel)
        trained = eqx.filter(free, jax.tree.structure(free).unflatten(self.trains))
        return Parameters(trained, jnp.log(jnp.maximum(reg - floor, floor)))

    def natural(self, parameters: Parameters) -> tuple[Kernel, Array]:
        """The kernel and reg. What does not train is the very array that was given."""
        moved = constrain(eqx.combine(parameters.kernel, unconstrain(self.kernel)))
        trains = jax.tree.structure(moved).unflatten(self.trains)
        kernel = jax.tree.map(lambda t, new, old: new if t else old, trains, moved, self.kernel)
        return kernel, jnp.exp(parameters.reg) + self._floor(kernel)

    def draw(self, parameters: Parameters, key: Array) -> tuple[Array, Array] | None:
        """The rows of one step and their weights, or `None` for all."""
        if not self.batched:
            return None
        kernel, x = embed(self.natural(parameters)[0], self.y.dtype, self.x)
        return batches.draw(kernel, x, self.weights, key)

    def value(self, parameters: Parameters, batch: Any) -> Array:
        """The log of the mean squared residual, or the negative log likelihood of one value.

        A change in the units of y then shifts it, and leaves its gradient alone.
        """
        return _value(self._problem(parameters, batch), likelihood=self.likelihood)

    def value_and_grad(self, parameters: Parameters, batch: Any) -> tuple[Array, Parameters]:
        problem, pull = eqx.filter_vjp(lambda moved: self._problem(moved, batch), parameters)
        value, slope = _value_and_grad(problem, likelihood=self.likelihood)
        return value, pull(slope)[0]

    def value_fn(self, batch: Any) -> Callable[[Parameters], Array]:
        """`value` for a line search, which differentiates it once."""

        def tangent_plane(parameters: Parameters) -> Array:
            at = lax.stop_gradient(parameters)
            value, slope = self.value_and_grad(at, batch)
            rises = jax.tree.map(lambda g, p, a: jnp.sum(g * (p - a)), slope, parameters, at)
            return value + jnp.asarray(sum(jax.tree.leaves(rises)), value.dtype)

        return tangent_plane

    def criterion(self, values: Array) -> Array:
        """From `value` to the criterion that the user asked for."""
        if self.likelihood:
            return values * jnp.sum(self.weights > 0) * self.y.shape[1]
        return jnp.exp(values)

    def _floor(self, kernel: Kernel) -> Array:
        dtype = self.y.dtype
        rows = jnp.argsort(self.weights == 0)[:_TRACE_ROWS]
        diagonal = matrix_diagonal(*embed(kernel, dtype, self.x[rows]))
        typical = jnp.mean(jnp.abs(diagonal), where=self.weights[rows] > 0)
        crowding = jnp.maximum(jnp.sum(self.weights > 0, dtype=dtype) / _MANY_ROWS, 1)
        share = _LEAST_REG[dtype.itemsize] / jnp.sqrt(crowding)
        return share * self.weights.sum() * typical + jnp.finfo(dtype).tiny

    def _problem(self, parameters: Parameters, batch: Any) -> Problem:
        (kernel, reg), x, y, weights = self.natural(parameters), self.x, self.y, self.weights
        if batch is None:
            embedded, points = embed(kernel, y.dtype, x)
        else:
            rows, weights = batch
            embedded, points = embed(kernel, y.dtype, take(x, join(rows, rows.size)))
            points, y = split(points, rows.shape[1]), y[rows]
        return Problem(embedded, points, y, weights, reg, None, None, y.shape[-1], self.intercept)


def trainable(kernel: Kernel, frozen: Callable[[Any], Any] | None) -> tuple[bool, ...]:
    """For each leaf, whether it trains: floats do, unless `frozen` or in a `Precomputed`."""

    def still(node: Any) -> Any:
        return jax.tree.map(lambda _: False, node)

    trains = jax.tree.map(
        lambda node: still(node) if isinstance(node, Precomputed) else checks.is_float(node),
        kernel,
        is_leaf=lambda node: isinstance(node, Precomputed),
    )
    if frozen is not None:
        try:
            trains = eqx.tree_at(frozen, trains, replace_fn=still)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "frozen must pick parameters or parts of the kernel, as in lambda k: k.period or "
                f"lambda k: (k.scale, k.kernel.left): {error}"
            ) from None
    return tuple(map(bool, jax.tree.leaves(trains)))


def _footprint(problem: Problem) -> int:
    return problem.weights.size * problem.weights.shape[-1]


def _wide_value(device: Device, problem: Problem, likelihood: bool) -> Array:
    value = batches.score(widened(device, problem), likelihood)
    value = value if likelihood else jnp.log(value + jnp.finfo(value.dtype).tiny)
    return value.astype(problem.kernel.dtype)


_value = deferred(_footprint)(_wide_value)


@deferred(_footprint)
def _value_and_grad(device: Device, problem: Problem, likelihood: bool) -> tuple[Array, Problem]:
    """Both in one deferred call, since its derivative would factorise a second time."""
    return eqx.filter_value_and_grad(lambda moved: _wide_value(device, moved, likelihood))(problem)
