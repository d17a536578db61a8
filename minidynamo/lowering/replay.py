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

from minidynamo import events
from minidynamo.events.lowering import RanEagerly
from minidynamo.lowering import autograd_graph
from minidynamo.lowering.autograd_graph import edge_of
from minidynamo.tensors import torch_private
from minidynamo.tensors.operators import aten, tensors_in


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
    forward: Callable[..., Any]
    stages: tuple[StagePlan, ...]
    node_count: int
    written: tuple[int, ...]
    """The positions of the inputs that the graph writes to."""
    with_history: tuple[int, ...]
    """Those of them whose writes autograd records."""
    exposed: tuple[int, ...]
    """The positions of the other tensors that a later in-place op could give a history."""
    random_devices: tuple[torch.device, ...]
    autocast: tuple[tuple[str, bool, torch.dtype], ...]


class Replay:
    """What one call has to remember. It is made before the forward graph runs."""

    def __init__(self, plan: ReplayPlan, *inputs: Any) -> None:
        self.plan = plan
        self.inputs = list(inputs)
        for position in plan.written:
            self.inputs[position] = inputs[position].clone()
        # After `x += f(x)`, holding `x` itself would be a cycle that no collector can see.
        self._versions = []
        for position in plan.exposed:
            tensor = inputs[position]
            self.inputs[position] = detached = tensor.detach()
            if tensor.requires_grad:
                self.inputs[position] = aten._unsafe_view.default(tensor, tensor.shape)
            if not tensor.is_inference():
                self._versions.append((detached, torch_private.version_of(tensor)))
        self._random_states = [_generator(device).get_state() for device in plan.random_devices]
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
        if any(torch_private.version_of(tensor) != version for tensor, version in self._versions):
            raise RuntimeError(
                "this backward pass has to run a compiled graph again, but one of the graph's "
                "inputs has since been modified by an inplace operation"
            )
        with self._state_of_the_first_run():
            inputs = list(self.inputs)
            for position in self.plan.written:
                inputs[position] = inputs[position].clone()
            stops = {edge_of(each) for each in tensors_in(inputs)}
            outputs = tensors_in(self.plan.forward(*inputs))
            outputs += [inputs[position] for position in self.plan.with_history]
            self._nodes = list(autograd_graph.discover(outputs, stops).items())
        if len(self._nodes) != self.plan.node_count:
            raise RuntimeError("a compiled graph took another path when it ran again in eager")
        return self._nodes

    @contextlib.contextmanager
    def _state_of_the_first_run(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, state in zip(self.plan.random_devices, self._random_states, strict=True):
                stack.callback(_generator(device).set_state, _generator(device).get_state())
                _generator(device).set_state(state)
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


class _PassThrough:
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


_PASS_THROUGH = _PassThrough()  # torch 2.10 crashes when it pops the last reference to a mode.


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]
