"""The one way to trace a function into a subgraph (Dynamo: `speculate_subgraph`).

A subgraph may run later than its place in the program, twice, or not at all. That is only the
same as running the function if it has no graph break and no side effect. Otherwise the
speculation is dropped with the rest of the trace, and the call that needed it runs in eager.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from minidynamo import tensors
from minidynamo.cpython.generated import fresh_name
from minidynamo.tracer import calls, exceptions, values
from minidynamo.tracer.breaks import Break, Restart, Unsupported
from minidynamo.tracer.graph import GraphBuilder
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Tensor, Variable, reachable, serial_numbers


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

    def parameter(self, name: str, like: tensors.FakeTensor, requires_grad: bool = False) -> Tensor:
        """An input that the op itself provides, such as a gradient. These come first."""
        fake = self.trace.fake_mode.make_input(like.metadata.compacted(), requires_grad, False)
        tensor = Tensor(torch.Tensor, fake)
        tensor.node = self.placeholder(name, fake)
        return tensor

    def given(self) -> list[tensors.FakeTensor]:
        inputs = self.graph.find_nodes(op="placeholder")
        return tensors.operators.tensors_in([node.meta["example_value"] for node in inputs])

    def install(self, name: str, outputs: Sequence[Tensor | None]) -> Node:
        """Finish the graph. Returns the node by which its parent refers to it."""
        name = fresh_name(name, set(self.parent.submodules))
        nodes: list[Any] = [each and self.node_of(each) for each in outputs]
        self.parent.submodules[name] = self.finish(nodes)
        self.parent.submodules[name].meta["subgraph"] = name
        node = self.parent.graph.get_attr(name)
        node.meta["example_value"] = None
        return node

    def install_unless_refused(self, name: str, outputs: Sequence[Tensor | None]) -> Node:
        """For an op that a backend of the user's may fail on. The graph then breaks at it."""
        refusals = notes(self.trace, "refusals")
        if refusals:
            raise refuse("the backend cannot take it as a subgraph")

        def trace_again() -> None:
            refusals.add(name)
            raise Restart

        node = self.install(name, outputs)
        if not self.trace.options.fullgraph:
            self.parent.submodules[str(node.target)].meta["if refused"] = trace_again
        return node

    def pass_on_effects(self) -> None:
        """For a subgraph that runs while its parent does."""
        self.parent.written |= self.written
        self.parent.is_random |= self.is_random
        self.parent.may_raise |= self.may_raise


def notes(trace: Trace, subject: str) -> set[Any]:
    """What earlier traces of this place have found out, before they restarted."""
    return trace.options.history.setdefault(subject, set())


def refuse(reason: str) -> Unsupported:
    """Why a speculation fails. `blamed_on` gives the break its kind."""
    return Unsupported(Break.PYTHON, reason)


@contextlib.contextmanager
def blamed_on(kind: Break, feature: str) -> Iterator[None]:
    """Any break in here is one at the call of the feature, and names that."""
    try:
        yield
    except Unsupported as failure:
        wrapped = Unsupported(kind, f"{feature} runs in eager: {failure.reason}")
        wrapped.stack = failure.stack
        raise wrapped from None


def speculate(
    body: SubgraphBuilder,
    function: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable] | None = None,
) -> Variable:
    """Trace a call into `body`, and make sure that it does nothing but compute its result."""
    trace, state = body.trace, body.trace.torch_state
    state.bring_graph_up_to_date()
    before, limit = state.current(), trace.read_only_before
    trace.graph, trace.read_only_before = body, next(serial_numbers)
    try:
        result = calls.call(trace, function, args, kwargs)
        if state.current() != state.at_entry | before:
            raise refuse("it leaves grad mode or autocast changed")
        state.bring_graph_up_to_date()
    except exceptions.Raised as raised:
        raise refuse(f"it raises {raised.exception.cls.__name__}") from None
    finally:
        trace.graph, trace.read_only_before = body.parent, limit

    outside = {each.fake_storage for each in body.given()}
    if any(each.is_input or each in outside for each in body.written):
        raise refuse("it writes to a tensor that is not its own")
    if any(isinstance(each, values.Iterator) for each in reachable(result)):
        raise refuse("it returns an iterator")
    return result


def add_op(trace: Trace, op: Any, args: Any, kwargs: Any, results: Sequence[Tensor | None]) -> Node:
    """A node for an op that takes subgraphs. From now on `results` are the items of its tuple."""
    fakes = tuple(each and each.fake for each in results)
    node = trace.graph.add("call_function", op, args, kwargs, fakes)
    trace.note_progress()
    for index, tensor in enumerate(results):
        if tensor:
            pick = (node, index)
            tensor.node = trace.graph.add("call_function", operator.getitem, pick, {}, tensor.fake)
    return node
