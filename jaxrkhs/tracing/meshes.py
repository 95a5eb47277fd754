"""Programs whose inputs lie on a mesh of devices.

Inside `compiled`, all axes of the mesh are automatic: the code is written for whole arrays, and
the compiler divides the vector work. Only the loops over tiles, which it would gather, divide
their rows themselves, with `over_rows`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, auto_axes, get_abstract_mesh, use_abstract_mesh
from jaxtyping import Array

from .. import checks

# By default XLA's CPU back end may start a collective while a loop with others in it still runs,
# and then the devices wait for each other for ever.
_IN_ORDER = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
# It also splits each sum into three kernels, which on a few rows only takes longer to compile.
_WHOLE_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
_SHORT_SUM = 1024


def mesh_of(*trees: Any) -> AbstractMesh | None:
    """The mesh that some array lies on, unless `shard_map` has already taken it apart."""
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.Array):
            mesh = jax.typeof(leaf).sharding.mesh
            if not mesh.empty and not mesh.manual_axes:
                return mesh
    return None


def compiled(function: Any = None, *, gather: Any = False, rows: Any = None, **options: Any) -> Any:
    """`jax.jit`, for inputs that may be sharded. Results that have their rows are sharded alike.

    With `gather`, or if `gather(*args)` holds, each device gets all inputs and does all the work.
    A solver gives the `rows(*args)` of its problem, so that a small one compiles faster.
    """
    if function is None:
        return functools.partial(compiled, gather=gather, rows=rows, **options)

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        mesh = mesh_of(args, kwargs)
        if mesh is None:
            return function(*args, **kwargs)
        arrays, rest = eqx.partition((args, kwargs), eqx.is_array)

        def run(arrays: Any) -> Any:
            args, kwargs = eqx.combine(arrays, rest)
            return function(*args, **kwargs)

        if gather(*args) if callable(gather) else gather:
            run = jax.shard_map(run, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        with use_abstract_mesh(mesh):
            return _automatic(jax.jit(run), arrays) if mesh.explicit_axes else run(arrays)

    plain, ordered, small = (
        jax.jit(traced, compiler_options=c, **options) for c in (None, _IN_ORDER, _WHOLE_SUMS)
    )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not checks.eager():  # Only an outermost program takes options.
            return plain(*args, **kwargs)
        if jax.device_count() > 1 and mesh_of(args, kwargs) is not None:
            return ordered(*args, **kwargs)
        return (small if rows and rows(*args) <= _SHORT_SUM else plain)(*args, **kwargs)

    return call


def _automatic(run: Callable[[Any], Any], arrays: Any) -> Any:
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
    rows = {t.shape[0]: t.sharding.spec[0] for t in types if t.ndim and t.sharding.spec[0]}
    shapes = jax.eval_shape(auto_axes(run, out_sharding=jax.P()), arrays)
    specs = jax.tree.map(lambda a: jax.P(rows.get(a.shape[0])) if a.ndim else jax.P(), shapes)
    return auto_axes(run, out_sharding=specs)(arrays)


def row_axes() -> tuple[str, ...]:
    """The mesh axes that rows are divided over here: none on one device, or within a shard."""
    mesh = get_abstract_mesh()
    return () if mesh.manual_axes else tuple(a for a in mesh.auto_axes if mesh.shape[a] > 1)


def shards() -> int:
    """Into how many parts rows are divided here."""
    return math.prod(get_abstract_mesh().shape[axis] for axis in row_axes())


def divided(array: Array, axis: int) -> Array:
    """`array`, with the compiler told that `axis` runs over rows."""
    if not row_axes():
        return array
    return lax.with_sharding_constraint(array, jax.P(*[None] * (axis % array.ndim), row_axes()))


def whole(tree: Any) -> Any:
    """`tree`, with the compiler told to keep all of it on every device."""
    return lax.with_sharding_constraint(tree, jax.P()) if row_axes() else tree


def pad_rows(tree: Any, multiple: int, fill: str) -> Any:
    """Points fill up with their last row ("edge"), and weights with 0 ("constant")."""

    def pad(x: Array) -> Array:
        spare = -len(x) % multiple
        if not spare:
            return x
        filler = x[-1:] if fill == "edge" else jnp.zeros_like(x[-1:])
        return jnp.concatenate([x, jnp.broadcast_to(filler, (spare, *x.shape[1:]))])

    return jax.tree.map(pad, tree)


def over_rows(
    function: Callable[[Any, Any], tuple[Any, Any]], points: Any, weights: Any = None
) -> tuple[Any, Any]:
    """`function(points, weights)`, with each device on its own rows.

    It returns a pair: what it has for each row of `points`, and what is to be summed over rows.
    Whatever it captures, every device gets whole.
    """
    axes, n = row_axes(), len(jax.tree.leaves(points)[0])
    if not axes:
        return function(points, weights)

    @jax.shard_map(in_specs=jax.P(axes), out_specs=(jax.P(axes), jax.P()), check_vma=False)
    def local(points: Any, weights: Any) -> tuple[Any, Any]:
        by_row, total = function(points, weights)
        return by_row, lax.psum(total, axes)

    by_row, total = local(
        pad_rows(points, shards(), "edge"), pad_rows(weights, shards(), "constant")
    )
    return jax.tree.map(lambda x: x[:n], by_row), total


def across(function: Callable[[Any, Any, Any], Array], x: Any, z: Any, v: Array) -> Array:
    """`function(x, z, v)`, which has a row for each of `x` and is a sum over those of `z` and `v`.

    Each device keeps its own x, and is sent one shard of z and v at a time. They come by broadcast
    and not round a ring, so that a derivative can ask for a shard again and need not keep it.
    """
    axes, parts = row_axes(), shards()
    if not axes:
        return function(x, z, v)

    def local(x: Any, own: tuple[Any, Array]) -> tuple[Array, None]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def term(turn: Array) -> Array:
            mine = lax.axis_index(axes) == turn
            return function(x, *jax.tree.map(lambda a: lax.psum(a * mine, axes), own))

        zeros = jnp.zeros_like(jax.eval_shape(function, x, *own))
        return lax.scan(lambda total, t: (total + term(t), None), zeros, jnp.arange(parts))

    return over_rows(local, x, (pad_rows(z, parts, "edge"), pad_rows(v, parts, "constant")))[0]
