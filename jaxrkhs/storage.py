"""`save` and `load`, and the file format that every later version must read.

Format 2 is a `.npz` archive with no pickle in it. Its entry `jaxrkhs` is a JSON text,
`{"format": 2, "object": VALUE}`, and its other entries are the arrays. A VALUE is null, a boolean,
a number, a string, a list of VALUEs, or an object with a `"type"`:

    type                the other members
    ------------------  ----------------------------------------------------------------------
    array, numpy        entry, dtype. A JAX or a NumPy array. A dtype that NumPy lacks, such as
                        bfloat16, is stored as unsigned integers with the same bits.
    key                 entry, impl. The data of a PRNG key.
    dict                items, which maps names to VALUEs
    RBF                 lengthscale
    Matern              nu, lengthscale
    RationalQuadratic   alpha, lengthscale
    Periodic            period, lengthscale
    Laplacian           lengthscale
    Linear
    Polynomial          degree, offset, lengthscale
    Constant            value
    Precomputed         matrix
    Mapped              kernel, feature_map
    Sum, Product        left, right
    Scaled              kernel, scale
    Function,           kernel, centers, coefficients, point_axes. The last is the number of axes
    FunctionalGradient  of one point, which tells a batch from `vmap` from a single function.
    Solution            function, intercept, objective, converged, steps, error, history, state
    custom              parameters, settings. A user's kernel or feature map, whose code comes from
                        `like`. Both map paths such as "layers.0.weight" to VALUEs. Parameters are
                        restored. Settings (static fields, and the names of classes and functions)
                        are only compared with those of `like`.

Format 1 differs only in the `state` of a `Descent`: see `_from_format_1`.
"""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from . import checks, kernels
from .fitting import Solution
from .kernels import Kernel
from .kernels.base import release
from .space.function import Function, FunctionalGradient

FORMAT = 2
_HEADER = "jaxrkhs"

# These names belong to the format: they stay, whatever a class or a field comes to be called.
_TYPES: dict[str, tuple[type, tuple[str, ...]]] = {
    "RBF": (kernels.RBF, ("lengthscale",)),
    "Matern": (kernels.Matern, ("nu", "lengthscale")),
    "RationalQuadratic": (kernels.RationalQuadratic, ("alpha", "lengthscale")),
    "Periodic": (kernels.Periodic, ("period", "lengthscale")),
    "Laplacian": (kernels.Laplacian, ("lengthscale",)),
    "Linear": (kernels.Linear, ()),
    "Polynomial": (kernels.Polynomial, ("degree", "offset", "lengthscale")),
    "Constant": (kernels.Constant, ("value",)),
    "Precomputed": (kernels.Precomputed, ("matrix",)),
    "Mapped": (kernels.Mapped, ("kernel", "feature_map")),
    "Sum": (kernels.Sum, ("left", "right")),
    "Product": (kernels.Product, ("left", "right")),
    "Scaled": (kernels.Scaled, ("kernel", "scale")),
    "Function": (Function, ("kernel", "centers", "coefficients")),
    "FunctionalGradient": (FunctionalGradient, ("kernel", "centers", "coefficients")),
    "Solution": (
        Solution,
        ("function", "intercept", "objective", "converged", "steps", "error", "history", "state"),
    ),
}
_NAMES = {kind: name for name, (kind, _) in _TYPES.items()}
_PLAIN = bool | int | float | str
_ZIP_START = b"PK\x03\x04"

type Saveable = Kernel | Function | Solution


def save(path: str | os.PathLike[str], obj: Saveable) -> None:
    """Write a kernel, a function or a solution to exactly `path`, as one `.npz` archive.

    An earlier file stays whole until the new one is complete. Of a user's own kernel or feature
    map the array fields are saved, but neither its code nor what that code captures.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rk.save(f"{folder}/f.npz", rk.Function(rk.Linear(), [2.0], [3.0]))
    ...     rk.load(f"{folder}/f.npz")(10.0)
    Array(60., dtype=float32)
    """
    if not (isinstance(obj, Kernel) or type(obj) in _NAMES):
        raise TypeError(f"save takes a Kernel, a Function or a Solution, not {type(obj).__name__}.")
    if not checks.known(obj):
        raise ValueError("save needs values: call it outside jit, on arrays that this host holds.")
    arrays: dict[str, Any] = {}
    header = json.dumps({"format": FORMAT, "object": _describe(obj, "object", arrays)})
    arrays[_HEADER] = np.array(header.encode())

    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, partial)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


def load(path: str | os.PathLike[str], like: Saveable | None = None) -> Any:
    """Read what `save` wrote. Nothing in the file is ever run.

    Args:
        like: supplies the code of a user's own kernel or feature map. It is a kernel built in the
            same way, or a function or solution that has one. Its arrays' values are not used.

    It raises `ValueError` for a file that is cut, foreign or of a newer format, for a `like` that
    does not match, and for float64 arrays while x64 is off.
    """
    if isinstance(like, Solution):
        like = like.function
    if isinstance(like, Function):
        like = like.kernel
    if not isinstance(like, Kernel | None):
        raise TypeError(f"like must be a Kernel, Function or Solution, not {type(like).__name__}.")
    arrays = _read(path)
    try:
        header = json.loads(arrays[_HEADER].item())
        if header["format"] > FORMAT:
            raise ValueError(
                f"{path} has format {header['format']}, which is newer than the format {FORMAT} "
                "that this version reads. Upgrade jaxrkhs."
            )
        built = _build(header["object"], like, arrays)
        return _from_format_1(built) if header["format"] == 1 else built
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged: its description is not valid ({error!r}).") from error


def _from_format_1(obj: Any) -> Any:
    """There a run had no `distance`, and its own momentum kept the sequence ahead, not its lead."""
    if not (isinstance(obj, Solution) and "strikes" in (run := obj.state or {})):
        return obj
    here, steps, optimizer = run["coefficients"], run["steps"], run["optimizer"]
    momentum = [here, steps, *[run["damping"]] * 3]
    if [(a.shape, a.dtype) for a in optimizer] == [(a.shape, a.dtype) for a in momentum]:
        optimizer = [optimizer[0] - here, jnp.zeros_like(here), *optimizer[1:]]
    added = {"optimizer": optimizer, "distance": jnp.full_like(run["damping"], jnp.inf)}
    return dataclasses.replace(obj, state=run | added)


def _read(path: Any) -> dict[str, np.ndarray]:
    foreign = f"{path} is not a jaxrkhs file: rk.save did not write it."
    with open(path, "rb") as file:
        if not _ZIP_START.startswith(file.read(len(_ZIP_START))):
            raise ValueError(foreign)
        file.seek(0)
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if archive.zip.testzip() is not None:  # pyright: ignore[reportOptionalMemberAccess]
                    raise zipfile.BadZipFile("a checksum is wrong")
                if _HEADER in archive:
                    return dict(archive)
        except (
            zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError
        ) as error:  # fmt: skip
            raise ValueError(f"{path} is cut short (truncated) or damaged: {error}") from error
    raise ValueError(foreign)


def _describe(value: Any, place: str, arrays: dict[str, Any]) -> Any:
    """The VALUE of the format. The arrays in it are added to `arrays`, named after their place."""

    def members(items: dict[str, Any]) -> dict[str, Any]:
        return {name: _describe(item, f"{place}.{name}", arrays) for name, item in items.items()}

    if eqx.is_array(value):
        return _describe_array(value, place, arrays)
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, list):
        return [_describe(item, f"{place}.{i}", arrays) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {"type": "dict", "items": members(value)}
    if type(value) in _NAMES:
        name = _NAMES[type(value)]
        fields = {field: getattr(value, field) for field in _TYPES[name][1]}
        if isinstance(value, Function):
            fields["point_axes"] = value._axes - 1
        return {"type": name} | members(fields)
    if not callable(value) or isinstance(value, Function):
        raise TypeError(f"save cannot store {place}, which is a {type(value).__name__}.")
    parameters = members(_parameters(value))
    return {"type": "custom", "parameters": parameters, "settings": _settings(value)}


def _describe_array(value: Any, place: str, arrays: dict[str, Any]) -> dict[str, Any]:
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        arrays[place] = np.asarray(jax.random.key_data(value))
        return {"type": "key", "entry": place, "impl": str(jax.random.key_impl(value))}
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"save cannot store {place}, which holds Python objects.")
    arrays[place] = array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    kind = "array" if isinstance(value, jax.Array) else "numpy"
    return {"type": kind, "entry": place, "dtype": array.dtype.name}


def _build(node: Any, like: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The inverse of `_describe`. `like` is the part of the user's kernel that belongs here."""
    if isinstance(node, list):
        return [_build(item, None, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    name = node["type"]
    if name in ("array", "numpy", "key"):
        return _build_array(node, arrays[node["entry"]])
    if name == "dict":
        return {key: _build(item, None, arrays) for key, item in node["items"].items()}
    if name == "custom":
        return _build_custom(node, like, arrays)

    kind, fields = _TYPES[name]
    if not issubclass(kind, Kernel):
        likes = {"function": like, "kernel": like}
    elif like is None or type(like) is kind:
        likes = {field: getattr(like, field, None) for field in fields}
        _require_same({field: node[field] for field in fields}, likes)
    else:
        raise _mismatch("the kernel", name, type(like).__name__)
    values = {field: _build(node[field], likes.get(field), arrays) for field in fields}
    if issubclass(kind, Function):
        values["_axes"] = node["point_axes"] + 1
    # Not by the constructor, which would refuse a batch from `vmap` and the NaN of a failed fit.
    built = object.__new__(kind)
    for field, value in values.items():
        object.__setattr__(built, field, value)
    return built


def _build_array(node: dict[str, Any], array: np.ndarray) -> Any:
    if node["type"] == "key":
        return jax.random.wrap_key_data(jnp.asarray(array), impl=node["impl"])
    if array.dtype.kind == "u":
        array = array.view(jnp.dtype(node["dtype"]))
    if node["type"] == "numpy":
        return array
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    exact = array.dtype.kind in "iu" and np.array_equal(array.astype(narrow), array)
    if narrow != array.dtype and not exact:
        raise ValueError(
            f"The file holds {array.dtype} in {node['entry']}, which would become {narrow} while "
            "x64 is off. Call jax.config.update('jax_enable_x64', True) first, or load and use it "
            "inside `with jax.enable_x64(True):`."
        )
    return checks.on_device(array)


def _build_custom(node: dict[str, Any], like: Any, arrays: dict[str, np.ndarray]) -> Any:
    if like is None:
        name = node["settings"].get("", "a function")
        raise ValueError(
            f"The file holds a user's own kernel or feature map ({name}), and no code is ever "
            "saved. Pass like=, a kernel that is built in the same way."
        )
    _require_same(node["settings"], _settings(like))
    saved = {path: _build(item, None, arrays) for path, item in node["parameters"].items()}
    blanks = _parameters(like)
    if saved.keys() != blanks.keys():
        raise _mismatch("the list of parameters", sorted(saved), sorted(blanks))
    for path, blank in blanks.items():
        found, wanted = np.shape(saved[path]), np.shape(blank)
        if found[len(found) - len(wanted) :] != wanted:  # `vmap` adds axes in front.
            raise _mismatch(f"the shape of {path}", found, wanted)
    return jax.tree.map_with_path(lambda path, leaf: saved.get(_dotted(path), leaf), like)


def _dotted(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _parameters(part: Any) -> dict[str, Any]:
    """The leaves of a user's object that are numbers or arrays, by their path."""
    return {
        _dotted(path): leaf
        for path, leaf in jax.tree.leaves_with_path(part)
        if eqx.is_array(leaf) or isinstance(leaf, int | float | jax.ShapeDtypeStruct)
    }


def _settings(part: Any) -> dict[str, Any]:
    """All else about a user's object that can be written down."""

    def walk(node: Any, *path: Any) -> Iterator[tuple[str, Any]]:
        place, children = ".".join(map(str, path)), {}
        if isinstance(node, _PLAIN):
            yield place, node
        elif isinstance(node, dict | list | tuple):
            children = node if isinstance(node, dict) else dict(enumerate(node))
            yield place, f"{len(node)} items"
        elif isinstance(node, functools.partial):
            yield place, "partial"
            children = {"func": node.func, "args": node.args, "keywords": node.keywords}
        elif dataclasses.is_dataclass(node) and not isinstance(node, type):
            yield place, type(node).__name__
            children = {f.name: getattr(node, f.name, None) for f in dataclasses.fields(node)}
        elif callable(node) and hasattr(node, "__name__"):
            yield place, node.__name__
        for name, child in children.items():
            yield from walk(child, *path, name)

    parameters = _parameters(part)
    return {place: value for place, value in walk(release(part)) if place not in parameters}


def _require_same(saved: dict[str, Any], given: dict[str, Any]) -> None:
    """Only what both sides have is compared, so a class that gains a setting still loads."""
    for place, value in saved.items():
        other = given.get(place)
        if isinstance(value, _PLAIN) and isinstance(other, _PLAIN) and value != other:
            raise _mismatch(place or "the class or function", value, other)


def _mismatch(what: str, saved: Any, given: Any) -> ValueError:
    return ValueError(
        f"like does not match the file: {what} is {saved} in the file, but {given} in like."
    )
