"""Passes on the ATen ops of the forward pass, before autograd has seen them.

Such a graph cannot say all that the traced one does: it has no grad mode, no hooks and no writes.
So the traced graph is cut at those, and each *part* between them becomes a higher-order op. When
lowering reaches one, it is recorded by itself and edited, and the result runs in its place.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from minidynamo import markers
from minidynamo.lowering import graphs
from minidynamo.lowering.recording import HIGHER_ORDER_OPS
from minidynamo.research import snippets
from minidynamo.tensors import FakeTensor, Storage, torch_private
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tensors.operators import aten, tensors_in

# These tell autograd something that no ATen op does.
_FOR_AUTOGRAD = ("requires_grad", "requires_grad_", "detach_", "data")


def run_part(body: GraphModule, *args: Any) -> Any:
    """The op. A call that is left to eager runs what was traced."""
    return body(*args)


class Part:
    def __init__(self, edit: Callable[[GraphModule], Any]) -> None:
        self.edit = edit
        self.edited: Any = None
        self.others: list[Any] = []
        """The inputs of the edited graph that the op is not given: symbols and constants."""

    def record(self, interpreter: Any, body: GraphModule, args: Any) -> None:
        symbols = interpreter.recorder.builder.symbols.values()
        names = (node.name for node in body.graph.find_nodes(op="placeholder"))
        inputs = [*zip(names, args, strict=True), *((x.name, x.meta["val"]) for x in symbols)]
        self.edited = snippets.record(
            interpreter.mode, lambda inner, *given: inner.run(body, given[: len(args)]), inputs
        )
        self.others = [*map(graphs.value_of, symbols), *self.edited.meta["constants"]]
        self.edit(self.edited)
        for node in self.edited.graph.nodes:
            node.meta["example_value"] = node.meta.get("val")
            node.target = _DIFFERENTIABLE.get(node.target, node.target)
        self.edited.recompile()

    def play(self, args: Any, kwargs: Any, evaluate: Callable[[Any], Any]) -> Any:
        """As a tape does, for the forward pass that a double backward runs again."""
        with torch_private.without_autocast():
            return self.edited(*args[1:], *map(evaluate, self.others))


def _copy(like: torch.Tensor, source: torch.Tensor, *options: Any) -> torch.Tensor:
    return like.new_empty_strided(like.shape, like.stride()).copy_(like).copy_(source)


def _rrelu(x: torch.Tensor, noise: torch.Tensor, *options: Any) -> Any:
    return aten.rrelu_with_noise(x, noise := noise.clone(), *options), noise


# The first has no derivative, and that of the second reads the noise before it is drawn.
_DIFFERENTIABLE = {aten.copy.default: _copy, aten.rrelu_with_noise_functional.default: _rrelu}


def record_part(interpreter: Any, body: GraphModule, *args: Any) -> Any:
    if interpreter.tags.get("backward"):  # It is in a hook, or in the backward of a Function.
        return interpreter.run(body, args)
    part: Part = body.meta["part"]
    if part.edited is None:  # Lowering may start over, but a pass sees each part once.
        part.record(interpreter, body, args)
    if hasattr(interpreter, "tapes"):
        interpreter.tapes[interpreter.node] = part
    with torch_private.without_autocast():  # Its casts are among the ops now.
        return interpreter.run(part.edited, (*args, *part.others))


HIGHER_ORDER_OPS[run_part] = record_part


def in_parts(traced: GraphModule, edit: Callable[[GraphModule], Any]) -> GraphModule:
    """A graph that does the same, but whose lowering lets `edit` change each part."""
    copy = graphs.copy_of(traced)
    for module in [each for each in copy.modules() if isinstance(each, GraphModule)]:
        for number, nodes in enumerate([*filter(None, _parts_of(module.graph))]):
            setattr(module, f"part_{number}", body := _cut_out(nodes, f"part_{number}"))
            body.meta["part"] = Part(edit)
        module.recompile()
    copy.meta = traced.meta  # Lowering leaves notes for the driver there.
    return copy


def _parts_of(graph: Graph) -> Iterator[dict[Node, None]]:
    part: dict[Node, None] = {}
    made: dict[Storage, Node] = {}
    for node in graph.nodes:
        # A write can be made functional if it goes straight to a tensor that the part has made.
        written = [x for x in graphs.effects_at(node).written if x in made or x.is_input]
        makers = [None if each.is_input else made[each] for each in written]
        target = _value(next(iter(node.args), None))
        is_functional = all(x in part and _value(x) is target for x in makers)
        for fake in tensors_in(_value(node)):
            made.setdefault(fake.fake_storage, node)
        if is_functional and _only_computes(node, part):
            part[node] = None
        else:
            yield part
            part = {}


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _only_computes(node: Node, part: dict[Node, None]) -> bool:
    given, value = [_value(x) for x in node.all_input_nodes if x not in part], _value(node)
    is_op = tensors_in(value) or isinstance(value, SYMBOLIC) or graphs.effects_at(node).written
    words = (node.target, *node.args, *node.kwargs)
    return (
        node.op in ("call_function", "call_method")
        and bool(is_op or node.target is operator.getitem)  # An item may be None.
        and all(isinstance(each, (FakeTensor, int, float, *SYMBOLIC)) for each in given)
        and not any(getattr(each, "__name__", each) in _FOR_AUTOGRAD for each in words)
        and not (node.target in HIGHER_ORDER_OPS or id(node.target) in markers.allowed_in_graph)
        and "on_data" not in node.meta
    )


def _cut_out(nodes: dict[Node, None], name: str) -> GraphModule:
    """Move the nodes into a graph of their own, and call that by this name."""
    inputs = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes)
    outputs = [node for node in nodes if node.users.keys() - nodes.keys()]
    body, last = Graph(), next(reversed(nodes))
    copies = {node: body.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in outputs))
    with (graph := last.graph).inserting_before(last):
        call = graph.call_function(run_part, (graph.create_node("get_attr", name), *inputs))
        for place, node in enumerate(outputs):
            item = graph.call_function(operator.getitem, (call, place))
            node.replace_all_uses_with(item, lambda user: user not in nodes, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)
    return GraphModule({}, body)
