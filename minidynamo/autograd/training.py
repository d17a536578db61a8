"""Compile a graph that needs gradients (PyTorch: `aot_dispatch_autograd`).

One forward graph computes the results and all that is saved. Each stage of the backward pass
gets a graph of its own, and the wrapper ties the stages into the real autograd graph.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidynamo import events
from minidynamo.autograd import grafting, joint
from minidynamo.autograd.autograd_function import Reentrant, attach
from minidynamo.autograd.autograd_graph import Edge
from minidynamo.autograd.backward import Backward, Stage
from minidynamo.autograd.callbacks import as_view
from minidynamo.autograd.forward import Forward
from minidynamo.autograd.replay import Replay
from minidynamo.autograd.replay_plan import ReplayPlan, results_of_custom_ops
from minidynamo.autograd.saved_tensors import unless_hooks_change_values
from minidynamo.codegen.support.buffers import with_strides
from minidynamo.errors import FallbackWarning, MinidynamoError
from minidynamo.events.lowering import GraphLowered
from minidynamo.lowering import cleanup, graphs, pipeline, run_time
from minidynamo.lowering.aliases import Memory
from minidynamo.lowering.excerpts import Excerpt
from minidynamo.lowering.graphs import CannotLower, Compiler, Function, metadata_of
from minidynamo.lowering.recording import Input, Recording
from minidynamo.lowering.wrapper import RuntimeWrapper
from minidynamo.settings import config
from minidynamo.tensors import global_state, torch_private
from minidynamo.tensors.fake_tensor import Metadata


def lower_for_training(graph_module: GraphModule, examples: Any, compiler: Compiler) -> Function:
    recording = Forward(graph_module, compiler, in_place=True)
    if not recording.differentiable:
        compiled = pipeline.compile_forward(recording, compiler)
        kept = recording.interpreter.kept_alive
        return functools.partial(_keeping, kept, compiled) if kept else compiled
    if global_state.ANOMALY_MODE.get():
        raise CannotLower("anomaly mode is active, and must see every op")
    if recording.recorder.wrote_new_tensor_in_place:
        recording = Forward(graph_module, compiler, in_place=False)
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        compiled = _compile(recording, compiler)
    else:
        # The graph turns gradients on by itself, so its wrapper has to as well.
        with_gradients = functools.partial(torch_private.InferenceMode, False)
        with with_gradients():
            compiled = run_time.inside(with_gradients, _compile(recording, compiler))
    compiled = unless_hooks_change_values(compiled, graph_module.forward)
    return run_time.unless_inputs_overlap(compiled, recording)


pipeline.LOWERINGS["gradients"] = lower_for_training


def _keeping(kept_alive: list[Any], function: Function, *inputs: Any) -> Any:
    return function(*inputs)


def _compile(recording: Forward, compiler: Compiler) -> Function:
    backward = Backward(recording)
    if recording.recorder.wrote_new_tensor_in_place:
        raise CannotLower("it needs gradients, and writes with an op that has no functional twin")
    work, outputs, excerpts = joint.split(backward)
    outputs += results_of_custom_ops(work)
    below_autograd = RuntimeWrapper(recording)
    below_autograd.compute(work, outputs, compiler, "forward")
    values = list(filter(set(work).__contains__, dict.fromkeys(outputs)))
    forward = below_autograd.returning(tuple(map(below_autograd.value, values)))
    for stage, excerpt in zip(backward.stages, excerpts, strict=True):
        _compile_stage(recording, stage, excerpt, compiler)
    plan = ReplayPlan(backward, forward, values)

    wrapper = RuntimeWrapper(recording)
    numbers = tuple(map(wrapper.value, recording.builder.symbols.values()))
    replay = wrapper.call("replay", functools.partial(Replay, plan), numbers, *wrapper.inputs)
    computed = wrapper.call("compute", forward, *wrapper.inputs)
    wrapper.values |= {node: wrapper.item(computed, place) for place, node in enumerate(values)}
    if plan.kept:
        wrapper.graph.call_method("keep", (replay, *map(wrapper.value, plan.kept)))
    _hide_writes(wrapper, values)
    _attach(wrapper, backward, replay)
    return wrapper.finish()


def _hide_writes(wrapper: RuntimeWrapper, values: list[Node]) -> None:
    """A callback reads what it has not saved as that is then. So a write to it is no error."""
    recording = wrapper.recording
    traced = recording.graph_module.graph.find_nodes(op="placeholder")
    inputs = itertools.compress(recording.placeholders, ("read_late" in x.meta for x in traced))
    for node in (*inputs, *(each for each in values if "read_late" in each.meta)):
        wrapper.values[node] = wrapper.graph.call_function(getattr, (wrapper.value(node), "data"))


def _compile_stage(recording: Forward, stage: Stage, excerpt: Excerpt, compiler: Compiler) -> None:
    events.emit(GraphLowered("backward", excerpt.graph_module))
    symbols, tangents = list(recording.builder.symbols.values()), list(stage.tangents.values())
    used = [*excerpt.inputs, *map(graphs.owner_of, stage.gradients())]
    others = {*symbols, *tangents, *excerpt.outputs}
    stage.saved = [node for node in dict.fromkeys(used) if node not in others]
    function = _BoxedWrapper(recording, [*symbols, *stage.saved, *tangents])
    for node in tangents:  # No guard says how a gradient lies in memory.
        strides = tuple(map(function.value, metadata_of(node).stride))
        function.values[node] = function.call(
            "arrange", with_strides, function.values[node], strides
        )
    if excerpt.outputs or any(map(cleanup.must_run, excerpt.graph_module.graph.nodes)):
        compiled = _compile_backward(compiler, excerpt.graph_module)
        arguments = function.graph.call_function(list, ([*map(function.value, excerpt.inputs)],))
        function.call_compiled(compiled, [arguments], excerpt.outputs)
    stage.compiled = function.returning(tuple(map(function.value, stage.exits.values())))


class _BoxedWrapper(RuntimeWrapper):
    """Takes one list and empties it, so that each saved tensor can be freed after its last use."""

    def __init__(self, recording: Recording, parameters: list[Node]) -> None:
        self.parameters = parameters
        super().__init__(recording)

    def take_inputs(self) -> list[Node]:
        given = self.graph.placeholder("inputs")
        self.values = {node: self.item(given, place) for place, node in enumerate(self.parameters)}
        self.graph.call_method("clear", (given,))
        return list(self.values.values())


def _compile_backward(compiler: Compiler, graph_module: GraphModule) -> Function:
    """Many graphs that could be differentiated never are, so wait for the first call. But a
    compiler may add guards on symbols, and those must be known now."""
    if graph_module.meta["fake_mode"].shape_env.symbols or events.watching():
        return _consuming(compiler(graph_module))

    @functools.cache
    def compiled() -> Function:
        try:
            return _consuming(compiler(graph_module))
        except Exception as error:
            if config.strict or isinstance(error, MinidynamoError):
                raise
            message = f"a backward graph runs unfused: {error!r}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return _consuming(graph_module.forward)

    return lambda inputs: compiled()(inputs)


def _consuming(function: Function) -> Callable[[list[Any]], Any]:
    """The form of a compiled graph that takes a list, and empties it if it can."""
    return getattr(function, "consume", lambda inputs: function(*inputs))


def _attach(wrapper: RuntimeWrapper, backward: Backward, replay: Node) -> None:
    """Call `Compiled.apply` for each stage, in the order of the forward pass."""
    recording = backward.recording
    tokens: dict[Edge, Node] = {}

    def tensor_at(edge: Edge) -> Node:
        match backward.visible.get(edge):
            case None:
                return tokens[edge]
            case Input(position=position, gains_history=True):  # It needs its old history.
                histories = wrapper.graph.call_function(getattr, (replay, "histories"))
                return wrapper.item(histories, position)
            case Input(position=position):
                return wrapper.inputs[position]
            case alias:
                return wrapper.tensor(alias)

    def kept_for_replay(edge: Edge, tensor: Node) -> Node | None:
        if isinstance(backward.visible.get(edge), Input):
            return None
        is_token = edge not in backward.visible
        return tensor if is_token else wrapper.call("token", grafting.token_for, tensor)

    def result_at(edge: Edge, tangent: Node) -> Node:
        if alias := backward.visible.get(edge):
            result = wrapper.value(recording.results[alias.memory])
            is_input = alias.memory.contents is alias.memory.placeholder
            return wrapper.graph.call_method("detach", (result,)) if is_input else result
        return token(metadata_of(tangent))

    def token(x: Metadata) -> Node:
        size = [*map(wrapper.value, x.size)]
        options: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
        return wrapper.graph.call_function(torch.empty_strided, (size, [0] * x.rank), options)

    for stage in reversed(backward.stages):
        results = tuple(result_at(*entry) for entry in stage.tangents.items())
        exits = [*map(tensor_at, stage.exits)]
        kept = tuple(map(kept_for_replay, stage.exits, exits))
        saved = tuple(map(wrapper.value, stage.saved))
        ports = tuple(map(token, stage.ports.values())) if saved else ()
        call = wrapper.constant("stage", stage), replay, kept, saved, results, ports
        if stage.unseen is None:
            attached = wrapper.call("attach", attach, call, *exits)
        else:
            leaves = tuple(itertools.compress(exits, stage.unseen))
            seen = (each for each, is_leaf in zip(exits, stage.unseen, strict=True) if not is_leaf)
            attached = wrapper.call("attach", Reentrant.apply, call, leaves, *seen)
        for place, edge in enumerate(stage.tangents):
            tokens[edge] = wrapper.item(attached, place)
            if alias := backward.visible.get(edge):
                _hand_over(wrapper, alias.memory, tokens[edge])
                if name := recording.interpreter.views.get(id(alias.memory.root)):
                    wrapper.roots[alias.memory] = wrapper.call("view", as_view, name, tokens[edge])
                if alias.memory.placeholder or alias.memory.contents.meta["checkpoint"] is not None:
                    noted = call[0], place, wrapper.roots[alias.memory]
                    wrapper.graph.call_method("note_result", (replay, *noted))


def _hand_over(wrapper: RuntimeWrapper, memory: Memory, attached: Node) -> None:
    """Give its history to the tensor that the caller knows."""
    if memory.contents is memory.placeholder:
        wrapper.call("adopt", grafting.adopt_history, wrapper.roots[memory], attached)
    elif memory.placeholder is not None:  # The write joins the input's history.
        wrapper.graph.call_method("copy_", (wrapper.roots[memory], attached))
    else:
        wrapper.roots[memory] = attached
