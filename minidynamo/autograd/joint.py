"""Split the joint graph into one forward graph and a backward graph for each stage."""

import functools
from typing import Any

from torch.fx import Graph, Node

from minidynamo import events
from minidynamo.autograd import partition, saving
from minidynamo.autograd.backward import Backward, Stage
from minidynamo.events.lowering import GraphLowered, GraphPartitioned, SavedTensor
from minidynamo.lowering import cleanup, excerpts, graphs
from minidynamo.lowering.excerpts import Excerpt, Nodes
from minidynamo.lowering.graphs import Function, metadata_of
from minidynamo.lowering.recording import Recording


def split(backward: Backward) -> tuple[list[Node], list[Node], list[Excerpt]]:
    """The nodes of the forward pass, those that it must hand on, and a graph for each stage."""
    recording = backward.recording
    _clean(recording, backward)
    bodies: dict[int, Nodes] = {stage.stretch: {} for stage in backward.stages}
    forward_nodes: Nodes = {}
    for node in graphs.work_in(recording.builder.graph):
        bodies.get(node.meta["stretch"], forward_nodes)[node] = None
    backward_nodes = [node for body in bodies.values() for node in body]
    gradients = [node for stage in backward.stages for node in stage.gradients()]
    written = {each.placeholder: each.memory for each in recording.written_inputs()}
    cut = functools.partial(
        partition.choose_saved, forward_nodes, backward_nodes, gradients, written
    )
    saved = dict.fromkeys(saving.choose(forward_nodes, cut))

    stages = [_extract(recording, each, bodies[each.stretch], saved) for each in backward.stages]
    if events.watching():
        _report(recording, saved, stages, partition.forward_values_used(backward_nodes, gradients))
    outputs = [*recording.wanted(), *saved]
    # What only the backward pass needs, and recomputes, is not computed by the forward pass.
    wanted = [*outputs, *filter(cleanup.must_run, forward_nodes)]
    needed = set(excerpts.missing_ancestors(wanted, lambda _: False))
    return [node for node in forward_nodes if node in needed], outputs, stages


def _clean(recording: Recording, backward: Backward) -> None:
    builder = recording.builder
    gradients = [node for stage in backward.stages for node in stage.gradients()]
    output: Any = builder.graph.output((*gradients, *recording.wanted(), *builder.symbols.values()))
    cleanup.clean(builder.graph)
    if edit := recording.graph_module.meta.get("edit_joint"):
        _run_passes(recording, edit, len(gradients))
    # A gradient's node may be merged with an equal one, or copied. The output keeps track of it.
    edges = [edge for stage in backward.stages for edge, node in stage.exits.items() if node]
    exits = dict(zip(edges, output.args[0], strict=False))
    handed_on = {
        placeholder: gradient
        for stage in backward.stages
        for edge, placeholder in stage.tangents.items()
        if (gradient := exits.get(edge)) and edge not in backward.visible
        if output not in placeholder.users
    }
    cleanup.choose_layouts(builder.graph, handed_on)
    final = iter(output.args[0])
    for stage in backward.stages:
        stage.exits = {edge: node and next(final) for edge, node in stage.exits.items()}


def _run_passes(recording: Recording, edit: Function, gradient_count: int) -> None:
    """The user's. Then the recording has to know the nodes that now give its results."""
    builder, graph = recording.builder, recording.builder.graph
    output: Any = graph.output_node()
    before, inputs = output.args[0], graph.find_nodes(op="placeholder")
    edit(module := graphs.as_module(recording.mode, graph))
    if module.graph is not graph:
        outdated = [node for node in graph.nodes if node.op == "call_function"]
        copies = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with graph.inserting_before(output):
            output.args = (graph.graph_copy(module.graph, copies),)
        for node in reversed(outdated):
            graph.erase_node(node)
    moved = dict(zip(before, output.args[0], strict=True))
    known: Any
    for known in (recording.results, builder.symbols, builder.numbers):
        known |= {key: moved[node] for key, node in known.items() if node in moved}
    gradients = map(graphs.owner_of, output.args[0][:gradient_count])
    for node in (*recording.results.values(), *gradients):
        graphs.mark(node, "result")


def _extract(recording: Recording, stage: Stage, body: Nodes, saved: Nodes) -> Excerpt:
    def may_repeat(node: Node) -> bool:
        return node.op != "placeholder" and node not in saved

    outputs = list(filter(may_repeat, dict.fromkeys(map(graphs.owner_of, stage.gradients()))))
    symbols = list(recording.builder.symbols.values())
    return excerpts.extract(recording.mode, body, outputs, symbols, may_repeat)


def _report(recording: Recording, saved: Nodes, stages: list[Excerpt], plain: list[Node]) -> None:
    joint = Graph()
    joint.output(joint.graph_copy(recording.builder.graph, {}))
    events.emit(GraphLowered("joint", graphs.as_module(recording.mode, joint)))

    def describe(node: Node) -> SavedTensor:
        description, is_input = str(metadata_of(node)), node.op == "placeholder"
        return SavedTensor(
            node.name, description, graphs.bytes_of(node), is_input, node.stack_trace
        )

    recomputed = [
        node.name
        for stage in stages
        for node in graphs.work_in(stage.graph_module.graph)
        if not node.meta.get("backward")
    ]
    in_order = [node for node in recording.builder.graph.nodes if node in saved]
    without = sum(graphs.bytes_of(node) for node in plain if node.op != "placeholder")
    events.emit(
        GraphPartitioned(tuple(map(describe, in_order)), tuple(dict.fromkeys(recomputed)), without)
    )
