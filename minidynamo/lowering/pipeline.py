"""Lower a torch-level graph: record its ATen ops, clean them up, and compile them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from minidynamo import events
from minidynamo.events import timed
from minidynamo.events.lowering import GraphLowered, GraphNotLowered
from minidynamo.lowering import cleanup, graphs, run_time
from minidynamo.lowering.graphs import CannotLower, Compiler, Function, NeedsPlugin
from minidynamo.lowering.recorder import Recorder
from minidynamo.lowering.recording import Interpreter, Recording
from minidynamo.lowering.wrapper import RuntimeWrapper
from minidynamo.plugins import Table

LOWERINGS: Table[str, Callable[..., Function]] = Table("lowerings")
"""What takes over from `lower`, with its arguments: for "gradients", and for "other tracers"."""


@timed("lowering")
def lower(graph_module: GraphModule, example_inputs: Sequence[Any], compiler: Compiler) -> Function:
    """A function that does what the graph does, by way of ATen graphs that `compiler` compiles.

    It is valid under the grad mode, autocast and inference mode that hold now, and under the
    guards in the graph's `ShapeEnv`, to which lowering may add.
    """
    try:
        try:
            if "fake_mode" not in graph_module.meta:
                raise NeedsPlugin("other tracers")
            recorder = Recorder(graph_module.meta["fake_mode"])
            return compile_forward(Recording(graph_module, Interpreter(recorder)), compiler)
        except NeedsPlugin as missing:
            if not (take_over := LOWERINGS.find(missing.need)):
                raise
        return take_over(graph_module, example_inputs, compiler)
    except CannotLower as reason:
        events.emit(GraphNotLowered(*reason.args))
        return graph_module.forward


def compile_forward(recording: Recording, compiler: Compiler) -> Function:
    """Compile the recorded graph, and wrap it if the caller can observe more than new tensors."""
    graph, results = recording.builder.graph, recording.wanted()
    is_plain = recording.only_computes()
    # A wrapper may need any symbol, so those count as used.
    graph.output(results if is_plain else (*results, *recording.builder.symbols.values()))
    cleanup.clean(graph)
    cleanup.choose_layouts(graph, {})
    if is_plain:
        aten_graph = graphs.as_module(recording.mode, graph)
        events.emit(GraphLowered("aten", aten_graph))
        return compiler(aten_graph)
    wrapper = RuntimeWrapper(recording)
    wrapper.compute(graphs.work_in(graph), results, compiler, "aten")
    recording.graph_module.meta["writes_last"] = not any("in_place" in x.meta for x in graph.nodes)
    return run_time.unless_inputs_overlap(wrapper.finish(), recording)
