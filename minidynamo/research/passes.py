"""The user's own passes (Inductor: `pre_grad_custom_pass` and `post_grad_custom_post_pass`)."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from minidynamo.backends import compiler_for
from minidynamo.errors import blaming
from minidynamo.events import timed
from minidynamo.lowering import graphs, lower
from minidynamo.lowering.graphs import Compiler, Function
from minidynamo.research import edits, forward_passes

Pass = Callable[[Any], Any]


def run_passes(module: GraphModule, level: str, passes: Sequence[Pass]) -> list[GraphModule]:
    """Edit a graph in place, so that the views show what is compiled. Returns its history: the
    graph before each pass, and after the last."""
    history = []
    for each in passes:
        with timed("passes"):
            history.append(before := graphs.copy_of(module))
            with blaming(f"the {level} pass", each):
                for part in [*module.modules()]:  # The body of a checkpoint is a graph of its own.
                    if isinstance(part, GraphModule):
                        _adopt(part, each(part))
                if compiler_for(before):
                    _note_changes(before, module)
                else:
                    edits.repair(before, module, is_aten=level != "torch")
                if level == "joint":
                    edits.sort_into_stages(before.graph, module.graph)
    return [*history, module]


def lower_with_passes(
    forward: Sequence[Pass],
    joint: Sequence[Pass],
    compiler: Compiler,
    graph: GraphModule,
    example_inputs: Sequence[Any],
) -> Function:
    graph.meta["edit_joint"] = joint and (lambda module: run_passes(module, "joint", joint))
    if forward:
        graph = forward_passes.in_parts(graph, lambda part: run_passes(part, "forward", forward))
    return lower(graph, example_inputs, compiler)


def _note_changes(before: GraphModule, after: GraphModule) -> None:
    """Only the tracer knows what a NumPy call gives and writes, and kernels depend on that."""
    after.graph.lint()
    old, new = ([*map(graphs.call_of, each.graph.nodes)] for each in (before, after))
    if old != new:
        after.meta["has_unknown_calls"] = True
    for node, model in edits.counterparts(before.graph, after.graph).items():
        node.meta = model.meta | node.meta


def _adopt(module: GraphModule, result: Any) -> None:
    result = getattr(result, "graph_module", result)  # As in FX's `PassResult`.
    if isinstance(result, GraphModule):
        for node in result.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                name = node.target.partition(".")[0]
                setattr(module, name, getattr(result, name))
        result = result.graph
    if not isinstance(result, Graph | None):
        raise TypeError(f"it must return a GraphModule or None, not {type(result).__name__}")
    module.graph = result or module.graph  # This also compiles it again.
