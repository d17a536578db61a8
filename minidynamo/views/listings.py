"""Print an FX graph as Python, with types and the user's lines (FX: `print_readable`).

FX's own printer imports sympy, which takes longer than compiling most functions.
"""

import operator
from collections.abc import Hashable
from typing import Any

import numpy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from minidynamo.events.tracing import Location, parse_stack
from minidynamo.guards.names import literal_of
from minidynamo.tensors.expressions import INFIX
from minidynamo.tracer.kinds import PluginFake
from minidynamo.views.entries import is_ours, place

SPELLINGS = {function: f"{{}} {symbol} {{}}" for function, symbol in INFIX.items()} | {
    operator.matmul: "{} @ {}",
    operator.neg: "-{}",
    operator.invert: "~{}",
}


class Words(str):
    """What a saved graph has in place of an example, or of an argument that is hidden."""

    __repr__ = str.__str__  # So that Python prints the tuples, lists and slices around them.


def quote(location: Location) -> str:
    """A line of source with its place. Code typed into `exec` or a prompt may have no source."""
    has_source = location.source and not is_ours(location)
    return f"{place(location)}: {location.source}" if has_source else place(location)


def quote_innermost(stack_trace: str | None) -> str:
    return "".join(map(quote, parse_stack(stack_trace)[-1:]))


def example_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def type_of(node: Node) -> str:
    """Such as `float32[8, 768]`, or nothing for an op that has no result."""

    def describe(value: Any) -> str:
        match value:
            case Words():
                return value
            case torch.Tensor():
                sizes = ", ".join(map(str, value.shape))
                return f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"
            case PluginFake():
                return f"{value.dtype}{'' if value.is_scalar else list(value.shape)}"
            case tuple() | list():
                return str(tuple(Words(describe(each)) for each in value))
        return "None" if value is None else type(value).__name__

    return "" if example_of(node) is None else describe(example_of(node))


def operation(node: Node) -> str:
    """The name of what a node calls, as the user would write it."""
    target = node.target
    if isinstance(target, str):
        return target
    known = torch.overrides.resolve_name(target) if isinstance(target, Hashable) else None
    name = known or getattr(target, "__name__", type(target).__name__)
    for module, prefix in ((numpy, "np"), (numpy.linalg, "np.linalg")):
        if vars(module).get(name) is target:
            return f"{prefix}.{name}"
    return name.replace("torch.nn.functional.", "F.")


def argument(value: Any) -> str:
    def leaf(value: Any) -> Words:
        if isinstance(value, Node | Words | complex):
            return Words(value)
        is_named = callable(value) and hasattr(value, "__name__")
        return Words(value.__name__ if is_named else literal_of(value))

    return str(map_aggregate(value, leaf))


def index(value: Any) -> str:
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        return ":".join("" if part is None else argument(part) for part in parts).removesuffix(":")
    if isinstance(value, tuple) and len(value) > 1:
        return ", ".join(map(index, value))
    return "..." if value is ... else argument(value)


def expression(node: Node) -> str:
    keywords = (f"{name}={argument(value)}" for name, value in node.kwargs.items())
    arguments = [*map(argument, node.args), *keywords]
    if node.op == "get_attr":
        return str(node.target)
    if node.op == "call_method":
        return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
    if node.target is operator.getitem:
        return f"{arguments[0]}[{index(node.args[1])}]"
    if node.target is operator.setitem:
        return f"{arguments[0]}[{index(node.args[1])}] = {arguments[2]}"
    if node.target is operator.pow and arguments[0].startswith("-"):
        arguments[0] = f"({arguments[0]})"
    if spelling := next((SPELLINGS[each] for each in SPELLINGS if each is node.target), None):
        return spelling.format(*arguments)
    return f"{operation(node)}({', '.join(arguments)})"


def declaration(node: Node) -> str:
    return f"{node.name}: {type_of(node)}" if type_of(node) else node.name


def statement(node: Node, target: str) -> str:
    """The node's work, assigned to `target` if there is a result."""
    return f"{target} = {expression(node)}" if node.users or type_of(node) else expression(node)


def node_in_words(node: Node) -> str:
    if node.op == "placeholder":
        return f"{declaration(node)}  # input"
    if node.op == "output":
        return f"return {argument(node.args[0])}"
    return statement(node, declaration(node))


def subgraphs(module: GraphModule) -> dict[str, GraphModule]:
    return {name: each for name, each in module.named_children() if isinstance(each, GraphModule)}


def listing(name: str, module: GraphModule) -> str:
    """The graph as a function, after those of its subgraphs."""
    inputs = [declaration(node) for node in module.graph.find_nodes(op="placeholder")]
    lines = [f"def {name}({', '.join(inputs)}):"]
    if len(lines[0]) > 96:
        lines = [f"def {name}(", *(f"    {each}," for each in inputs), "):"]
    comment = ""
    for node in module.graph.nodes:
        if node.op == "output":
            lines.append(f"    {node_in_words(node)}")
        elif node.op not in ("placeholder", "get_attr"):  # A subgraph goes by its own name.
            before, comment = comment, quote_innermost(node.stack_trace)
            if comment and node.meta.get("backward"):
                comment = f"backward of {comment}"
            if comment and comment != before:
                lines.append(f"    # {comment}")
            remark = "  # adds up two gradients" if node.meta.get("accumulates") else ""
            lines.append(f"    {node_in_words(node)}{remark}")
    inner = (listing(*each) for each in subgraphs(module).items())
    return "\n\n".join([*inner, "\n".join(lines)])
