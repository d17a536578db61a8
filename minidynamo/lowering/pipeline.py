"""Lower a torch-level graph: record its ATen ops, compile them, and wrap the result.

recording.py      run the graph on fakes (interpreter.py), and record it without mutation
                  (recorder.py, aliases.py) as a graph of ATen ops (graphs.py)
training.py       if gradients are needed: record the backward pass too (backward.py,
                  autograd_graph.py), and split the joint graph (joint.py) at what is best
                  saved (partition.py, same_bits.py)
cleanup.py        remove dead and repeated nodes
channels_last.py  give the images between convolutions the layout that suits those
pieces.py         copy out the graphs for the compiler
wrapper.py        write the function that calls them and rebuilds what the caller can observe

On each call, run_time.py, autograd_function.py and saved_tensors.py do the rest. A double
backward takes replay.py, with replay_plan.py, tapes.py and grafting.py. edits.py makes a graph
whole again after a pass of the user's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from minidynamo import events
from minidynamo.autograd.training import compile_for_training
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.events.timing import timed
from minidynamo.lowering import cleanup, graphs, run_time
from minidynamo.lowering.graphs import CannotLower, Compiler
from minidynamo.lowering.recording import Recording
from minidynamo.lowering.wrapper import RuntimeWrapper
from minidynamo.nn.channels_last import choose_layouts
from minidynamo.tensors import FakeMode, global_state


@timed("lowering")
def lower(
    graph_module: GraphModule, example_inputs: Sequence[Any], compiler: Compiler
) -> Callable[..., Any]:
    """A function that does what the graph does, by way of ATen graphs that `compiler` compiles.

    It is valid under the grad mode, autocast and inference mode that hold now, and under the
    guards in the graph's `ShapeEnv`, to which lowering may add.
    """
    if "fake_mode" not in graph_module.meta:
        return run_time.specialised_on_inputs(
            lambda inputs: _lower(graph_module, FakeMode(), inputs, compiler), example_inputs
        )
    examples = [
        node.meta["example_value"] for node in graph_module.graph.find_nodes(op="placeholder")
    ]
    return _lower(graph_module, graph_module.meta["fake_mode"], examples, compiler)


def _lower(
    graph_module: GraphModule, mode: FakeMode, examples: Any, compiler: Compiler
) -> Callable[..., Any]:
    try:
        recording = Recording(graph_module, mode, examples, in_place=True)
        if recording.differentiable and global_state.ANOMALY_MODE.get():
            raise CannotLower("anomaly mode is active, and must see every op")
        if recording.differentiable and recording.recorder.wrote_new_tensor_in_place:
            recording = Recording(graph_module, mode, examples, in_place=False)
        if recording.differentiable:
            function = compile_for_training(recording, compiler)
        else:
            function = _compile_for_inference(recording, compiler)
    except CannotLower as reason:
        events.emit(GraphNotLowered(*reason.args))
        return graph_module.forward
    written = {each.position for each in recording.inputs if each.memory.is_written}
    if not written or len(recording.inputs) == 1:
        return function
    layouts = {each.position: each.fake.metadata for each in recording.inputs}
    return run_time.unless_inputs_overlap(function, graph_module.forward, layouts, written)


def _compile_for_inference(recording: Recording, compiler: Compiler) -> Callable[..., Any]:
    """One compiled graph, or one for each stretch between in-place ops."""
    graph, symbols = recording.builder.graph, list(recording.builder.symbols.values())
    graph.output((*recording.results.values(), *symbols))
    cleanup.clean(graph)
    choose_layouts(graph, {})
    wrapper = RuntimeWrapper.for_recording(recording)
    work = [node for node in graph.nodes if node.op == "call_function" and not graphs.is_free(node)]
    wrapper.compute(work, recording.results.values(), compiler, "aten")
    return wrapper.finish()
