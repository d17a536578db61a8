"""Run a stage of the backward pass with eager autograd, for a double backward.

A compiled backward graph cannot be differentiated. So the torch-level graph runs once more, in
eager, from the same inputs and under the same global state. That builds the autograd graph that
was traced, but of real tensors, and each stage runs its own nodes of it.

The inputs are not copied, and a write through NumPy or `.data` leaves no trace. So the compiled
forward graph runs again too. If it gives the tensors that a stage has saved, then all that the
stage's gradients depend on is as it was.
"""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from minidynamo import events
from minidynamo.autograd import autograd_graph, callbacks, grafting
from minidynamo.autograd.autograd_graph import edge_of
from minidynamo.autograd.backward import Stage
from minidynamo.autograd.checkpoint import checkpoint
from minidynamo.autograd.replay_plan import ReplayPlan, is_scratch
from minidynamo.autograd.saved_tensors import copy_into, restore
from minidynamo.events.lowering import RanEagerly
from minidynamo.lowering.graphs import metadata_of
from minidynamo.tensors import FakeTensor, expression_of, torch_private
from minidynamo.tensors.effects import random_state, set_random_state
from minidynamo.tensors.fake_mode import Rejoined, substitute_for
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tensors.operators import map_values, tensors_in


class Replay:
    """What one call has to remember. It is made before the forward graph runs."""

    def __init__(self, plan: ReplayPlan, numbers: tuple[Any, ...], *inputs: Any) -> None:
        self.plan, self.numbers = plan, numbers
        self.histories: dict[int, torch.Tensor] = {}
        self._inputs = list(inputs)
        for position in plan.others:
            self._inputs[position] = inputs[position].detach()
            if inputs[position].requires_grad:
                self.histories[position] = grafting.history_of(inputs[position])
        for position in plan.copied:
            self._inputs[position] = self._inputs[position].clone()
        self._random_states = [random_state(device) for device in plan.random_devices]
        self._custom_results: list[torch.Tensor] = []
        self._results: list[tuple[Stage, int, Callable[[], torch.Tensor | None]]] = []
        self._values: dict[Node, Any] = {}
        self._twins: dict[Any, Any] = {}
        """For each autograd node that was traced, and for each edge, that of the replay."""
        self._outputs: list[torch.Tensor] = []
        """They own those nodes. In torch 2.10, the node of a Function does not own itself."""
        self._ends: grafting.Ends = {}
        self.hooks: autograd_graph.Hooks = defaultdict(list)
        hooks = torch_private.saved_tensors_hooks()
        self._recompute = hooks and grafting.recomputation_under(hooks)

    def keep(self, *custom_results: torch.Tensor) -> None:
        self._custom_results = [each.detach() for each in custom_results]

    def note_result(self, stage: Stage, place: int, result: torch.Tensor) -> None:
        """For a result that its stage cannot save. To hold it would be a cycle."""
        self._results.append((stage, place, grafting.weak_history_of(result)))

    def is_as_traced(self, stage: Stage) -> bool:
        """Whether the Python state that the stage's callbacks read is still the same."""
        return all(callbacks.is_as_traced(self._inputs[position]) for position in stage.states)

    def run_stage(
        self,
        stage: Stage,
        reason: str,
        saved: Sequence[Any],
        gradients: Sequence[Any],
        real_results: dict[int, torch.Tensor],
        real_exits: Sequence[torch.Tensor | None],
    ) -> list[Any]:
        events.emit(RanEagerly(reason))
        self._check(stage, reason, saved)
        twin = self._twins or self._run_eagerly()
        starts = [(twin[node], place) for node, place in (*stage.tangents, *stage.ports)]
        starts = starts[: len(gradients)]  # A stage that saves nothing is given no ports.
        own, exits = [twin[node] for node in stage.nodes], [twin[edge] for edge in stage.exits]
        ends = {edge: x for edge, x in zip(exits, real_exits, strict=True) if x is not None}
        noted = [(place, find()) for owner, place, find in self._results if owner is stage]
        for place, result in [*reversed(real_results.items()), *noted]:
            if result is not None:
                ends[starts[place]] = grafting.history_of(result)
        return grafting.run_grafted(own, starts, gradients, exits, self._ends | ends, self.hooks)

    def _check(self, stage: Stage, reason: str, saved: Sequence[Any]) -> None:
        self._values = self._values or self._run_compiled()
        for old, node in zip(saved, stage.saved, strict=True):
            if not (is_scratch(node) or _is_same(old, self._values.get(node, old))):
                raise RuntimeError(
                    f"a compiled graph has to run again because {reason}, but it gives other "
                    "values than at first. One of its inputs has been modified: by an inplace "
                    "operation, through .data or NumPy, or by the graph itself. Pass it a clone."
                )

    def _fresh_inputs(self) -> list[Any]:
        """As they were laid out, and with copies of those that the graph writes to."""
        inputs = list(self._inputs)
        for each in self.plan.recording.inputs:
            position, x = each.position, metadata_of(each.placeholder).map(self.evaluate)
            footprint = torch.Size(x.size), x.stride, x.dtype, x.device, 0
            inputs[position] = restore(inputs[position], footprint)
            if each.memory.is_written:
                inputs[position] = copy_into(footprint, inputs[position])
        return inputs

    def _run_compiled(self) -> dict[Node, Any]:
        # Under any mode, ATen takes other paths and rounds differently. So use one only if needed.
        with (
            self._state_of_the_first_run(intercepts=bool(self.plan.custom_calls)),
            torch_private.InferenceMode(False),  # This also turns grad mode on.
        ):
            inputs = self._fresh_inputs()
            nodes = [*self.plan.recording.placeholders, *self.plan.values]
            return dict(zip(nodes, [*inputs, *self.plan.forward(*inputs)], strict=True))

    def _run_eagerly(self) -> dict[Any, Any]:
        recording = self.plan.recording
        with_history = [each.position for each in recording.inputs if each.gains_history]
        with torch_private.InferenceMode(False):
            inputs = self._fresh_inputs()
            for position, history in self.histories.items():
                inputs[position] = Rejoined.apply(history, [inputs[position].detach()])
        self._ends = {edge_of(each): each for each in tensors_in(inputs) if each.requires_grad}
        for position in self.histories.keys() & with_history:
            self._ends[edge_of(inputs[position])] = self.histories[position]
        for history in self.histories.values():  # A callback may hold the real input.
            self._ends[autograd_graph.edge_behind(history)] = history
        # Composite ops and views take other paths for fake tensors. A mode and this select them.
        with self._state_of_the_first_run(intercepts=True), torch_private.replaying_views(True):
            outputs = tensors_in(_AsTraced(recording.graph_module, self).run(*inputs))
        self._outputs = outputs + [inputs[position] for position in with_history]
        nodes = autograd_graph.discover(self._outputs, self._ends)
        if [*map(len, nodes.values())] != [*map(len, self.plan.nodes.values())]:
            raise RuntimeError("a compiled graph took another path when it ran again in eager")
        if self._recompute:
            grafting.call_before_unpacking(nodes, self._recompute)
        for (traced, old), (node, new) in zip(self.plan.nodes.items(), nodes.items(), strict=True):
            self._twins.update([(traced, node), *zip(old, new, strict=True)])
        return self._twins

    @contextlib.contextmanager
    def _state_of_the_first_run(self, intercepts: bool) -> Iterator[None]:
        switches, inference_mode = self.plan.recording.state_at_entry
        with contextlib.ExitStack() as stack:
            for device, state in zip(self.plan.random_devices, self._random_states, strict=True):
                stack.callback(set_random_state, device, random_state(device))
                set_random_state(device, state)
            stack.enter_context(torch_private.outside_batched_gradients())
            stack.enter_context(torch_private.InferenceMode(inference_mode))
            stack.enter_context(callbacks.switched_to(switches))
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            ignore_hooks = torch_private.ignore_saved_tensors_hooks
            stack.callback(ignore_hooks, ignore_hooks(True))
            if intercepts:
                self._calls_to_come = list(self.plan.custom_calls)
                torch_private.push_dispatch_mode(self)
                stack.callback(torch_private.pop_dispatch_mode)
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """As a dispatch mode: a custom op that may have effects gives what it gave at first."""
        if call := next((each for each in self._calls_to_come if each.target is op), None):
            self._calls_to_come.remove(call)
            return map_values(self._custom_result, call.meta["val"])
        return op(*args, **(kwargs or {}))

    def _custom_result(self, fake: FakeTensor | None) -> torch.Tensor | None:
        if fake is None:
            return None
        for node, kept in zip(self.plan.kept, self._custom_results, strict=True):
            if node.meta["val"] is fake:
                return kept.clone()
        x = fake.metadata.map(self.evaluate)  # Nothing that matters has read it.
        return torch.empty_strided(x.size, x.stride, dtype=x.dtype, device=x.device).zero_()

    def evaluate(self, value: Any) -> Any:
        """A symbolic number as it was in this call. Other values pass through."""
        if not isinstance(value, SYMBOLIC):
            return value
        symbols = (each.source for each in self.plan.recording.builder.symbols)
        numbers = dict(zip(symbols, self.numbers, strict=True))
        return expression_of(value).evaluate(numbers.__getitem__, operator.call)


@torch.no_grad()
def _is_same(old: Any, new: Any) -> bool:
    """The same kernels give the same bits, unless threads add in another order."""
    if old is None or old.is_set_to(new) or torch.equal(old, new):
        return True
    if not (old.is_floating_point() or old.is_complex()):
        return False
    tolerance = torch.finfo(old.dtype).eps ** 0.75
    typical = old[old != 0].abs().nanmedian().nan_to_num(0, posinf=0).item()
    return torch.allclose(old, new, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


class _AsTraced(Interpreter):
    """Runs a graph with the same substitutes as when it was recorded."""

    def __init__(self, graph_module: GraphModule, replay: Replay) -> None:
        super().__init__(graph_module)
        self._replay = replay

    def run_node(self, node: Node) -> Any:
        if tape := self._replay.plan.recording.interpreter.tapes.get(node):
            return tape.play(*self.fetch_args_kwargs_from_env(node), self._replay.evaluate)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is checkpoint:
            return _AsTraced(args[0], self._replay).run(*args[1:])
        if target is callbacks.register_hook:  # No engine will run these nodes, or their hooks.
            body, state, tensor = args
            hook = callbacks.hook_of(body, state, kwargs.get("kept", ()))
            self._replay.hooks[edge_of(tensor)].append(hook)
            return None
        return substitute_for(target)(*args, **kwargs)
