"""Compile a graph that needs gradients (PyTorch: `aot_dispatch_autograd`).

One forward graph computes the results and all that is saved. Each stage of the backward pass
gets a graph of its own, and the wrapper ties the stages into the real autograd graph.
"""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from minidynamo import events
from minidynamo.errors import FallbackWarning
from minidynamo.events.lowering import GraphLowered, GraphPartitioned, SavedTensor
from minidynamo.lowering import cleanup, graphs, partition, pieces, run_time
from minidynamo.lowering.autograd_function import Compiled, CompiledStage, Tangent
from minidynamo.lowering.autograd_graph import Edge
from minidynamo.lowering.backward import Backward, Stage
from minidynamo.lowering.graphs import CannotLower, Compiler, effects_at, metadata_of
from minidynamo.lowering.recording import Input, Recording
from minidynamo.lowering.replay import Replay, ReplayPlan, StagePlan
from minidynamo.lowering.wrapper import Wrapper
from minidynamo.settings import config
from minidynamo.tensors import torch_private
from minidynamo.tensors.operators import tensors_in


def compile_for_training(recording: Recording, compiler: Compiler) -> Callable[..., Any]:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        # The graph turns gradients on by itself, so its wrapper has to as well.
        with_gradients = functools.partial(torch_private.InferenceMode, False)
        with with_gradients():
            return run_time.inside(with_gradients, compile_for_training(recording, compiler))
    if recording.has_in_place_ops:
        raise CannotLower("it needs gradients, and writes with an op that has no functional twin")
    backward = Backward(recording)
    if recording.has_in_place_ops:
        raise CannotLower("its backward pass writes with an op that has no functional twin")
    graph, symbols = recording.builder.graph, list(recording.builder.symbols.values())
    results = list(recording.results.values())
    gradients = [node for stage in backward.stages for node in stage.exits.values() if node]
    output = graph.output((*results, *gradients, *symbols))
    cleanup.clean(graph)
    _follow_merges(backward, output.args[0][len(results) :])

    bodies: dict[int, dict[Node, None]] = {each.piece: {} for each in backward.stages} | {0: {}}
    for node in graph.nodes:
        if node.op == "call_function" and not graphs.is_free(node):
            bodies[node.meta["piece"]][node] = None
    forward_body = bodies.pop(0)
    backward_nodes = [node for body in bodies.values() for node in body]
    gradients = [node for stage in backward.stages for node in stage.exits.values() if node]
    written = {each.placeholder for each in recording.inputs if each.memory.is_written}
    saved = dict.fromkeys(partition.choose_saved(forward_body, backward_nodes, gradients, written))

    def may_repeat(node: Node) -> bool:
        return node.op != "placeholder" and node not in saved

    backward_pieces = []
    for stage in backward.stages:
        exits = [graphs.owner_of(node) for node in stage.exits.values() if node]
        outputs = [node for node in dict.fromkeys(exits) if may_repeat(node)]
        backward_pieces.append(
            pieces.extract(recording.mode, bodies[stage.piece], outputs, symbols, may_repeat)
        )
    kept = [node for node in saved if node in forward_body and node not in results]
    needed = pieces.missing_ancestors(
        [*results, *kept, *filter(cleanup.must_run, forward_body)], lambda node: False
    )
    forward_body = dict.fromkeys(filter(set(needed).__contains__, forward_body))
    inputs = [*recording.placeholders, *recording.recorder.constants]
    forward = pieces.extract(
        recording.mode, forward_body, [*results, *kept], inputs, graphs.is_free
    )

    if events.watching():
        _report(
            recording,
            saved,
            backward_pieces,
            partition.forward_values_used(backward_nodes, gradients),
        )
    events.emit(GraphLowered("forward", forward.graph_module))
    compiled_forward = compiler(forward.graph_module)
    stages = [
        _compile_stage(recording, number, stage, piece, compiler)
        for number, (stage, piece) in enumerate(zip(backward.stages, backward_pieces, strict=True))
    ]

    wrapper = Wrapper.for_recording(recording)
    replay = wrapper.call(
        "replay", functools.partial(Replay, _plan_replay(backward)), *wrapper.inputs
    )
    wrapper.call_piece(compiled_forward, forward)
    _attach(wrapper, backward, replay, stages)
    return wrapper.finish()


def _follow_merges(backward: Backward, merged: Any) -> None:
    """Cleaning may have replaced the node of a gradient with an equal one."""
    remaining = iter(merged)
    for stage in backward.stages:
        stage.exits = {edge: node and next(remaining) for edge, node in stage.exits.items()}


def _compile_stage(
    recording: Recording, number: int, stage: Stage, piece: pieces.Piece, compiler: Compiler
) -> tuple[CompiledStage, list[Node]]:
    """The stage as it runs, and the tensors that are saved for it."""
    events.emit(GraphLowered("backward", piece.graph_module))
    symbols, tangents = list(recording.builder.symbols.values()), list(stage.tangents.values())
    used = [*piece.inputs, *(graphs.owner_of(node) for node in stage.exits.values() if node)]
    saved = [
        node for node in dict.fromkeys(used) if node not in (*symbols, *tangents, *piece.outputs)
    ]
    function = Wrapper(recording, [*symbols, *saved, *tangents])
    if piece.outputs or any(map(cleanup.must_run, piece.graph_module.graph.nodes)):
        # A compiler may add guards on symbols, and those must be known before this returns.
        may_wait = not recording.mode.shape_env.symbols and not events.watching()
        compiled = (
            _on_first_call(compiler, piece.graph_module)
            if may_wait
            else compiler(piece.graph_module)
        )
        function.call_piece(compiled, piece)
    backward = function.returning(tuple(map(function.value, stage.exits.values())))
    return CompiledStage(
        number, tuple(map(_describe_tangent, stage.tangents.items())), backward
    ), saved


def _on_first_call(compiler: Compiler, graph_module: GraphModule) -> Callable[..., Any]:
    """Many graphs that could be differentiated never are."""

    @functools.cache
    def compiled() -> Callable[..., Any]:
        try:
            return compiler(graph_module)
        except Exception as error:
            if config.strict:
                raise
            warnings.warn(
                f"a backward graph runs unfused: {error!r}", FallbackWarning, stacklevel=2
            )
            return graph_module.forward

    return lambda *inputs: compiled()(*inputs)


def _describe_tangent(entry: tuple[Edge, Node]) -> Tangent:
    (grad_fn, _), placeholder = entry
    metadata = metadata_of(placeholder)
    order = None if metadata.is_contiguous() else tuple(metadata.order()[::-1])
    return Tangent(order, zero_if_missing=len(torch_private.forward_results_of(grad_fn)) == 1)


def _attach(
    wrapper: Wrapper,
    backward: Backward,
    replay: Node,
    stages: list[tuple[CompiledStage, list[Node]]],
) -> None:
    """Call `Compiled.apply` for each stage, in the order of the forward pass."""
    recording = backward.recording
    numbers = tuple(map(wrapper.value, recording.builder.symbols.values()))
    tokens: dict[Edge, Node] = {}

    def tensor_at(edge: Edge) -> Node:
        match backward.visible.get(edge):
            case None:
                return tokens[edge]
            case Input(position=position, gains_history=True):  # The copy has the old history.
                return wrapper.item(
                    wrapper.graph.call_function(getattr, (replay, "inputs")), position
                )
            case Input(position=position):
                return wrapper.inputs[position]
            case alias:
                return wrapper.tensor(alias)

    def result_at(edge: Edge, tangent: Node) -> Node:
        if alias := backward.visible.get(edge):
            return wrapper.value(recording.results[alias.memory])
        x = metadata_of(tangent)
        size = [*map(wrapper.value, x.size)]
        options: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
        return wrapper.graph.call_function(torch.empty_strided, (size, [0] * x.rank), options)

    for stage, (compiled, saved) in zip(backward.stages[::-1], stages[::-1], strict=True):
        results = tuple(result_at(*entry) for entry in stage.tangents.items())
        call = (
            wrapper.constant("stage", compiled),
            replay,
            numbers,
            tuple(map(wrapper.value, saved)),
            results,
        )
        attached = wrapper.call("attach", Compiled.apply, call, *map(tensor_at, stage.exits))
        for place, edge in enumerate(stage.tangents):
            tokens[edge] = wrapper.item(attached, place)
            if alias := backward.visible.get(edge):
                if alias.memory in wrapper.roots:  # An input: the write joins its history.
                    wrapper.graph.call_method("copy_", (wrapper.roots[alias.memory], tokens[edge]))
                else:
                    wrapper.roots[alias.memory] = tokens[edge]


def _plan_replay(backward: Backward) -> ReplayPlan:
    recording = backward.recording
    places = {node: place for place, node in enumerate(backward.nodes)}

    def plan(stage: Stage) -> StagePlan:
        sources = {
            edge: (places[node], n)
            for node in stage.nodes
            for n, edge in enumerate(backward.nodes[node])
        }
        return StagePlan(
            tuple(places[node] for node in stage.nodes),
            tuple((places[node], place) for node, place in stage.tangents),
            tuple(sources[edge] for edge in stage.exits),
        )

    def positions(test: Callable[[Input], Any]) -> tuple[int, ...]:
        return tuple(each.position for each in recording.inputs if test(each))

    nodes = recording.builder.graph.nodes
    drawn = tensors_in([node.meta["val"] for node in nodes if effects_at(node).random])
    device_types = sorted({each.fake.device.type for each in recording.inputs})
    return ReplayPlan(
        recording.graph_module.forward,
        tuple(map(plan, backward.stages)),
        len(backward.nodes),
        written=positions(lambda each: each.memory.is_written),
        with_history=positions(operator.attrgetter("gains_history")),
        exposed=positions(
            lambda x: (
                not x.memory.is_written
                and (x.grad_fn or (not x.required_grad and x.fake.is_floating_point()))
            )
        ),
        random_devices=tuple(dict.fromkeys(each.device for each in drawn)),
        autocast=tuple(
            (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in device_types
        ),
    )


def _report(
    recording: Recording,
    saved: dict[Node, None],
    backward_pieces: list[pieces.Piece],
    plain: list[Node],
) -> None:
    joint = Graph()
    joint.output(joint.graph_copy(recording.builder.graph, {}))
    events.emit(GraphLowered("joint", pieces.as_module(recording.mode, joint)))

    def describe(node: Node) -> SavedTensor:
        x = metadata_of(node)
        description = f"{str(x.dtype).removeprefix('torch.')}{list(x.size)}"
        is_input = node.op == "placeholder"
        return SavedTensor(
            node.name, description, graphs.bytes_of(node), is_input, node.stack_trace
        )

    recomputed = [
        node.name
        for piece in backward_pieces
        for node in piece.graph_module.graph.nodes
        if node.op == "call_function" and not node.meta.get("backward") and not graphs.is_free(node)
    ]
    in_order = [node for node in recording.builder.graph.nodes if node in saved]
    without = sum(graphs.bytes_of(node) for node in plain if node.op != "placeholder")
    events.emit(
        GraphPartitioned(tuple(map(describe, in_order)), tuple(dict.fromkeys(recomputed)), without)
    )
