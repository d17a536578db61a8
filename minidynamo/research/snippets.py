"""Record some torch calls as a functional ATen graph, and put that into another (`make_fx`)."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from minidynamo.lowering import cleanup, graphs
from minidynamo.lowering.graphs import CannotLower, is_tensor, metadata_of, value_of
from minidynamo.lowering.recorder import Recorder
from minidynamo.lowering.recording import Interpreter
from minidynamo.tensors import FakeMode, FakeTensor, hint_of
from minidynamo.tensors.operators import aten, name_of, tensors_in, values_in

_TAGS = ("stack_trace", "modules", "captured", "stretch", "checkpoint", "backward")
_OVERWRITES = ("copy_", "fill_", "zero_", "bernoulli_")


def tags_of(node: Node) -> dict[str, Any]:
    """What a new node takes over from the one whose place it has."""
    return {tag: node.meta[tag] for tag in _TAGS if tag in node.meta}


class _Recorder(Recorder):
    stops_gradients = False

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.stops_gradients |= not torch.is_grad_enabled()
        return super().run_op(op, args, kwargs)

    def accept_gradient(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Autograd gets its turn when the graph runs."""

    def _call_twin(self, op: Any, args: Any, kwargs: Any, targets: Any) -> Any:
        """What is overwritten gets a gradient of zero, and not None, so it must stay an operand."""
        new = super()._call_twin(op, args, kwargs, targets)
        if new and name_of(op) in _OVERWRITES and args[0].requires_grad:
            return self.builder.call(aten.copy.default, self.read(args[0]), new)
        return new


def record(
    mode: FakeMode, run: Callable[..., Any], inputs: Iterable[tuple[str, Any]]
) -> GraphModule:
    """The graph of `run(interpreter, *inputs)`. Its last inputs are `meta["constants"]`."""
    recorder, outer, mode.observer = _Recorder(mode, write_in_place=False), mode.observer, None
    builder, nodes, values = recorder.builder, [], []
    builder.tags["verbatim"] = True  # Autograd is yet to run, so `detach` has to stay an op.
    try:
        for name, x in inputs:
            values.append(mode.from_real(x) if isinstance(x, torch.Tensor) else x)
            nodes.append(recorder.add_input(name, values[-1]))
            nodes[-1].meta["requires_grad"] = getattr(x, "requires_grad", False)
        builder.find_symbols(nodes)
        mode.observer = recorder
        returned = run(Interpreter(recorder), *values)
    finally:
        mode.observer = outer
    writes = (recorder.alias_of(x).memory.is_written for x in tensors_in(values))
    if any(writes) or recorder.wrote_new_tensor_in_place:
        raise CannotLower("it writes in place, and no functional op can stand for that")
    builder.graph.output(tuple(builder.number(recorder.read(x)) for x in values_in(returned)))
    builder.graph.eliminate_dead_code(lambda x: x.op != "call_function" or cleanup.must_run(x))
    for node in builder.graph.nodes:
        follow_gradient(node)
    module = graphs.as_module(mode, builder.graph)
    module.meta.update(constants=[*recorder.constants.values()], returned=returned)
    module.meta["stops_gradients"] = recorder.stops_gradients
    return module


def follow_gradient(node: Node) -> None:
    """Attention and `matmul` choose their ATen ops by whether a gradient is needed."""
    if node.op.startswith("call") and node.target is not aten.detach.default:
        is_inexact = any(x.is_floating_point() for x in tensors_in(node.meta.get("val")))
        follows = any(each.meta.get("requires_grad") for each in node.all_input_nodes)
        node.meta["requires_grad"] = follows and is_inexact and torch.is_grad_enabled()


def as_it_is(number: Any) -> Any:
    return number


def example_of(node: Any, number: Callable[[Any], Any] = as_it_is) -> Any:
    """What to record on in the place of a node, with `number` applied to its symbols."""
    if not isinstance(value := value_of(node), FakeTensor):
        return number(value)
    return value.fake_mode.make_input(
        value.metadata.map(number), bool(node.meta.get("requires_grad"))
    )


def symbolic_inputs(graph: Graph) -> list[Node]:
    """From these, every symbol of the graph can be had."""
    return [
        x
        for x in graph.find_nodes(op="placeholder")
        if (metadata_of(x).is_symbolic if is_tensor(x) else hint_of(value_of(x)) is not value_of(x))
    ]


def insert(snippet: GraphModule, inputs: Sequence[Any], place: Node) -> list[Any]:
    """Copy it in before a node, and give its results."""
    if snippet.meta["constants"]:
        raise ValueError("it makes a constant tensor")
    graph, tags = place.graph, tags_of(place)
    copies = dict(zip(snippet.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(place):
        for node in snippet.graph.nodes:
            if node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                kept = node.meta.keys() & {"val", "effects", "requires_grad"}
                copies[node].meta = {key: node.meta[key] for key in kept} | tags
    return values_in(map_arg(snippet.graph.output_node().args, copies.__getitem__))
