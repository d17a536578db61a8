"""Run a torch-level graph on fake tensors, so that a recorder sees the ATen ops beneath it."""

import bisect
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from minidynamo import markers, tensors
from minidynamo.autograd.tapes import Tape
from minidynamo.lowering.graphs import CannotLower
from minidynamo.lowering.recorder import Recorder
from minidynamo.tensors import torch_private
from minidynamo.tensors.numbers import SYMBOLIC

_STATE_CHANGES = (
    torch_private.set_grad_enabled,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
    torch.set_autocast_cache_enabled,
    torch.autocast_increment_nesting,
    torch.autocast_decrement_nesting,
    torch.clear_autocast_cache,
    tensors.enter_inference_mode,
    tensors.exit_inference_mode,
)


class Interpreter:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tags = recorder.builder.tags
        self.tapes: dict[Node, Tape] = {}
        self._starts: list[int] = []
        self._tags_from_start: list[dict[str, Any]] = []

    def tags_of(self, grad_fn: Any) -> dict[str, Any]:
        """The tags of the forward op that made an autograd node, found by the node's number."""
        place = bisect.bisect_right(self._starts, torch_private.sequence_number_of(grad_fn))
        return self._tags_from_start[max(place - 1, 0)]

    def run(self, graph_module: GraphModule, inputs: Any) -> Any:
        values: dict[Node, Any] = {}
        remaining_inputs, nodes = iter(inputs), iter(graph_module.graph.nodes)
        try:
            for node in nodes:
                if node.op == "placeholder":
                    values[node] = next(remaining_inputs)
                elif node.op == "output":
                    return map_arg(node.args[0], values.__getitem__)
                else:
                    values[node] = self._run_node(graph_module, node, values)
        finally:
            # The changes of state in a graph cancel out. After an error, the rest still must.
            for node in nodes:
                if node.target in _STATE_CHANGES:
                    values[node] = node.target(*map_arg(node.args, values.__getitem__))

    def _run_node(self, graph_module: GraphModule, node: Node, values: dict[Node, Any]) -> Any:
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs = map_arg(node.kwargs, values.__getitem__)
        function: Any = node.target
        if node.op in ("get_attr", "call_module"):
            body = getattr(graph_module, function, None)
            if node.op == "call_module" or not isinstance(body, GraphModule):
                raise CannotLower(f"the graph holds {function} instead of taking it as an input")
            return body
        if function in _STATE_CHANGES:
            return function(*args, **kwargs)
        if function is tensors.checkpoint:
            return self._run_checkpoint(args[0], args[1:])
        if node.op == "call_function" and _computes_number(node, args):
            return tensors.calculate(function, *args)
        self.tags.update(stack_trace=node.stack_trace, modules=node.meta.get("modules", ()))
        self.recorder.mode.shape_env.blame(
            getattr(function, "__name__", function), node.stack_trace
        )
        self._starts.append(torch_private.next_autograd_sequence_number())
        self._tags_from_start.append(dict(self.tags))
        if node.op == "call_method":
            function = getattr(type(args[0]), function)
        elif id(function) in markers.allowed_in_graph:
            self.tapes[node] = Tape(self.recorder)
            return self.tapes[node].record(function, args, kwargs)
        return self.recorder.mode.call(function, args, kwargs)

    def _run_checkpoint(self, body: GraphModule, args: Any) -> Any:
        """Inline the body, and tag its nodes for the partitioner."""
        if self.tags["checkpoint"] is not None:
            return self.run(body, args)
        self.tags["checkpoint"] = len(self._starts)
        results = self.run(body, args)
        self.tags["checkpoint"] = None
        return results


def _computes_number(node: Node, args: Any) -> bool:
    """Whether this is a function such as `math.sqrt`, which would fix a symbolic argument."""
    values = (node.meta.get("example_value"), *args)
    return not node.kwargs and all(isinstance(each, (int, float, *SYMBOLIC)) for each in values)
