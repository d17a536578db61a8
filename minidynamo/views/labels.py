"""While torch's profiler is on, a wrapper runs as a twin of itself that labels its kernels.

The twin calls the same kernels. With the profiler off, the wrapper only reads one flag. Inductor
reads the same one, at each launch.
"""

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx
from torch.autograd import profiler

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.source import EXTRA_NAMES, Writer
from minidynamo.codegen.wrapper import symbol_sources
from minidynamo.tensors.torch_private import QuickLabel

STEP = "minidynamo step "


class Site(NamedTuple):
    """A statement of a wrapper that calls a kernel or a library."""

    name: str
    nodes: tuple[fx.Node, ...] = ()
    kernel: Kernel | None = None


UNLISTED = Site("")
"""Around work that gets no row in a profile, such as a wrapper's allocations."""

Log = list[tuple[Site, dict[str, Any]]]
logs: list[Log] = []
"""While `profile` runs, each site that is reached, with the symbols' values. Then all sites are
labelled, by their places here. It is shared with the threads of the backward pass."""


def label(site: Site, /, **symbols: Any) -> Any:
    for log in logs[-1:]:
        log.append((site, symbols))
        return QuickLabel(f"{STEP}{len(log) - 1}")
    return QuickLabel(site.name) if site.kernel else contextlib.nullcontext()


def labelled(function: Any) -> Callable:
    if not hasattr(function, "twin"):
        write, signatures = function.__globals__["__printed__"]
        kernels = {signature.name: kernel for kernel, signature in signatures.items()}
        function.twin = _twin_of(function, write, kernels)
    return function.twin


def _twin_of(function: Any, write: Writer, kernels: dict[str, Kernel]) -> Callable:
    code, tree = function.__code__, ast.parse(str(write))
    definition: Any = next(x for x in tree.body if getattr(x, "name", "") == code.co_name)
    labels = [functools.partial(label, UNLISTED)]
    graphs = {node.graph for nodes in write.nodes.values() for node in nodes if node}
    symbols = {name for graph in graphs for name in symbol_sources(graph)} & {*code.co_varnames}

    def inside_label(place: int, symbols: set[str], body: list[ast.stmt]) -> ast.stmt:
        values = ", ".join(f"{name}={name}" for name in symbols)
        block: Any = ast.parse(f"with __labels__[{place}]({values}): pass").body[0]
        block.body = []
        ast.increment_lineno(block, body[0].lineno - 1).body = body
        return block

    statements = definition.body[1:]  # Without the test that leads here.
    for place, statement in enumerate(statements):
        nodes = tuple(filter(None, write.nodes.get(statement.lineno - 1, ())))
        names = (each.id for each in ast.walk(statement) if isinstance(each, ast.Name))
        if name := next(
            filter(kernels.get, names), nodes and str(nodes[0].target).removesuffix(".default")
        ):
            labels.append(functools.partial(label, Site(name, nodes, kernels.get(name))))
            statements[place] = inside_label(len(labels) - 1, symbols, [statement])
    definition.body = [inside_label(0, set(), statements)]
    ast.increment_lineno(definition, code.co_firstlineno - definition.lineno)
    namespace = function.__globals__ | {"__labels__": labels}
    exec(compile(ast.Module([definition], []), code.co_filename, "exec"), namespace)
    return namespace[code.co_name]


EXTRA_NAMES.update(labelled=labelled, profiler=profiler)
