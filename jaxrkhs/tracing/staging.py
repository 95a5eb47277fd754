"""User code as a value: traced afresh on every call, and compiled once for each structure.

`jax.jit` knows a Python function by its identity. It would compile every new lambda again, and
would keep the old value of a variable that a known function captures. A `Program` is known by
what it computes, and all that it captured, Python scalars too, is among its leaves.
"""

import dataclasses
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

# A custom derivative rule is an opaque closure. Those in these places capture nothing that varies,
# so their place in the source identifies them; any other is known by identity alone.
_MATHEMATICS = "lax", "nn", "numpy", "ops", "scipy", "third_party"
_PLAIN_RULES = (
    *(os.path.join(jax.__path__[0], "_src", part, "") for part in _MATHEMATICS),
    os.path.join(optax.__path__[0], ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)


@dataclasses.dataclass(frozen=True, repr=False)
class _Code:
    fingerprint: Hashable
    outputs: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)


class Program(eqx.Module):
    """A traced function, as a pytree. Call it with arguments like those that it was staged for."""

    constants: list[Any]
    literals: dict[tuple[int, int], Any]  # by equation and operand
    code: _Code = eqx.field(static=True)

    def __call__(self, *args: Any, apply: Callable[..., Any] | None = None) -> Any:
        """Run it. `apply(equation, operands)` may stand in for `bind`."""
        values = interpret(
            self.code.jaxpr, self.constants, jax.tree.leaves(args), apply or bind, self.literals
        )
        return self.code.outputs.unflatten(values)


def stage(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` for arrays of the shapes and types of `args`."""
    with jax.default_matmul_precision("highest"):
        jaxpr, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*args)
    rows: list[Any] = [equation.invars for equation in jaxpr.eqns] + [jaxpr.outvars]
    literals = {
        (i, j): np.asarray(atom.val, atom.aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        for i, atoms in enumerate(rows)
        for j, atom in enumerate(atoms)
        if isinstance(atom, Literal)
    }
    code = _Code(_fingerprint(jaxpr, with_literals=False), jax.tree.structure(shapes), jaxpr)
    return Program(list(jaxpr.consts), literals, code)


def call_afresh(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` as one compiled program, with the current values of what it captures."""
    return _call(stage(function, *args), *args)


@jax.jit
def _call(program: Program, *args: Any) -> Any:
    return program(*args)


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of one equation."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr,
    constants: Sequence[Any],
    inputs: Sequence[Any],
    apply: Callable[[JaxprEqn, Sequence[Any]], Sequence[Any]],
    literals: dict[tuple[int, int], Any] | None = None,
) -> list[Any]:
    """Evaluate `jaxpr`, with `apply` for each equation and `literals` in place of its own."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(i: int, atoms: Sequence[Any]) -> list[Any]:
        return [
            (literals or {}).get((i, j), atom.val) if isinstance(atom, Literal) else values[atom]
            for j, atom in enumerate(atoms)
        ]

    for i, equation in enumerate(jaxpr.eqns):
        results = apply(equation, read(i, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(len(jaxpr.eqns), jaxpr.outvars)


def _fingerprint(jaxpr: Jaxpr, *, with_literals: bool) -> Hashable:
    """Equal for two programs only if they compute the same."""
    names: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes() if with_literals else None
        return atom.aval, names.setdefault(atom, len(names))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (e.primitive, _parameters(e), tuple(map(name, [*e.invars, *e.outvars]))) for e in jaxpr.eqns
    )
    return len(jaxpr.constvars), inputs, equations, tuple(map(name, jaxpr.outvars))


def _parameters(equation: JaxprEqn) -> Hashable:
    parameters = equation.params
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        source = parameters["call_jaxpr"].debug_info.func_src_info
        if source.partition(" at ")[2].startswith(_PLAIN_RULES):
            return source, _freeze(parameters["call_jaxpr"])
    return _freeze(tuple(parameters.items()))


def _freeze(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        # The cached program keeps these constants alive, so their ids cannot be reused.
        return _fingerprint(value, with_literals=True), tuple(map(id, value.consts))
    if isinstance(value, tuple | list):
        return tuple(map(_freeze, value))
    return value if isinstance(value, Hashable) else id(value)
