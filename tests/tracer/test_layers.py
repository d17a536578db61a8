"""The tracer's modules form layers, and few of them import each other in a circle."""

import ast
from pathlib import Path

import networkx
import pytest

from minidynamo import tracer

FOLDER = Path(tracer.__file__).parent
LARGEST_CIRCLE = 4

# A module imports only from its own layer and from those before it.
LAYERS = {
    "state": "values breaks trace journal lifetimes registry kinds torch_callables",
    "contents": "reading numbers tensor_inputs objects sequences mappings data exceptions",
    "torch": "graph torch_state patches effects tensor_ops",
    "protocols": "calls attributes operators iteration",
    "interpreter": "models opcodes frame root",
}
RANKS = {name: rank for rank, names in enumerate(LAYERS.values()) for name in names.split()}


def name_of(path):
    return ".".join(path.relative_to(FOLDER).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in FOLDER.rglob("*.py") if path != FOLDER / "__init__.py"}


def imported_by(node):
    """The names that this code may import when it runs, inside functions too."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            children = node.orelse
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            assert not node.level
            return [f"{node.module}.{alias.name}" for alias in node.names]
        case _:
            children = ast.iter_child_nodes(node)
    return [name for child in children for name in imported_by(child)]


def module_of(imported):
    name = imported.removeprefix("minidynamo.tracer.")
    return name if name in MODULES else name.rpartition(".")[0]


@pytest.fixture(scope="module")
def imports():
    graph = networkx.DiGraph()
    for name, path in MODULES.items():
        for imported in imported_by(ast.parse(path.read_text(encoding="utf-8"))):
            if imported.startswith("minidynamo.tracer."):
                graph.add_edge(name, module_of(imported))
    assert graph.has_edge("root", "opcodes") and set(graph) <= set(MODULES)
    return graph


def test_every_module_has_a_layer():
    assert {name.partition(".")[0] for name in MODULES} == set(RANKS)


def test_no_module_imports_from_a_later_layer(imports):
    rank = {name: RANKS[name.partition(".")[0]] for name in MODULES}
    assert [edge for edge in imports.edges if rank[edge[0]] < rank[edge[1]]] == []


def test_circles_of_imports_are_small(imports):
    circles = networkx.strongly_connected_components(imports)
    assert [sorted(each) for each in circles if len(each) > LARGEST_CIRCLE] == []
