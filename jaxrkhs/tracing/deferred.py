"""Functions whose body is traced when the program is lowered, for the platform that will run it.

To JAX a deferred function is one opaque operation. Its derivatives and its batched form are
deferred functions again, so the body is always traced, and differentiated, in one known setting:
for a known platform, with float64 at hand even where the user has x64 off, and with every matrix
product at full precision. A derivative recomputes the body and saves nothing of it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from .meshes import row_axes

type Types = tuple[tuple[tuple[int, ...], np.dtype], ...]


@dataclasses.dataclass(frozen=True)
class Device:
    """The first argument of a deferred function: where, and to what end, it is being traced."""

    platform: str  # "cpu", "gpu" or "tpu"
    differentiated: bool = False  # if so, the body must keep to loops that JAX can reverse

    @property
    def wide(self) -> np.dtype:
        """The most precise float type that runs well here."""
        return np.dtype("float32" if self.platform == "tpu" else "float64")

    @property
    def workspace(self) -> int:
        """How many numbers a temporary may hold: a CPU's cache, or enough to fill a GPU."""
        return 2**21 if self.platform == "cpu" else 2**26


def deferred(
    footprint: Callable[..., int], fold: Callable[..., Any] | None = None, *, serial: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defer `function(device, *trees, **static)`; callers leave out `device`.

    `footprint(*trees)` is roughly how many numbers one call holds at once. Under `vmap`, as many
    calls run side by side as fit in the workspace, and the rest follow in a loop. Before that,
    `fold(mapped, *trees, **static)` may do the whole batch in one call, or return `None`; `mapped`
    says which of the trees have the new leading axis. On a CPU, `serial` calls always follow in a
    loop.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*trees: Any, **static: Any) -> Any:
            leaves, structure = jax.tree.flatten(trees)
            leaves = [jnp.asarray(leaf) for leaf in leaves]
            body = _Body(
                function, structure, tuple(static.items()), footprint(*trees), fold, serial
            )
            _, results = _trace(body, jax.default_backend(), _types(leaves), _mesh())
            types, structure = jax.tree.flatten(results)
            return structure.unflatten(_bind(body, leaves, _types(types)))

        return call

    return decorate


@dataclasses.dataclass(frozen=True, repr=False)
class _Body:
    function: Callable[..., Any]
    structure: Any
    static: tuple[tuple[str, Any], ...]
    footprint: int
    fold: Callable[..., Any] | None
    serial: bool

    def __call__(self, device: Device, *leaves: jax.Array) -> Any:
        return self.function(device, *self.structure.unflatten(leaves), **dict(self.static))

    def __repr__(self) -> str:
        return self.function.__name__


@dataclasses.dataclass(frozen=True)
class _Derived:
    """An operation made from `base` by a transformation that concerns the inputs `which`."""

    base: Any
    which: tuple[int, ...]

    @property
    def footprint(self) -> int:
        return self.base.footprint

    @property
    def serial(self) -> bool:
        return self.base.serial

    def restricted(self, device: Device, inputs: Sequence[Any]) -> Callable[..., list[jax.Array]]:
        """`base` as a function of the inputs `which`, with the others held."""

        def function(*chosen: jax.Array) -> list[jax.Array]:
            given = dict(zip(self.which, chosen, strict=True))
            return jax.tree.leaves(
                self.base(device, *(given.get(i, leaf) for i, leaf in enumerate(inputs)))
            )

        return function

    def smooth(self, device: Device, inputs: Sequence[Any]) -> Callable[..., list[jax.Array]]:
        """The same, keeping the float outputs, and ready to be differentiated."""
        function = self.restricted(dataclasses.replace(device, differentiated=True), inputs)
        return lambda *chosen: [out for out in function(*chosen) if _is_float(out.dtype)]


class _Tangent(_Derived):
    """(inputs, tangents of the inputs `which`) -> tangents of the float outputs."""

    def __call__(self, device: Device, *leaves: jax.Array) -> list[jax.Array]:
        inputs, tangents = leaves[: -len(self.which)], leaves[-len(self.which) :]
        chosen = tuple(inputs[i] for i in self.which)
        return jax.jvp(self.smooth(device, inputs), chosen, tangents)[1]


@dataclasses.dataclass(frozen=True)
class _Cotangent(_Derived):
    """(inputs, cotangents of the float outputs `live`) -> cotangents of the inputs `which`."""

    live: tuple[int, ...]

    def __call__(self, device: Device, *leaves: jax.Array) -> Sequence[jax.Array]:
        inputs, cotangents = leaves[: -len(self.live)], leaves[-len(self.live) :]

        def live(*chosen: jax.Array) -> tuple[jax.Array, ...]:
            outputs = self.smooth(device, inputs)(*chosen)
            return tuple(outputs[i] for i in self.live)

        return jax.vjp(live, *(inputs[i] for i in self.which))[1](cotangents)


@dataclasses.dataclass(frozen=True)
class _Batched(_Derived):
    """`base` along a leading axis of the inputs `which`."""

    size: int

    @property
    def footprint(self) -> int:
        return self.base.footprint * self.size

    def __call__(self, device: Device, *leaves: jax.Array) -> list[jax.Array]:
        function, mapped = self.restricted(device, leaves), [leaves[i] for i in self.which]
        together = 2 * device.workspace // max(self.base.footprint, 1)
        if self.serial and device.platform == "cpu" or row_axes():
            together = 0
        if together >= self.size:
            return jax.vmap(function)(*mapped)
        return lax.map(lambda one: function(*one), mapped, batch_size=together or None)


_deferred_p = Primitive("deferred")
_deferred_p.multiple_results = True


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _types(arrays: Sequence[Any]) -> Types:
    return tuple((array.shape, array.dtype) for array in arrays)


def _mesh() -> Any:
    return jax.sharding.get_abstract_mesh()


@contextlib.contextmanager
def _setting(platform: str) -> Iterator[None]:
    # A CPU's default is full precision. Asked for more, XLA sums a product with a vector one term
    # at a time, which is five times as slow and no more accurate.
    precision = "default" if platform == "cpu" else "highest"
    with jax.enable_x64(platform != "tpu"), jax.default_matmul_precision(precision):
        yield


@functools.lru_cache(maxsize=1024)
def _trace(operation: Any, platform: str, types: Types, mesh: Any) -> tuple[Any, Any]:
    del mesh  # Ambient, but it ends up in the program.
    with _setting(platform):
        tracer = jax.make_jaxpr(functools.partial(operation, Device(platform)), return_shape=True)
        return tracer(*(jax.ShapeDtypeStruct(*pair) for pair in types))


def _bind(operation: Any, leaves: Sequence[Any], types: Types) -> list[jax.Array]:
    # Inside `shard_map`, all inputs and outputs must vary over the same mesh axes.
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    every = frozenset().union(*axes)
    leaves = [
        leaf if own == every else lax.pcast(leaf, tuple(every - own), to="varying")
        for leaf, own in zip(leaves, axes, strict=True)
    ]
    return _deferred_p.bind(*leaves, operation=operation, types=types)


@_deferred_p.def_abstract_eval
def _abstract(*inputs: Any, operation: Any, types: Types) -> list[Any]:
    sharding = inputs[0].sharding.update(spec=jax.P())
    return [
        inputs[0].update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)
        for shape, dtype in types
    ]


@_deferred_p.def_impl
def _run(*leaves: jax.Array, operation: Any, types: Types) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*leaves, operation=operation, types=types)


_compiled = jax.jit(_deferred_p.bind, static_argnames=("operation", "types"))


def _lower(platform: str, context: Any, *values: Any, operation: Any, types: Types) -> Any:
    inputs = _types(context.avals_in)
    program, _ = _trace(operation, platform, inputs, _mesh())
    with _setting(platform):
        context = context.replace(avals_in=program.in_avals)
        return mlir.lower_fun(jaxpr_as_fun(program))(context, *values)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Any, types: Types) -> Any:
    outputs = _bind(operation, primals, types)
    which = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    floats = tuple(pair for pair in types if _is_float(pair[1]))
    moved = iter(
        _bind(_Tangent(operation, which), [*primals, *(tangents[i] for i in which)], floats)
    )
    return outputs, [
        next(moved) if _is_float(out.dtype) else ad.Zero(jax.typeof(out).to_tangent_aval())
        for out in outputs
    ]


def _transpose(cotangents: Sequence[Any], *leaves: Any, operation: Any, types: Types) -> list[Any]:
    linear = tuple(i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf))
    live = tuple(i for i, one in enumerate(cotangents) if not isinstance(one, ad.Zero))
    if not live:
        return [None] * len(leaves)
    inputs = [
        ad.zeros_like_aval(leaf.aval) if i in linear else leaf for i, leaf in enumerate(leaves)
    ]
    types = _types([inputs[i] for i in linear])
    if isinstance(operation, _Tangent) and len(linear) == len(operation.which):
        transposed = _Cotangent(operation.base, operation.which, live)
        inputs = inputs[: -len(linear)]
    else:  # The transpose of a linear map is its vector-Jacobian product at any point.
        transposed = _Cotangent(operation, linear, live)
    results = _bind(transposed, [*inputs, *(cotangents[i] for i in live)], types)
    given = dict(zip(linear, results, strict=True))
    return [given.get(i) for i in range(len(leaves))]


def _batch(leaves: Sequence[Any], axes: Sequence[Any], *, operation: Any, types: Types) -> Any:
    which = tuple(i for i, axis in enumerate(axes) if axis is not None)
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    size = len(leaves[which[0]])
    if isinstance(operation, _Body) and operation.fold is not None:
        mapped = operation.structure.unflatten([axis is not None for axis in axes])
        trees = operation.structure.unflatten(leaves)
        folded = operation.fold(mapped, *trees, **dict(operation.static))
        if folded is not None:
            return jax.tree.leaves(folded), [0] * len(types)
    types = tuple(((size, *shape), dtype) for shape, dtype in types)
    return _bind(_Batched(operation, which, size), leaves, types), [0] * len(types)


mlir.register_lowering(_deferred_p, functools.partial(_lower, "gpu"))
for _platform in ("cpu", "tpu"):
    mlir.register_lowering(_deferred_p, functools.partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.primitive_batchers[_deferred_p] = _batch
