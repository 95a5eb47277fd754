"""Imports point one way, and stay within the public API of JAX and Equinox."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("checks", "progress", "iteration", "tracing", "kernels", "pairwise", "linalg", "space"),
    *("solvers", "fitting", "selection", "storage", "__init__", "estimators"),
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in sorted(ROOT.glob("jaxrkhs/**/*.py"))
}


def imports(module):
    """The full name of all that a module imports, inside its functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def source(name):
    """Our module that holds `name`."""
    candidates = name, f"{name}.__init__", (parent := name.rpartition(".")[0]), f"{parent}.__init__"
    return next(candidate for candidate in candidates if candidate in MODULES)


OURS = {m: {source(name) for name in imports(m) if name.startswith("jaxrkhs")} for m in MODULES}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    used = {name.split(".")[1] for m in OURS if m.split(".")[1] == layer for name in OURS[m]}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_every_module_has_a_layer_and_none_is_in_a_cycle():
    assert {module.split(".")[1] for module in MODULES} == set(LAYERS)
    assert len(list(TopologicalSorter(OURS).static_order())) == len(MODULES)


def test_nothing_private_is_imported():
    names = {name for module in MODULES for name in imports(module)}
    assert [name for name in names if "._" in name or ".internal" in name] == []
