"""Work out, while compiling, what a later replay of the forward pass has to know."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from minidynamo.autograd.backward import Backward, Stage
from minidynamo.autograd.tapes import Tape
from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import effects_at
from minidynamo.lowering.recording import Input
from minidynamo.tensors import FakeTensor, expression_of, global_state
from minidynamo.tensors.metadata import Metadata
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tensors.operators import name_of, tensors_in

# A written input of at most this many bytes, such as a running mean, is copied on each call.
_SMALL = 1 << 18
# After their first result, these ops return what may differ from run to run: memory that they do
# not fill, or running statistics.
_LEAVE_SCRATCH = ("attention", "embedding_bag", "ctc_loss", "cudnn", "rnn", "batch_norm")


@dataclass(frozen=True)
class StagePlan:
    """A stage, with each autograd node named by its place in the order of discovery."""

    nodes: tuple[int, ...]
    tangents: tuple[tuple[int, int], ...]
    """A node, and which of its results."""
    exits: tuple[tuple[int, int], ...]
    """A node, and which of its edges."""
    saved: tuple[int | None, ...]
    """Where each saved tensor is among the inputs and then the values of the forward graph."""


@dataclass(frozen=True)
class ReplayPlan:
    graph_module: GraphModule
    tapes: dict[Node, Tape]
    forward: Callable[..., Any]
    """The compiled forward graph."""
    stages: tuple[StagePlan, ...]
    node_count: int
    symbols: tuple[str, ...]
    tensors: dict[int, Metadata]
    """The inputs that are tensors, by position."""
    written: tuple[int, ...]
    with_history: tuple[int, ...]
    """The written inputs whose writes autograd records."""
    copied: tuple[int, ...]
    others: tuple[int, ...]
    """All tensors but the unwritten leaves that require grad. A write may change their history."""
    custom_results: list[Any]
    """What each custom op returns: a tensor is its place among the kept ones, or else a fake."""
    random_devices: tuple[torch.device, ...]
    state: global_state.Snapshot
    inference_mode: bool

    def evaluate(self, numbers: tuple[Any, ...], value: Any) -> Any:
        """A symbolic number in the call that had these symbols. Other values pass through."""
        if not isinstance(value, SYMBOLIC):
            return value
        return expression_of(value).evaluate(
            lambda name: numbers[self.symbols.index(name)], operator.call
        )


def results_of_custom_ops(forward: list[Node]) -> list[Node]:
    """Each call keeps these, since an op that may have effects runs only once."""
    return [
        node for node in forward if graphs.is_tensor(node) and effects_at(_whole_of(node)).opaque
    ]


def _whole_of(node: Node) -> Node:
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def plan_replay(
    backward: Backward,
    forward: Callable[..., Any],
    values: list[Node],
    saved: list[list[Node]],
    entry: tuple[global_state.Snapshot, bool],
) -> ReplayPlan:
    """`forward` returns `values`. `entry` is the global state and inference mode of the caller."""
    recording = backward.recording
    places = {node: place for place, node in enumerate([*recording.placeholders, *values])}
    places = {node: place for node, place in places.items() if not _is_scratch(node)}

    def positions(test: Callable[[Input], Any]) -> tuple[int, ...]:
        return tuple(each.position for each in recording.inputs if test(each))

    nodes = [node for node in recording.builder.graph.nodes if not node.meta.get("backward")]
    drawn = tensors_in([node.meta["val"] for node in nodes if effects_at(node).random])
    kept = results_of_custom_ops(values)
    return ReplayPlan(
        recording.graph_module,
        recording.interpreter.tapes,
        forward,
        _plan_stages(backward, [tuple(map(places.get, each)) for each in saved]),
        len(backward.nodes),
        symbols=tuple(each.source for each in recording.builder.symbols),
        tensors={each.position: graphs.metadata_of(each.placeholder) for each in recording.inputs},
        written=positions(lambda each: each.memory.is_written),
        with_history=positions(lambda each: each.gains_history),
        copied=positions(_is_worth_copying),
        others=positions(lambda x: x.memory.is_written or x.grad_fn or not x.required_grad),
        custom_results=[
            _result_of(node, node.meta["val"], kept) for node in nodes if effects_at(node).opaque
        ],
        random_devices=tuple(dict.fromkeys(each.device for each in drawn)),
        state=entry[0],
        inference_mode=entry[1],
    )


def _plan_stages(backward: Backward, saved: list[tuple[int | None, ...]]) -> tuple[StagePlan, ...]:
    places = {node: place for place, node in enumerate(backward.nodes)}

    def plan(stage: Stage, saved: tuple[int | None, ...]) -> StagePlan:
        sources = {
            edge: (places[node], n)
            for node in stage.nodes
            for n, edge in enumerate(backward.nodes[node])
        }
        return StagePlan(
            tuple(places[node] for node in stage.nodes),
            tuple((places[node], place) for node, place in stage.tangents),
            tuple(sources[edge] for edge in stage.exits),
            saved,
        )

    return tuple(map(plan, backward.stages, saved))


def _is_worth_copying(each: Input) -> bool:
    """The old values of a large input are kept only if the graph makes all of it anew, as for
    `relu_` on an activation. Otherwise a replay starts from the new ones, and checks."""
    is_activation = each.gains_history and not each.memory.is_written_in_place
    return each.memory.is_written and (is_activation or graphs.bytes_of(each.placeholder) <= _SMALL)


def _is_scratch(node: Node) -> bool:
    is_extra = node.target is operator.getitem and bool(node.args[1])
    return is_extra and any(word in name_of(graphs.op_behind(node)) for word in _LEAVE_SCRATCH)


def _result_of(node: Node | None, value: Any, kept: list[Node]) -> Any:
    if isinstance(value, FakeTensor):
        return kept.index(node) if node in kept else value
    if value is None:
        return None
    items = {user.args[1]: user for user in node.users} if node else {}
    return type(value)(_result_of(items.get(n), each, kept) for n, each in enumerate(value))
