"""The FX graph under construction (Dynamo: `OutputGraph`)."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from minidynamo.events.tracing import format_stack
from minidynamo.guards.sources import Source, short_name
from minidynamo.settings import config
from minidynamo.tensors import Expr, Storage, calculate, expression_of, hint_of
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Tensor

stack_trace_of = functools.lru_cache(maxsize=1024)(format_stack)


class GraphBuilder:
    parent: "GraphBuilder | None" = None
    """The builder of the graph that calls this one, if it is a plug-in's subgraph."""
    inputs_at_risk = 0
    """How many of the `written_inputs` are written before Python computes a number that may fail.
    They are not saved if the backend puts off all writes until after that."""
    writes_in_part, objects_seen = False, 0

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.graph = Graph()
        self.submodules: dict[str, Any] = {}
        """What `get_attr` nodes load: subgraphs, and constants that FX cannot print."""
        self.inputs: dict[Node, tuple[Source, Any]] = {}
        """For each placeholder, its source and its real value."""
        self.op_count = 0
        self._last_placeholder: Node | None = None
        self.number_nodes: dict[Expr, Any] = {}

        # What it would take to undo a run of the graph that failed half way.
        self.written_inputs: dict[Storage, Computed] = {}
        self.saved_inputs: dict[Storage, Computed] = {}
        self.holders: dict[Storage, list[Computed]] = {}  # Those among the `objects_seen`.
        self.written: set[Storage] = set()
        self.is_random = self.may_raise = False

        self.borrowed: dict[Storage, Storage] = {}
        """For each tensor that was made from a plug-in's value, whose memory it has."""
        self.after_each_op: dict[type, Any] = {}
        """What plug-ins want to be called after each op on tensors, by its class."""

    def add(self, kind: str, target: Any, args: Any, kwargs: Any, example: Any) -> Node:
        node = self.graph.create_node(kind, target, tuple(args), kwargs)
        node.meta["instruction"] = self.trace.frames[0].current
        self.op_count += 1
        return self.annotate(node, example)

    def annotate(self, node: Node, example: Any) -> Node:
        node.meta["example_value"] = example
        node.stack_trace = stack_trace_of(self.trace.user_stack())
        if self.trace.recorder:
            self.trace.recorder.after_node(self, node)
        return node

    def placeholder(self, name: str, example: Any) -> Node:
        last = self._last_placeholder
        with self.graph.inserting_after(last) if last else self.graph.inserting_before(None):
            node = self.graph.placeholder("self_" if name == "self" else name)
        node.target = node.name  # FX makes names unique, but not targets.
        self._last_placeholder = node
        return self.annotate(node, example)

    def add_input(self, source: Source, real: Any, example: Any) -> Node:
        node = self.placeholder(short_name(source), example)
        node.meta["source"] = source.name
        self.inputs[node] = source, real
        return node

    def node_of(self, tensor: Computed) -> Node:
        if tensor.node and tensor.node.graph is self.graph:
            return tensor.node
        assert tensor.source
        at_entry = tensor.fake
        if isinstance(tensor, Tensor):  # A second fake, because in-place ops may change the first.
            at_entry = self.trace.fake_mode.from_real(tensor.real, layout=tensor.symbolic_layout)
            for stride in tensor.stride_symbols:  # No size tells them, so they are inputs too.
                self.node_of_number(stride)
        tensor.node = self.add_input(tensor.source, tensor.real, at_entry)
        return tensor.node

    def refuse_if_full(self) -> None:
        if self.op_count >= config.max_graph_nodes:
            raise Unsupported(Break.LIMIT, "the graph has reached config.max_graph_nodes")

    def node_of_number(self, symbolic: Any) -> Any:
        """The node that computes a symbolic number, or the number if it has become a constant."""
        expression = expression_of(symbolic)
        return expression.evaluate(self._symbol_node, self._apply, self.number_nodes)

    def _symbol_node(self, name: str) -> Node:
        key = self.trace.fake_mode.shape_env.symbols[name]
        if key not in self.number_nodes:
            symbol = self.trace.symbols[name]
            if symbol.size_of:
                tensor, dim = symbol.size_of
                self.node_of(tensor)
                entry = next(node for node, (at, _) in self.inputs.items() if at is tensor.source)
                node = self.add("call_method", "size", (entry, dim), {}, symbol.symbolic)
            else:
                node = self.add_input(symbol.source, hint_of(symbol.symbolic), symbol.symbolic)
            self.number_nodes[key] = node
        return self.number_nodes[key]

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Node:
        examples = torch.fx.map_arg(operands, lambda node: node.meta["example_value"])
        is_misprinted = function is operator.pow and not isinstance(operands[0], Node)  # `-2 ** n`
        target = pow if is_misprinted else function
        return self.add("call_function", target, operands, {}, calculate(function, *examples))

    def finish(self, outputs: list[Node]) -> GraphModule:
        self.graph.output(tuple(outputs))
        module = GraphModule(self.submodules, self.graph)
        module.meta["fake_mode"] = self.trace.fake_mode
        module.meta.update(may_raise=self.may_raise, inputs_at_risk=self.inputs_at_risk)
        return module
