"""Imports point one way, the core knows no plug-in, and nothing leads into torch.compile."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import networkx
import pytest

from minidynamo.plugins import PLUGINS

CHECKOUT = Path(__file__).parents[2]

# Each layer of the core may import those before it. The loose modules that remain come last.
LAYERS = [
    {"_runtime", "_tiles", "errors", "markers", "plugins", "settings", "cache.skip_rules"},
    {"events"},
    {"cpython"},
    {"tensors"},
    {"guards"},
    {"tracer"},
    {"backends"},
    {"cache", "rewrite"},
]
# The back end knows nothing of Python's frames.
BACK_END = {"lowering": {"tensors", "cpython", "events"}}
BACK_END["codegen"] = BACK_END["lowering"] | {"lowering"}
BACK_END["backends"] = BACK_END["codegen"] | {"codegen"}
LARGEST_CIRCLE = 4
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
            name = ".".join(parts).removesuffix(".__init__")
            yield name, ".".join(parts[:-1]), ast.parse(path.read_bytes())


def names_used(tree, package, with_types=True):
    """All that a module imports, at any depth, and what it reaches as an attribute of `torch`."""
    for node in ast.iter_child_nodes(tree):
        if with_types or not (
            isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        ):
            yield from names_used(node, package, with_types)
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


def part_of(name):
    """The plug-in, the folder or the loose module that a name belongs to."""
    name = f"{name.removeprefix('minidynamo.')}."
    parts = (*PLUGINS, "cache.skip_rules", name.partition(".")[0])
    return next(part for part in parts if name.startswith(f"{part}."))


@pytest.fixture(scope="module")
def imports(uses):
    """Pairs of parts. `minidynamo/__init__.py` shows type checkers the names that load lazily."""
    ours = ((a, b) for a, b in uses if b.startswith("minidynamo.") and a != "minidynamo")
    return {(part_of(a), part_of(b), a) for a, b in ours if part_of(a) != part_of(b)}


def may_import(part):
    if part in BACK_END:
        return LAYERS[0] | BACK_END[part]
    places = [place for place, layer in enumerate(LAYERS) if part in layer]
    return set().union(*LAYERS[: places[0] + 1]) if places else None


def test_every_folder_has_its_place():
    folders = {part_of(package) for _, package, _ in modules() if "." in package}
    assert folders <= {*set().union(*LAYERS), *BACK_END, *PLUGINS}
    assert folders >= set(PLUGINS)


def test_imports_point_one_way(imports):
    assert any(pair[:2] == ("tracer", "guards") for pair in imports)
    assert [(at, b) for a, b, at in imports if may_import(a) and b not in may_import(a)] == []


def test_nothing_imports_a_plugin(imports):
    """But for the one folder that the plug-ins of `codegen/` share."""
    allowed = {(f"codegen.{each}", "codegen.native") for each in ("c", "tiles", "triton")}
    assert [(at, b) for a, b, at in imports if b in PLUGINS and (a, b) not in allowed] == []


def test_no_circle_of_imports_is_large():
    trees = {name: (package, tree) for name, package, tree in modules()}
    graph = networkx.DiGraph()
    for name, (package, tree) in trees.items():
        for used in names_used(tree, package, with_types=False):
            module = used if used in trees else used.rpartition(".")[0]
            if module in trees and module != "minidynamo":
                graph.add_edge(name, module)
    assert len(graph) > 200
    circles = networkx.strongly_connected_components(graph)
    assert [each for each in circles if len(each) > LARGEST_CIRCLE] == []


CHANGES_TO_THE_CORE = """
import importlib, sys
import minidynamo.extend
from minidynamo import plugins

def state(value):
    if isinstance(value, dict) and not isinstance(value, plugins.Table):
        return [(id(key), id(item)) for key, item in value.items()]
    if isinstance(value, type):
        return state(dict(vars(value)))
    return [id(each) for each in value] if isinstance(value, list | set) else id(value)

def core():
    return {
        f"{name}.{attribute}": state(value)
        for name in CORE
        for attribute, value in vars(sys.modules[name]).items()
        if not attribute.startswith("__") and f"{name}.{attribute}" not in sys.modules
    }

for name in CORE:
    importlib.import_module(name)
assert not set(sys.modules) & set(OTHERS), set(sys.modules) & set(OTHERS)
before, entries = core(), sum(map(len, plugins.TABLES.values()))
for name in OTHERS:
    importlib.import_module(name)
assert sum(map(len, plugins.TABLES.values())) > entries
print([name for name, value in core().items() if before.get(name) != value])
"""


def test_plugins_change_nothing_but_tables():
    pytest.importorskip("triton")
    names = [name for name, _, _ in modules() if not name.endswith("__main__")]
    others = [name for name in names if part_of(name) in PLUGINS]
    lists = f"CORE, OTHERS = {[name for name in names if name not in others]}, {others}"
    command = [sys.executable, "-c", lists + CHANGES_TO_THE_CORE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stdout + done.stderr


def test_the_product_never_uses_the_real_compiler(uses):
    assert any(used == "torch.fx.GraphModule" for _, used in uses)
    forbidden = tuple(f"{name}." for name in REAL_COMPILER)
    assert [(name, used) for name, used in uses if f"{used}.".startswith(forbidden)] == []
