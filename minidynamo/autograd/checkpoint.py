"""`torch.utils.checkpoint.checkpoint`, as a higher-order op (Dynamo: `higher_order_ops.py`).

Its function is traced speculatively, into a subgraph that the backward pass can run again. That
is only the same as running the function again if it has no graph break and no side effect.
Otherwise the speculation is dropped with the rest of the trace, and the call runs in eager.
"""

import operator
from typing import Any

import torch.utils.checkpoint
from torch.fx import Node

from minidynamo import tensors
from minidynamo.lowering.recording import HIGHER_ORDER_OPS, Interpreter
from minidynamo.tracer import calls, data, exceptions
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.graph import GraphBuilder
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Iterator, Tensor, Variable, reachable, serial_numbers

# The options of checkpoint(), and the values for which the subgraph does the same.
OPTIONS = {"use_reentrant": False, "preserve_rng_state": True, "debug": False, "early_stop": True}


def checkpoint(body: Any, *args: Any) -> tuple[Any, ...]:
    """The op: run the graph `body`, and run it again in the backward pass.

    On fake tensors there is nothing to save, so the body just runs.
    """
    if any(isinstance(each, tensors.FakeTensor) for each in args) or not torch.is_grad_enabled():
        return body(*args)
    return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False)


def record_checkpoint(interpreter: Interpreter, body: Any, *args: Any) -> Any:
    """Lowering inlines the body, and tags its nodes for the partitioner to recompute."""
    tags, outer = interpreter.tags, interpreter.tags["checkpoint"]
    tags["checkpoint"] = len(interpreter.recorder.builder.graph.nodes) if outer is None else outer
    results = interpreter.run(body, args)
    tags["checkpoint"] = outer
    return results


HIGHER_ORDER_OPS[checkpoint] = record_checkpoint


class SubgraphBuilder(GraphBuilder):
    """Builds a graph whose inputs are nodes of its parent (Dynamo: `SubgraphTracer`)."""

    parent: GraphBuilder

    def __init__(self, parent: GraphBuilder) -> None:
        super().__init__(parent.trace)
        self.parent, self.borrowed = parent, parent.borrowed
        self.written_inputs, self.saved_inputs = parent.written_inputs, parent.saved_inputs
        self.lifted: dict[Node, Node] = {}
        """For each node of the parent that is used, its placeholder."""

    def node_of(self, tensor: Computed) -> Node:
        if tensor.node and tensor.node.graph is self.graph:
            return tensor.node
        return self.lift(self.parent.node_of(tensor))

    def node_of_number(self, symbolic: Any) -> Any:
        return self.lift(self.parent.node_of_number(symbolic))

    def lift(self, node: Any) -> Any:
        if isinstance(node, Node) and node not in self.lifted:
            self.lifted[node] = self.placeholder(node.name, node.meta["example_value"])
        return self.lifted[node] if isinstance(node, Node) else node


@model(torch.utils.checkpoint.checkpoint)
def trace_checkpoint(
    trace: Trace, function: Variable, /, *args: Variable, **kwargs: Variable
) -> Variable:
    options = {name: data.to_python(trace, kwargs.pop(name)) for name in OPTIONS if name in kwargs}
    is_plain = "use_reentrant" in options and options.items() <= OPTIONS.items()
    if not is_plain or kwargs.keys() & {"context_fn", "determinism_check"}:
        reason = "checkpoint() is only traced with use_reentrant=False and its other defaults"
        raise Unsupported(Break.UNKNOWN_CALL, reason)
    trace.torch_state.guard_entry()
    if not torch.is_grad_enabled():
        return calls.call(trace, function, list(args), kwargs)

    trace.torch_state.bring_graph_up_to_date()
    outer, body = trace.graph, SubgraphBuilder(trace.graph)
    try:
        result = speculate(trace, body, function, list(args), kwargs)
    except Unsupported as failure:
        wrapped = Unsupported(Break.CHECKPOINT, f"checkpoint() runs in eager: {failure.reason}")
        wrapped.stack = failure.stack
        raise wrapped from None

    parts = (each for each in reachable(result) if isinstance(each, Tensor))
    outputs = [each for each in parts if each.node and each.node.graph is body.graph]
    name = f"checkpointed_{len(outer.submodules)}"
    outer.submodules[name] = body.finish([body.node_of(each) for each in outputs])
    inputs = (outer.graph.get_attr(name), *body.lifted)
    fakes = tuple(each.fake for each in outputs)
    node = outer.add("call_function", checkpoint, inputs, {}, fakes)
    for index, tensor in enumerate(outputs):
        tensor.node = outer.add("call_function", operator.getitem, (node, index), {}, tensor.fake)
    outer.written |= body.written
    outer.is_random |= body.is_random
    outer.may_raise |= body.may_raise
    return result


def speculate(
    trace: Trace,
    body: SubgraphBuilder,
    function: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> Variable:
    state = trace.torch_state
    before, outer, limit = state.current(), trace.graph, trace.read_only_before
    trace.graph, trace.read_only_before = body, next(serial_numbers)
    try:
        result = calls.call(trace, function, args, kwargs)
        if any(
            before.get(each, state.at_entry[each]) != now for each, now in state.current().items()
        ):
            raise Unsupported(Break.CHECKPOINT, "it leaves grad mode or autocast changed")
        state.bring_graph_up_to_date()
    except exceptions.Raised as raised:
        raise Unsupported(Break.CHECKPOINT, f"it raises {raised.exception.cls.__name__}") from None
    finally:
        trace.graph, trace.read_only_before = outer, limit

    given = (node.meta["example_value"] for node in body.lifted)
    outside = {tensors.storage_of(each) for each in given if isinstance(each, tensors.FakeTensor)}
    if outside & body.written:
        raise Unsupported(Break.CHECKPOINT, "it writes to a tensor that is not its own")
    if any(isinstance(each, Iterator) for each in reachable(result)):
        raise Unsupported(Break.CHECKPOINT, "it returns an iterator")
    return result
