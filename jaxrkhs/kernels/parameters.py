"""Kernel parameters: how they are stored, and the way to log space and back."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .. import checks


class Parameterised(eqx.Module):
    """A module that names its positive fields."""

    positive: ClassVar[tuple[str, ...]] = ()


def parameter(value: Any, name: str, *, zero: bool = False, scalar: bool = True) -> Array:
    """A constructor's argument as a float array. Its sign is free: formulas use the magnitude."""
    value = checks.array(value, name)
    value = checks.floats(value, checks.float_type(value))
    if scalar:
        checks.shape(value, name, (), "it is a scalar")
    checks.finite(value, name)
    if not zero:
        checks.require(value, name, lambda v: v != 0, "positive")
    return checks.on_device(value)


def per_feature(value: Array, name: str, point: Any) -> Array:
    """The magnitude of a parameter, as a scalar or with one entry a feature of a flat point."""
    value = jnp.asarray(value)
    if value.shape not in ((), point.shape, (point.size,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but a point has shape {point.shape}: "
            "give a scalar, or one value for each feature."
        )
    return jnp.abs(value.ravel() if value.ndim else value).astype(point.dtype)


class Logarithm(eqx.Module):
    """A positive parameter in log space. A parameter of 0 has no logarithm, and holds `_ZERO`."""

    value: Array


class Unconstrained(eqx.Module):
    """A kernel in log space. It cannot be called: `constrain` gives the kernel back."""

    fields: Any


# Stands for log 0. Finite, so that weight decay and sums of leaves stay finite, and so far down
# that no run of an optimiser brings its exponential up from exactly 0.
_ZERO = -1e4


def unconstrain(tree: PyTree) -> PyTree:
    """`tree` with the positive parameters of every kernel in it as logarithms, for an optimiser.

    >>> free = rk.unconstrain(rk.RBF(1.0))
    >>> rk.constrain(jax.tree.map(lambda leaf: leaf + jnp.log(2.0), free)).lengthscale
    Array(2., dtype=float32)
    """

    def logarithm(value: Any) -> Logarithm:
        magnitude = jnp.abs(value)
        safe = jnp.where(magnitude == 0, 1, magnitude)
        return Logarithm(jnp.where(magnitude == 0, _ZERO, jnp.log(safe)))

    def convert(node: Any) -> Any:
        if not isinstance(node, Parameterised):
            return node
        children, structure = eqx.tree_flatten_one_level(node)
        names = [f.name for f in dataclasses.fields(node) if not f.metadata.get("static")]
        converted = [
            logarithm(child) if name in node.positive else unconstrain(child)
            for name, child in zip(names, children, strict=False)
        ]
        return Unconstrained(structure.unflatten(converted))

    return jax.tree.map(
        convert, tree, is_leaf=lambda node: isinstance(node, Parameterised | Unconstrained)
    )


def constrain(tree: PyTree) -> PyTree:
    """The inverse of `unconstrain`."""

    def convert(node: Any) -> Any:
        if isinstance(node, Logarithm):
            return jnp.exp(node.value)
        return constrain(node.fields) if isinstance(node, Unconstrained) else node

    return jax.tree.map(
        convert, tree, is_leaf=lambda node: isinstance(node, Logarithm | Unconstrained)
    )
