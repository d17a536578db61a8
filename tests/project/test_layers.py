"""Imports between the layers point one way, and none leads into the real torch.compile."""

import ast
import importlib.util
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

FOR_EVERYONE = {
    "events",
    "errors",
    "settings",
    "markers",
    "libraries",
    "generated",
    "_runtime",
    "_tiles",
}
MAY_IMPORT = {
    "cpython": set(),
    "tensors": set(),
    "arrays": {"tensors"},
    "guards": {"tensors"},
    "tracer": {"cpython", "tensors", "arrays", "guards"},
    "rewrite": {"cpython", "tensors", "arrays", "guards", "tracer"},
    "lowering": {"tensors"},
    "codegen": {"tensors", "arrays", "lowering"},
}
REAL_COMPILER = (
    "torch._dynamo",
    "torch._inductor",
    "torch._functorch",
    "functorch",
    "torch._numpy",
)


def modules():
    """The name, package and syntax tree of each module of the product."""
    for folder, prefix in (("minidynamo", ()), ("codegen", ("minidynamo",))):
        for path in sorted((CHECKOUT / folder).rglob("*.py")):
            parts = (*prefix, *path.relative_to(CHECKOUT).with_suffix("").parts)
            yield ".".join(parts), ".".join(parts[:-1]), ast.parse(path.read_bytes())


def names_used(tree, package):
    """All that a module imports, at any depth, and what it reaches as an attribute of `torch`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
            case ast.Attribute(value=ast.Name(id="torch")):
                yield f"torch.{node.attr}"


@pytest.fixture(scope="module")
def uses():
    return [(name, used) for name, package, tree in modules() for used in names_used(tree, package)]


def layer_of(name):
    return name.split(".")[1] if name.startswith("minidynamo.") else None


def is_allowed(importer, imported):
    if imported in (None, importer):
        return True
    if importer in FOR_EVERYONE:
        return imported in FOR_EVERYONE
    if importer in MAY_IMPORT:
        return imported in MAY_IMPORT[importer] | FOR_EVERYONE
    return imported != "views" or importer in ("__init__", "__main__")


def test_every_folder_has_its_place_in_the_order():
    folders = {package.split(".")[1] for _, package, _ in modules() if "." in package}
    assert folders == {*MAY_IMPORT, "events", "views"}


def test_imports_point_one_way(uses):
    assert any((layer_of(a), layer_of(b)) == ("tracer", "guards") for a, b in uses)
    assert [(a, b) for a, b in uses if not is_allowed(layer_of(a), layer_of(b))] == []


def test_the_product_never_uses_the_real_compiler(uses):
    assert any(used == "torch.fx.GraphModule" for _, used in uses)
    forbidden = tuple(f"{name}." for name in REAL_COMPILER)
    assert [(name, used) for name, used in uses if f"{used}.".startswith(forbidden)] == []
