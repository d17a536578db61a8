"""Work out, while compiling, what a later replay of the forward pass has to know."""

import operator
from typing import Any

from torch.fx import Node

from minidynamo.autograd.backward import Backward, Stage
from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import Function, effects_at
from minidynamo.lowering.recording import Input
from minidynamo.tensors import FakeTensor
from minidynamo.tensors.operators import name_of, tensors_in

# A written input of at most this many bytes, such as a running mean, is copied on each call.
_SMALL = 1 << 18
# After their first result, these ops return what may differ from run to run: memory that they do
# not fill, or running statistics.
_LEAVE_SCRATCH = ("attention", "embedding_bag", "ctc_loss", "cudnn", "rnn", "batch_norm")


class StagePlan:
    """A stage, with each autograd node named by its place in the order of discovery."""

    def __init__(self, backward: Backward, stage: Stage, saved: list[int | None]) -> None:
        places = {node: place for place, node in enumerate(backward.nodes)}
        self.nodes = [places[node] for node in stage.nodes]
        self.tangents = [(places[node], result) for node, result in stage.tangents]
        sources = {
            edge: (places[node], index)
            for node in stage.nodes
            for index, edge in enumerate(backward.nodes[node])
        }
        self.exits = [sources[edge] for edge in stage.exits]
        """A node, and which of its edges."""
        self.saved = saved
        """Where each saved tensor is among the inputs and then the values of the forward graph."""


class ReplayPlan:
    def __init__(
        self, backward: Backward, forward: Function, values: list[Node], saved: list[list[Node]]
    ) -> None:
        """`forward` is the compiled forward graph, and returns `values`."""
        recording, inputs = backward.recording, backward.recording.inputs
        self.graph_module, self.tapes = recording.graph_module, recording.interpreter.tapes
        self.state, self.inference_mode = recording.state_at_entry
        self.forward, self.node_count = forward, len(backward.nodes)
        self.symbols = [each.source for each in recording.builder.symbols]
        known = enumerate([*recording.placeholders, *values])
        places = {node: place for place, node in known if not _is_scratch(node)}
        self.stages = [
            StagePlan(backward, stage, [*map(places.get, nodes)])
            for stage, nodes in zip(backward.stages, saved, strict=True)
        ]

        # The inputs that are tensors, by position.
        self.tensors = {each.position: graphs.metadata_of(each.placeholder) for each in inputs}
        self.written = [each.position for each in recording.written_inputs()]
        self.with_history = [each.position for each in inputs if each.gains_history]
        self.copied = [each.position for each in inputs if _is_worth_copying(each)]
        self.others = [
            x.position for x in inputs if x.memory.is_written or x.grad_fn or not x.required_grad
        ]
        """All but the unwritten leaves that require grad. A write may change their history."""

        nodes = [node for node in recording.builder.graph.nodes if not node.meta.get("backward")]
        drawn = tensors_in([node.meta["val"] for node in nodes if effects_at(node).random])
        self.random_devices = list(dict.fromkeys(each.device for each in drawn))
        kept = results_of_custom_ops(values)
        self.custom_results = [
            _result_of(node, node.meta["val"], kept) for node in nodes if effects_at(node).opaque
        ]
        """What each custom op returns: a tensor is its place among the kept ones, or a fake."""


def results_of_custom_ops(forward: list[Node]) -> list[Node]:
    """Each call keeps these, since an op that may have effects runs only once."""
    ops = ((node, graphs.op_behind(node)) for node in filter(graphs.is_tensor, forward))
    return [node for node, op in ops if op and op.namespace != "aten"]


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
