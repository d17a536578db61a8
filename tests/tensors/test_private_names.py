"""Find each private name of torch's in the product's source, and check that this torch has it.

The other `test_private_*.py` hold what those names are taken to do.
"""

import _abc
import ast
import functools
import importlib
import os
import re
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch

import minidynamo.codegen
from minidynamo.tensors import inference, numbers, operators, torch_private

PACKAGES = {each.__name__: Path(each.__file__).parent for each in (minidynamo, minidynamo.codegen)}
TAKE_NAMES_OF_OPS = {"overloads", "size_rule", "view_rule"}


@functools.cache
def nodes():
    """Every node of every file's syntax tree, with its place."""
    return [
        (f"{path.relative_to(folder.parent)}:{getattr(node, 'lineno', 0)}", node)
        for folder in PACKAGES.values()
        for path in sorted(folder.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def dotted(node):
    if isinstance(node, ast.Attribute):
        return [*dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else None]


ROOTS = {"torch": ["torch"], "_C": ["torch", "_C"], "aten": ["torch", "ops", "aten"]}
ROOTS["fx"] = ["torch", "fx"]


def paths_into_torch():
    for place, node in nodes():
        if isinstance(node, ast.Attribute) and (path := dotted(node))[0] in ROOTS:
            yield place, ROOTS[path[0]] + path[1:]
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torch":
            yield from ((place, [*node.module.split("."), each.name]) for each in node.names)
        elif isinstance(node, ast.Import):
            paths = (each.name.split(".") for each in node.names)
            yield from ((place, path) for path in paths if path[0] == "torch" and path[1:])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # Generated code.
            for text in re.findall(r"\btorch\._C(?:\.\w+)+", node.value):
                yield place, text.split(".")


def exists(path):
    found = torch
    for count, name in enumerate(path[1:], 2):
        try:
            if not hasattr(found, name):
                importlib.import_module(".".join(path[:count]))
            found = getattr(found, name)
        except ImportError:
            return False
    return True


def test_private_paths_into_torch_exist():
    paths = [(place, path) for place, path in paths_into_torch() if any(map(is_private, path))]
    assert len(paths) > 50
    assert not [f"{place}: {'.'.join(path)}" for place, path in paths if not exists(path)]


def is_a_secret_of_torch(path):
    """The ops in `torch.ops` are held by their schemas, and the `_foreach_` ones are documented."""
    return path[1] != "ops" and not path[1].startswith("_foreach_") and any(map(is_private, path))


def test_private_names_live_in_one_file():
    places = [place for place, path in paths_into_torch() if is_a_secret_of_torch(path)]
    places += [place for place, name in private_attributes() if not is_of_python(name)]
    assert len(places) > 50
    assert not [place for place in places if "torch_private.py" not in place]


def names_that_we_define():
    names = set()
    for _, node in nodes():
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(dotted(node)[-1])
        elif isinstance(node, ast.Dict):
            names |= {key.value for key in node.keys if isinstance(key, ast.Constant)}
    stubs = [path.read_text() for folder in PACKAGES.values() for path in folder.glob("*.pyi")]
    return names | set(re.findall(r"\w+", "".join(stubs)))


def identity(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def private_attributes():
    """Those that are read from some object, and that the product does not define itself."""
    ours = names_that_we_define()
    for place, node in nodes():
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            if dotted(node)[0] not in {*ROOTS, "np", "numpy"}:
                yield place, node.attr


def is_of_python(name):
    owners = [namedtuple("Point", ""), re.IGNORECASE, _abc, sys, os]
    return name == "_at_fork_reinit" or any(hasattr(each, name) for each in owners)  # Not Windows.


def test_private_attributes_of_torchs_objects_exist():
    """For `tensor._version`, the source does not say whose attribute it is. So try each kind."""
    tensor = torch.ones(1, requires_grad=True) * 2
    of_torch = [tensor, tensor.grad_fn, torch.ops.aten.add.Tensor, torch.nn.Module()]
    of_torch += [torch.autograd.forward_ad, torch.fx.Graph(), torch._C._autograd, torch._C]
    of_torch += [torch.library.custom_op("private_names::op", identity, mutates_args=())]
    unknown = [
        f"{place}: {name}"
        for place, name in private_attributes()
        if not is_of_python(name) and not any(hasattr(each, name) for each in of_torch)
    ]
    assert not unknown


@pytest.mark.needs("nn")
def test_the_ops_that_tables_name_exist():
    """A table skips a name that this torch lacks, so a renamed op would lose its rule unnoticed."""
    names = [*operators._UNDECLARED_VIEWS, *operators._UNDECLARED_WRITERS, *inference._UNTAGGED]
    for _, node in nodes():
        if isinstance(node, ast.Call) and dotted(node.func)[-1] in TAKE_NAMES_OF_OPS:
            if node.args and isinstance(node.args[0], ast.Constant):
                names += node.args[0].value.split()
    assert len(names) > 300
    assert not [name for name in names if not operators.overloads(name)]


@pytest.mark.parametrize(
    "file, function",
    [
        ("autograd/graph.py", "_engine_run_backward"),
        ("_dynamo/decorators.py", "graph_break"),
        ("_dynamo/eval_frame.py", "_fn"),
        ("_dynamo/external_utils.py", "nonrecursive_disable_wrapper"),
        ("_dynamo/external_utils.py", "is_compiling"),
    ],
)
def test_functions_that_the_tracer_knows_by_file_and_name_exist(file, function):
    assert f"def {function}(" in (Path(torch.__file__).parent / file).read_text(encoding="utf-8")


def test_symbolic_numbers_have_the_methods_that_torchs_cpp_calls():
    roots = (Path(torch.__file__).parent, Path(sys.base_prefix))  # pip's place, and conda's.
    paths = (root / "include/torch/csrc/utils/python_symnode.h" for root in roots)
    header = next(filter(Path.exists, paths))
    source = header.read_text(encoding="utf-8")
    called = {*re.findall(r'attr\("(\w+)"\)', source), *re.findall(r"SymNode (\w+)\(", source)}
    assert "guard_int" in called
    # Fake tensors answer questions about layout themselves. The rest are no methods of a node.
    unasked = re.compile("contiguous|channels_last|non_overlapping|^dispatch_|^n$|^hint$")
    assert not [n for n in called if not hasattr(numbers.Node, n) and not unasked.search(n)]


def test_each_wrapper_of_a_private_name_has_a_test_of_its_behaviour():
    files = Path(__file__).parent.glob("test_private_*.py")
    tests = "".join(path.read_text(encoding="utf-8") for path in files)
    tree = ast.parse(Path(torch_private.__file__).read_text(encoding="utf-8"))
    names = [each.name for each in tree.body if isinstance(each, ast.FunctionDef)]
    targets = [each.targets[0] for each in tree.body if isinstance(each, ast.Assign)]
    names += [name.id for each in targets for name in getattr(each, "elts", [each])]
    names = [name for name in names if not is_private(name)]
    assert not [name for name in names if not re.search(rf"private\.{name}\b", tests)]
