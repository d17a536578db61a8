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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from minidynamo import events
from minidynamo.autograd import autograd_graph, engine, grafting
from minidynamo.autograd.autograd_graph import Edge, edge_of
from minidynamo.autograd.checkpoint import checkpoint
from minidynamo.autograd.replay_plan import ReplayPlan
from minidynamo.autograd.saved_tensors import copy_into, restore
from minidynamo.events.lowering import RanEagerly
from minidynamo.tensors import FakeTensor, expression_of, global_state, torch_private
from minidynamo.tensors.effects import generator_of
from minidynamo.tensors.fake_mode import substitute_for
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
        self._random_states = [generator_of(device).get_state() for device in plan.random_devices]
        self._custom_results: list[torch.Tensor] = []
        self._results: list[tuple[int, int, Callable[[], torch.Tensor | None]]] = []
        self._values: list[Any] = []
        self._nodes: list[tuple[Any, list[Edge]]] = []
        self._ends: grafting.Ends = {}
        hooks = engine.saved_tensors_hooks()
        self._recompute = hooks and grafting.recomputation_under(hooks)

    def keep(self, *custom_results: torch.Tensor) -> None:
        self._custom_results = [each.detach() for each in custom_results]

    def note_result(self, stage: int, place: int, result: torch.Tensor) -> None:
        """For a result that its stage cannot save. To hold it would be a cycle."""
        self._results.append((stage, place, grafting.weak_history_of(result)))

    def run_stage(
        self,
        number: int,
        reason: str,
        saved: Sequence[Any],
        gradients: Sequence[Any],
        real_results: dict[int, torch.Tensor],
        real_exits: Sequence[torch.Tensor | None],
    ) -> list[Any]:
        events.emit(RanEagerly(reason))
        self._check(number, reason, saved)
        stage, nodes = self.plan.stages[number], self._nodes or self._run_eagerly()
        starts = [(nodes[node][0], place) for node, place in stage.tangents]
        exits = [nodes[node][1][place] for node, place in stage.exits]

        def backward(gradients: Sequence[Any]) -> list[Any]:
            own = [nodes[node][0] for node in stage.nodes]
            return autograd_graph.differentiate(own, zip(starts, gradients, strict=True), exits)

        twins = {edge: x for edge, x in zip(exits, real_exits, strict=True) if x is not None}
        noted = [(place, find()) for owner, place, find in self._results if owner == number]
        for place, result in [*real_results.items(), *noted]:
            if result is not None:
                twins[starts[place]] = grafting.history_of(result)
        return grafting.run_grafted(backward, gradients, self._ends | twins)

    def _check(self, number: int, reason: str, saved: Sequence[Any]) -> None:
        self._values = self._values or self._run_compiled()
        for old, place in zip(saved, self.plan.stages[number].saved, strict=True):
            if place is not None and not _is_same(old, self._values[place]):
                raise RuntimeError(
                    f"a compiled graph has to run again because {reason}, but it gives other "
                    "values than at first. One of its inputs has been modified: by an inplace "
                    "operation, through .data or NumPy, or by the graph itself. Pass it a clone."
                )

    def _fresh_inputs(self) -> list[Any]:
        """As they were laid out, and with copies of those that the graph writes to."""
        inputs = list(self._inputs)
        for position, metadata in self.plan.tensors.items():
            x = metadata.map(self.evaluate)
            footprint = torch.Size(x.size), x.stride, x.dtype, x.device, 0
            inputs[position] = restore(inputs[position], footprint)
            if position in self.plan.written:
                inputs[position] = copy_into(footprint, inputs[position])
        return inputs

    def _run_compiled(self) -> list[Any]:
        # Under any mode, ATen takes other paths and rounds differently. So use one only if needed.
        with (
            self._state_of_the_first_run(intercepts=bool(self.plan.custom_results)),
            torch_private.InferenceMode(False),  # This also turns grad mode on.
        ):
            inputs = self._fresh_inputs()
            return [*inputs, *self.plan.forward(*inputs)]

    def _run_eagerly(self) -> list[tuple[Any, list[Edge]]]:
        with torch_private.InferenceMode(False):
            inputs = self._fresh_inputs()
            for position, history in self.histories.items():
                inputs[position] = grafting.Rejoined.apply(history, [inputs[position]])
        self._ends = {edge_of(each): each for each in tensors_in(inputs) if each.requires_grad}
        for position in self.histories.keys() & self.plan.with_history:
            self._ends[edge_of(inputs[position])] = self.histories[position]
        # Composite ops and views take other paths for fake tensors. A mode and this select them.
        with self._state_of_the_first_run(intercepts=True), engine.replaying_views(True):
            outputs = tensors_in(_AsTraced(self.plan.graph_module, self).run(*inputs))
        outputs += [inputs[position] for position in self.plan.with_history]
        nodes = list(autograd_graph.discover(outputs, self._ends).items())
        if len(nodes) != self.plan.node_count:
            raise RuntimeError("a compiled graph took another path when it ran again in eager")
        if self._recompute:
            grafting.call_before_unpacking(dict(nodes), self._recompute)
        self._nodes = nodes
        return nodes

    @contextlib.contextmanager
    def _state_of_the_first_run(self, intercepts: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, state in zip(self.plan.random_devices, self._random_states, strict=True):
                stack.callback(generator_of(device).set_state, generator_of(device).get_state())
                generator_of(device).set_state(state)
            stack.enter_context(engine.outside_batched_gradients())
            stack.enter_context(torch_private.InferenceMode(self.plan.inference_mode))
            stack.enter_context(under_switches(self.plan.state))
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            ignore_hooks = torch_private.ignore_saved_tensors_hooks
            stack.callback(ignore_hooks, ignore_hooks(True))
            if intercepts:
                # torch 2.10 crashes when it pops the last reference to a mode, so this has a name.
                mode = _WithoutCustomOps(map_values(self._custom_result, self.plan.custom_results))
                torch_private.push_dispatch_mode(mode)
                stack.callback(torch_private.pop_dispatch_mode)
            yield

    def _custom_result(self, planned: int | FakeTensor | None) -> torch.Tensor | None:
        if not isinstance(planned, FakeTensor):
            return None if planned is None else self._custom_results[planned].clone()
        x = planned.metadata.map(self.evaluate)  # Nothing that matters has read it.
        return torch.empty_strided(x.size, x.stride, dtype=x.dtype, device=x.device).zero_()

    def evaluate(self, value: Any) -> Any:
        """A symbolic number as it was in this call. Other values pass through."""
        if not isinstance(value, SYMBOLIC):
            return value
        numbers = dict(zip(self.plan.symbols, self.numbers, strict=True))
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
        if tape := self._replay.plan.tapes.get(node):
            return tape.play(*self.fetch_args_kwargs_from_env(node), self._replay.evaluate)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is checkpoint:
            return _AsTraced(args[0], self._replay).run(*args[1:])
        return substitute_for(target)(*args, **kwargs)


class _WithoutCustomOps:
    """A dispatch mode in which each custom op gives what it gave the first time."""

    def __init__(self, results: list[Any]) -> None:
        self._results = iter(results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {})) if op.namespace == "aten" else next(self._results)


@contextlib.contextmanager
def under_switches(values: global_state.Snapshot) -> Iterator[None]:
    """Run with all switches as they were when `global_state.snapshot()` was taken."""
    before = global_state.snapshot()
    try:
        _restore(values)
        yield
    finally:
        _restore(before)


def _restore(values: global_state.Snapshot) -> None:
    for switch, value in zip(global_state.SWITCHES, values, strict=True):
        if switch.get() != value:  # Other threads share most switches, so touch no more.
            switch.set(value)
