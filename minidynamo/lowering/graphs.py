"""Build graphs of ATen ops, and ask simple questions about their nodes.

The stages of lowering tell each other things through a node's `meta`:

    val          its fake value
    effects      what it does besides computing that
    stack_trace  the user's lines that caused it
    modules      the `nn.Module`s that it ran in
    stretch      a number that goes up around each in-place op, and with each backward graph
    checkpoint   the number of the checkpoint that it lies in, or None
    in_place     it is left as the write that it is, and runs by itself
    backward     it belongs to the backward pass
    result       the caller gets this very tensor
    read_only    it is a view through which nobody may write
    on_data      it reads a number from a tensor, or computes on one; this function spells it
    exposed      its memory may be written to later
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from minidynamo.tensors import Expr, FakeMode, FakeTensor, Storage, operators, torch_private
from minidynamo.tensors.effects import NO_EFFECTS, Effects, effects_of
from minidynamo.tensors.fake_tensor import Metadata
from minidynamo.tensors.numbers import SYMBOLIC, calculate, expression_of, hint_of
from minidynamo.tensors.operators import aten, map_values, overloads
from minidynamo.tensors.torch_private import LazyGraphModule, OpOverload

Function = Callable[..., Any]
Compiler = Callable[[GraphModule], Function]

STRIDED_VIEWS = frozenset(
    overloads("""view.default _unsafe_view.default _reshape_alias alias detach expand permute t
    transpose.int squeeze unsqueeze slice.Tensor select.int diagonal.default unfold split.Tensor
    split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes.default unbind.int""")
)
"""The views that differ from their base in nothing but sizes, strides and offset."""


class CannotLower(Exception):
    """No compiled graph would be exact, so the graph must run as it is."""


class NeedsPlugin(CannotLower):
    def __init__(self, need: str) -> None:
        super().__init__(f"it needs a plug-in for {need}")
        self.need = need


class AtenGraphBuilder:
    """Appends nodes, each with its fake value in `meta["val"]` and with the current `tags`."""

    def __init__(self, mode: FakeMode) -> None:
        self.mode = mode
        self.graph = Graph()
        self.tags: dict[str, Any] = {"stretch": 0, "stack_trace": None, "checkpoint": None}
        self.symbols: dict[Expr, Node] = {}
        self.numbers: dict[Expr, Node] = {}
        """The nodes of expressions, and of the symbols that are read from tensors."""

    def append(self, function: Any, args: Any, kwargs: Any, value: Any, name: str) -> Node:
        node = self.graph.create_node("call_function", function, args, kwargs, name)
        node.meta.update(self.tags, val=value)
        return node

    def placeholder(self, name: str, value: Any) -> Node:
        if isinstance(value, Metadata):
            value = FakeTensor(self.mode, value, Storage(is_input=True))
        node = self.graph.create_node("placeholder", name, name=name)
        node.meta.update(self.tags, val=value)
        node.target = node.name
        return node

    def find_symbols(self, placeholders: list[Node]) -> None:
        """Give each symbol a node: the input that it is, or the size of one."""
        for node in placeholders:
            if isinstance(node.meta["val"], SYMBOLIC):
                self.symbols.setdefault(expression_of(node.meta["val"]), node)
        for node in filter(is_tensor, placeholders):
            for dim, size in enumerate(node.meta["val"].shape):
                if isinstance(size, SYMBOLIC) and expression_of(size) not in self.symbols:
                    read = self.append(aten.sym_size.int, (node, dim), {}, size, "size")
                    self.symbols[expression_of(size)] = read

    def number(self, value: Any) -> Any:
        """The node that computes a symbolic number from the symbols. Other values pass through."""
        if not isinstance(value, SYMBOLIC):
            return value
        return expression_of(value).evaluate(self.symbol, self._arithmetic, self.numbers)

    def symbol(self, name: str) -> Node:
        symbol = self.mode.shape_env.symbols[name]
        return self.symbols.get(symbol) or self.numbers[symbol]

    def _arithmetic(self, function: Any, *operands: Any) -> Node:
        value = calculate(function, *map(value_of, operands))
        return self.append(function, operands, {}, value, function.__name__)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Append an op. Returns its node, or a list of nodes if it has several results."""
        value = self.mode.run_op(op, *map_values(value_of, (args, kwargs)))
        return self.record(op, args, kwargs, value)

    def record(self, op: Any, args: Any, kwargs: Any, value: Any) -> Any:
        """`call`, when the value is known."""
        effects = effects_of(op, *map_values(value_of, (args, kwargs)))
        args, kwargs = map_values(self.number, (args, kwargs))
        node = self.append(op, args, kwargs, value, op.overloadpacket.__name__)
        node.meta["effects"] = effects
        return self._unpack(node)

    def _unpack(self, node: Node) -> Any:
        value = node.meta["val"]
        if not isinstance(value, tuple | list):
            return node
        return [
            self._unpack(self.append(operator.getitem, (node, place), {}, each, "getitem"))
            if isinstance(each, FakeTensor | tuple | list)
            else each
            for place, each in enumerate(value)
        ]

    def empty_like(self, metadata: Metadata) -> Node:
        options = {"dtype": metadata.dtype, "device": metadata.device}
        return self.call(
            aten.empty_strided.default, [*metadata.size], [*metadata.stride], **options
        )


def as_module(mode: FakeMode, graph: Graph) -> GraphModule:
    """Its Python code is generated only if someone runs or reads it."""
    graph_module = torch_private.forgetful(LazyGraphModule(torch.nn.Module(), graph))
    graph_module.meta["fake_mode"] = mode
    return graph_module


def copy_of(module: GraphModule) -> GraphModule:
    """A graph that later edits leave alone. Its nodes have the same names and fake values."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = torch_private.forgetful(GraphModule(module, graph))
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            setattr(copy, name, copy_of(child))
    copy.meta.update(module.meta)
    return copy


def call_of(node: Node, name: Any = lambda node: node.name) -> tuple[Any, str]:
    """What a node computes, in a form that can be compared with that of another graph's."""
    return node.target, repr(map_arg((node.args, node.kwargs), name))


def value_of(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument


def metadata_of(node: Node) -> Metadata:
    return node.meta["val"].metadata


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), FakeTensor)


def bytes_of(node: Node) -> int:
    metadata = metadata_of(node).map(hint_of)
    return metadata.numel * metadata.dtype.itemsize


def effects_at(node: Node) -> Effects:
    return node.meta.get("effects", NO_EFFECTS)


def maker_of(node: Node) -> Node:
    """The node that computes a value: `node` itself, unless it only picks from a tuple."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def op_behind(node: Node) -> Any:
    """None for inputs and numbers."""
    op = maker_of(node).target
    return op if isinstance(op, OpOverload) else None


def is_view(node: Node) -> bool:
    op = op_behind(node)
    return op is not None and operators.is_view(op)


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (int, float, *SYMBOLIC))


def is_free(node: Node) -> bool:
    """Views and arithmetic on sizes cost nothing, so each graph that needs one makes its own."""
    is_own = node.op == "placeholder" or node.meta.get("result") or "on_data" in node.meta
    return not is_own and (is_number(node) or is_view(node))


def work_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and not is_free(node)]


def owner_of(node: Node) -> Node:
    """The node whose memory a view looks at."""
    while is_view(node) and not node.meta.get("result"):
        node = node.all_input_nodes[0]
    return node


def mark(node: Node, flag: str) -> None:
    """Mark a "result", or a node that is "exposed". Then nothing may rely on its contents."""
    node.meta[flag] = True
    if (is_view(node) and not node.meta.get("read_only")) or node.target is operator.getitem:
        mark(node.all_input_nodes[0], "exposed")
