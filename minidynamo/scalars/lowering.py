"""Numbers from tensors in the ATen graph. The wrapper that calls the kernels computes them."""

from typing import Any

from torch.fx import Graph, Node

from minidynamo.lowering import cleanup, excerpts
from minidynamo.lowering.graphs import effects_at
from minidynamo.lowering.recording import Interpreter
from minidynamo.tensors import Effects, expression_of
from minidynamo.tensors.operators import aten, map_values


def record(interpreter: Interpreter, node: Node, args: Any) -> Any:
    """Copy a node of the torch-level graph, which keeps its symbol."""
    interpreter.blame(node)
    recorder, symbolic = interpreter.recorder, node.meta["example_value"]
    builder = recorder.builder
    function: Any = aten.item.default if node.op == "call_method" else node.target
    args = map_values(builder.number, map_values(recorder.read, args))
    name = function.__name__.partition(".")[0]
    copy = builder.append(function, args, {}, symbolic, name)
    copy.meta.update(on_data=node.meta["on_data"], effects=node.meta["on_data"])
    if symbolic is not None:
        builder.numbers[expression_of(symbolic)] = copy
    return symbolic


def fail_before_writing(graph: Graph, handed_on: Any) -> None:
    """Move what can fail to the front. All kernels after it can then write to inputs directly.

    An optimizer divides by a number for each parameter, after it has updated those before.
    """
    nodes = [x for x in graph.nodes if x.op == "call_function" and x.meta["stretch"] == 0]
    effects: dict[Node, Effects] = {node: effects_at(node) for node in nodes}
    if not any(each.written for each in effects.values()):
        return
    urgent = [node for node in nodes if cleanup.must_run(node) and not effects[node].written]
    early = set(excerpts.missing_ancestors(urgent, lambda node: node not in effects))
    for node in nodes:  # A number in between would keep two kernels apart.
        is_ready = all(x in early or x not in effects for x in node.all_input_nodes)
        if is_ready and cleanup.is_number(node):
            early.add(node)
    last = nodes[-1].next
    for node in nodes:
        if node not in early:
            last.prepend(node)


cleanup.LAYOUTS[aten.item.default.__name__] = fail_before_writing
