"""Work out, while compiling, what a later replay of the forward pass has to know."""

import operator

from torch.fx import Node

from minidynamo.autograd.backward import Backward
from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import Function, effects_at
from minidynamo.lowering.recording import Input
from minidynamo.tensors.operators import name_of, tensors_in

# A written input of at most this many bytes, such as a running mean, is copied on each call.
_SMALL = 1 << 18
# After their first result, these ops return what may differ from run to run: memory that they do
# not fill, or running statistics.
_LEAVE_SCRATCH = ("attention", "embedding_bag", "ctc_loss", "cudnn", "rnn", "batch_norm")


class ReplayPlan:
    def __init__(self, backward: Backward, forward: Function, values: list[Node]) -> None:
        """`forward` is the compiled forward graph, and returns `values`."""
        recording, inputs = backward.recording, backward.recording.inputs
        self.recording, self.nodes = recording, backward.nodes
        self.forward, self.values = forward, values

        # The inputs that are tensors, by position.
        self.copied = [each.position for each in inputs if _is_worth_copying(each)]
        states = {position for stage in backward.stages for position in stage.states}
        self.others = [
            x.position
            for x in inputs
            if (x.memory.is_written or x.grad_fn or not x.required_grad)
            and x.position not in states
        ]
        """All but the unwritten leaves that require grad. A write may change their history."""

        nodes = [node for node in recording.builder.graph.nodes if not node.meta.get("backward")]
        drawn = tensors_in([node.meta["val"] for node in nodes if effects_at(node).random])
        self.random_devices = list(dict.fromkeys(each.device for each in drawn))
        self.custom_calls = [node for node in nodes if effects_at(node).opaque]
        self.kept = results_of_custom_ops(values)


def results_of_custom_ops(forward: list[Node]) -> list[Node]:
    """Each call keeps these, since an op that may have effects runs only once."""
    return [x for x in forward if graphs.is_tensor(x) and effects_at(graphs.maker_of(x)).opaque]


def _is_worth_copying(each: Input) -> bool:
    """The old values of a large input are kept only if the graph makes all of it anew, as for
    `relu_` on an activation. Otherwise a replay starts from the new ones, and checks."""
    is_activation = each.gains_history and not each.memory.is_written_in_place
    return each.memory.is_written and (is_activation or graphs.bytes_of(each.placeholder) <= _SMALL)


def is_scratch(node: Node) -> bool:
    is_extra = node.target is operator.getitem and bool(node.args[1])
    return is_extra and any(word in name_of(graphs.op_behind(node)) for word in _LEAVE_SCRATCH)
