"""Sites: the places in a traced functional at which it evaluates its argument.

A site is a primitive that never runs. `run` interprets the program around it, feeds each site its
values and brings out its points, through `jit`, `scan` and `cond`; `vmap` just makes more points.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching
from jaxtyping import Array

from ..tracing.staging import Program, bind, interpret

_site_p = Primitive("site")
_site_p.multiple_results = True
_site_p.def_abstract_eval(lambda points, values: [values, values])
_CALLS = ("jit", "closed_call", "remat2", "checkpoint")


class Feed(NamedTuple):
    """The values of f and h for one site. If `f` is `None`, the program computes it."""

    f: Array | None
    h: Array


def mark(points: Any, values: Array) -> tuple[Array, Array]:
    """f and h at a batch of points, where `values` is how to compute f there."""
    f, h = _site_p.bind(jnp.asarray(points), values)
    return f, h


def _refuse_derivative(*_: Any) -> None:
    raise TypeError(
        "A functional cannot use a derivative of f in x: its gradient would not be a sum of "
        "representers k(x, ·). Use a finite difference of f(x) instead."
    )


def _batch(operands: Sequence[Array], axes: Sequence[int | None]) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    stacked = [batching.bdim_at_front(x, a, size) for x, a in zip(operands, axes, strict=True)]
    results = mark(*(x.reshape(size * x.shape[1], *x.shape[2:]) for x in stacked))
    return [x.reshape(stacked[1].shape) for x in results], [0, 0]


ad.primitive_jvps[_site_p] = _refuse_derivative
batching.primitive_batchers[_site_p] = _batch


def sites(jaxpr: Jaxpr) -> list[tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]]:
    """The points and the values of each site, in order. Each loop around it adds a leading axis."""
    return [site for equation in jaxpr.eqns for site in _within(equation)]


def _within(equation: JaxprEqn) -> list[Any]:
    if equation.primitive is _site_p:
        avals: list[Any] = [atom.aval for atom in equation.invars]
        return [tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)]
    found = [site for jaxpr in jaxprs_in_params(equation.params) for site in sites(jaxpr)]
    loop = (equation.params["length"],) if equation.primitive.name == "scan" else ()
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(loop + a.shape, a.dtype), found)


def run(program: Program, args: Any, feeds: Sequence[Feed]) -> tuple[Any, list[Array]]:
    """The result of `program`, and the points of each site."""
    points: list[Array] = []
    return program(*args, apply=functools.partial(_apply, iter(feeds), points)), points


def _call(body: Any, operands: Sequence[Any], feeds: Sequence[Feed]) -> tuple[Any, list[Array]]:
    points: list[Array] = []
    jaxpr, constants = getattr(body, "jaxpr", body), getattr(body, "consts", ())
    apply = functools.partial(_apply, iter(feeds), points)
    return interpret(jaxpr, constants, operands, apply), points


def _apply(
    supply: Iterator[Feed], points: list[Array], equation: JaxprEqn, operands: Sequence[Any]
) -> Sequence[Any]:
    feeds = list(itertools.islice(supply, len(_within(equation))))
    name, parameters = equation.primitive.name, equation.params
    if not feeds:
        return bind(equation, operands)
    if equation.primitive is _site_p:
        (f, h), found = feeds[0], [operands[0]]
        results = [operands[1] if f is None else f, h]
    elif name in _CALLS:
        body = parameters["jaxpr" if "jaxpr" in parameters else "call_jaxpr"]
        results, found = _call(body, operands, feeds)
    elif name == "scan":
        results, found = _scan(equation, operands, feeds)
    elif name == "cond":
        results, found = _cond(parameters["branches"], operands, feeds)
    else:
        raise TypeError(
            f"A functional cannot evaluate f inside `{name}`. It may use jit, vmap, scan, cond, "
            "and fori_loop with fixed bounds."
        )
    points.extend(found)
    return results


def _scan(equation: Any, operands: Sequence[Any], feeds: list[Feed]) -> tuple[Any, list[Array]]:
    # Operands are constants, carry, slices; results are carry, slices. Slices have one more axis.
    body = equation.params["jaxpr"]

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried = unsliced(equation.outvars, body.out_avals)
    end = unsliced(equation.invars, body.in_avals)

    @jax.checkpoint
    def step(carry: list[Array], item: Any) -> tuple[list[Array], Any]:
        results, points = _call(body, [*operands[: end - carried], *carry, *item[0]], item[1])
        return results[:carried], (results[carried:], points)

    carry, (stacked, points) = lax.scan(
        step,
        list(operands[end - carried : end]),
        (operands[end:], feeds),
        length=equation.params["length"],
        reverse=equation.params["reverse"],
    )
    return [*carry, *stacked], points


def _cond(branches: Any, operands: Sequence[Any], feeds: list[Feed]) -> tuple[Any, list[Array]]:
    supply = iter(feeds)
    calls: list[Callable[..., Any]] = [
        functools.partial(_call, body, feeds=list(itertools.islice(supply, len(sites(body)))))
        for body in branches
    ]
    results = lax.switch(operands[0], [lambda xs, c=call: c(xs)[0] for call in calls], operands[1:])
    # The points of a branch that is not taken get the weight 0. Nothing else of it is computed.
    return results, [jnp.nan_to_num(p) for call in calls for p in call(operands[1:])[1]]
