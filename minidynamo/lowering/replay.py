"""Run a stage of the backward pass with eager autograd, for a double backward.

A compiled backward graph cannot be differentiated. So the torch-level graph runs once more, in
eager, from the same inputs and the same state of the random generator. That builds the autograd
graph that was traced, but of real tensors, and each stage runs its own nodes of it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter

from minidynamo import events
from minidynamo.events.lowering import RanEagerly
from minidynamo.lowering import autograd_graph
from minidynamo.lowering.autograd_graph import edge_of
from minidynamo.lowering.backward import Backward, Stage
from minidynamo.lowering.graphs import effects_at
from minidynamo.lowering.recording import Input
from minidynamo.tensors import checkpoint, torch_private
from minidynamo.tensors.effects import generator_of
from minidynamo.tensors.operators import aten, tensors_in
from minidynamo.tensors.stand_ins import stand_in_for


@dataclass(frozen=True)
class StagePlan:
    """A stage, with each autograd node named by its place in the order of discovery."""

    nodes: tuple[int, ...]
    tangents: tuple[tuple[int, int], ...]
    """A node, and which of its results."""
    exits: tuple[tuple[int, int], ...]
    """A node, and which of its edges."""


@dataclass(frozen=True)
class ReplayPlan:
    graph_module: GraphModule
    stages: tuple[StagePlan, ...]
    node_count: int
    written: tuple[int, ...]
    """The positions of the inputs that the graph writes to."""
    with_history: tuple[int, ...]
    """Those of them whose writes autograd records."""
    parameters: tuple[int, ...]
    """The positions of the unwritten leaves that require grad."""
    others: tuple[int, ...]
    """The positions of all other tensors. A later in-place op could give those a history."""
    random_devices: tuple[torch.device, ...]
    autocast: tuple[tuple[str, bool, torch.dtype], ...]


def plan_replay(backward: Backward) -> ReplayPlan:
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

    def is_parameter(each: Input) -> bool:
        return each.required_grad and each.grad_fn is None

    nodes = recording.builder.graph.nodes
    drawn = tensors_in([node.meta["val"] for node in nodes if effects_at(node).random])
    device_types = sorted({each.fake.device.type for each in recording.inputs})
    return ReplayPlan(
        recording.graph_module,
        tuple(map(plan, backward.stages)),
        len(backward.nodes),
        written=positions(lambda each: each.memory.is_written),
        with_history=positions(lambda each: each.gains_history),
        parameters=positions(lambda each: not each.memory.is_written and is_parameter(each)),
        others=positions(lambda each: not each.memory.is_written and not is_parameter(each)),
        random_devices=tuple(dict.fromkeys(each.device for each in drawn)),
        autocast=tuple(
            (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in device_types
        ),
    )


class Replay:
    """What one call has to remember. It is made before the forward graph runs."""

    def __init__(self, plan: ReplayPlan, *inputs: Any) -> None:
        self.plan = plan
        self.inputs = list(inputs)
        for position in plan.written:
            self.inputs[position] = inputs[position].clone()
        self._watched = [inputs[position] for position in plan.parameters]
        for position in plan.others:
            # After `x += f(x)`, holding `x` itself would be a cycle that no collector can see.
            tensor = inputs[position]
            self.inputs[position] = tensor.detach()
            self._watched.append(self.inputs[position])
            if tensor.requires_grad:
                self.inputs[position] = aten._unsafe_view.default(tensor, tensor.shape)
        self._versions = _versions_of(self._watched)
        self._random_states = [generator_of(device).get_state() for device in plan.random_devices]
        self._nodes: list[tuple[Any, list[autograd_graph.Edge]]] = []

    def run_stage(self, number: int, gradients: Sequence[Any], reason: str) -> list[Any]:
        events.emit(RanEagerly(reason))
        stage, nodes = self.plan.stages[number], self._nodes or self._run_forward()
        pending = {
            (nodes[node][0], place): gradient
            for (node, place), gradient in zip(stage.tangents, gradients, strict=True)
            if gradient is not None
        }
        own = [nodes[node][0] for node in stage.nodes]
        autograd_graph.outside_any_backward(lambda: autograd_graph.propagate(own, pending))
        return [pending.get(nodes[node][1][place]) for node, place in stage.exits]

    def _run_forward(self) -> list[tuple[Any, list[autograd_graph.Edge]]]:
        if _versions_of(self._watched) != self._versions:
            raise RuntimeError(
                "this backward pass has to run a compiled graph again, but one of the graph's "
                "inputs has since been modified by an inplace operation"
            )
        with self._state_of_the_first_run():
            inputs = list(self.inputs)
            for position in self.plan.written:
                inputs[position] = inputs[position].clone()
            stops = {edge_of(each) for each in tensors_in(inputs)}
            outputs = tensors_in(_AsTraced(self.plan.graph_module).run(*inputs))
            outputs += [inputs[position] for position in self.plan.with_history]
            self._nodes = list(autograd_graph.discover(outputs, stops).items())
        if len(self._nodes) != self.plan.node_count:
            raise RuntimeError("a compiled graph took another path when it ran again in eager")
        return self._nodes

    @contextlib.contextmanager
    def _state_of_the_first_run(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, state in zip(self.plan.random_devices, self._random_states, strict=True):
                stack.callback(generator_of(device).set_state, generator_of(device).get_state())
                generator_of(device).set_state(state)
            for device_type, enabled, dtype in self.plan.autocast:
                stack.enter_context(
                    torch.autocast(
                        device_type, dtype, enabled, cache_enabled=torch.is_autocast_cache_enabled()
                    )
                )
            stack.enter_context(torch.enable_grad())
            # Composite ops and views take other paths for fake tensors. These two select them.
            stack.enter_context(torch_private.replaying_views(True))
            torch_private.push_dispatch_mode(_PASS_THROUGH)
            stack.callback(torch_private.pop_dispatch_mode)
            yield


def _versions_of(tensors: list[torch.Tensor]) -> list[int]:
    return [torch_private.version_of(each) for each in tensors if not each.is_inference()]


class _AsTraced(Interpreter):
    """Runs a graph with the same stand-ins as when it was recorded."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is checkpoint:
            return _AsTraced(args[0]).run(*args[1:])
        return stand_in_for(target)(*args, **kwargs)


class _PassThrough:
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


_PASS_THROUGH = _PassThrough()  # torch 2.10 crashes when it pops the last reference to a mode.
