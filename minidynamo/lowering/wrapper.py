"""Write the function that stands in for the torch-level graph.

Compiled graphs are functional and return plain new tensors. All else that the caller can observe
happens in this function, with real ops: the in-place ops between those graphs, and the views that
are returned. Views made here alias and differentiate as eager's do.
"""

import functools
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from minidynamo import events
from minidynamo.cpython import generated
from minidynamo.events.lowering import GraphLowered, Level
from minidynamo.lowering import excerpts, graphs, run_time
from minidynamo.lowering.aliases import Alias, Memory, ViewOp
from minidynamo.lowering.graphs import Function
from minidynamo.lowering.recording import Recording
from minidynamo.tensors import FakeTensor, expression_of, global_state, torch_private
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tensors.operators import aten, map_values, name_of, overloads
from minidynamo.tensors.torch_private import TensorBase

# Calling a method takes a third of the time of calling through `torch.ops`.
_SAME_AS_METHOD = "view.default t transpose.int permute select.int unsqueeze detach unbind.int"
_METHODS = {op: name_of(op) for op in overloads(_SAME_AS_METHOD)} | {aten.sym_size.int: "size"}


class RuntimeWrapper:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.graph = recording, Graph()
        self.objects = types.SimpleNamespace()
        """What the function calls and reads, as attributes of its `self`."""
        self.values: dict[Node, Node] = {}
        """The node here for each node of the recorded graph."""
        self.roots: dict[Memory, Node] = {}
        """The tensor that the caller knows each memory by."""
        self._views: dict[ViewOp, Node] = {}
        self.inputs = self.take_inputs()

    def take_inputs(self) -> list[Node]:
        """Those of the torch-level graph."""
        inputs = [self.graph.placeholder(node.name) for node in self.recording.placeholders]
        self.values.update(zip(self.recording.placeholders, inputs, strict=True))
        for each in self.recording.inputs:
            root = self.roots[each.memory] = inputs[each.position]
            if each.memory.is_written and torch_private.version_of(each.fake) == 0:
                # It was written without a new version, as through `.data` or by batch norm.
                self.values[each.placeholder] = self.graph.call_function(getattr, (root, "data"))
            elif each.memory.is_written_in_place and each.fake.requires_grad:
                # Autograd must not follow the views that are written, nor save this very tensor.
                self.values[each.placeholder] = self.call_method("detach", root)
        for node, constant in self.recording.recorder.constants.items():
            self.values[node] = self.constant("constant", constant)
        return inputs

    def constant(self, name: str, value: Any) -> Node:
        return self.graph.create_node("get_attr", self._keep(name, value))

    def _keep(self, name: str, value: Any) -> str:
        name = f"{name}_{len(vars(self.objects))}"
        setattr(self.objects, name, value)
        return name

    def call(self, name: str, function: Function, *args: Any, **kwargs: Any) -> Node:
        return self.graph.create_node("call_module", self._keep(name, function), args, kwargs)

    def item(self, sequence: Node, index: int) -> Node:
        return self.graph.call_function(operator.getitem, (sequence, index))

    def value(self, node: Any) -> Any:
        """A recorded value. Views and numbers are computed here, from what the graphs returned."""
        if isinstance(node, SYMBOLIC):
            return expression_of(node).evaluate(
                lambda name: self.value(self.recording.builder.symbol(name)),
                lambda function, *operands: self.graph.call_function(function, operands),
            )
        if not isinstance(node, Node):
            return node
        for missing in excerpts.missing_ancestors([node], self.values.__contains__):
            args, kwargs = map_values(self.value, (missing.args, missing.kwargs))
            self.values[missing] = self._call_op(missing.target, args, kwargs)
        return self.values[node]

    def call_method(self, name: str, *args: Any) -> Node:
        """Torch's own method, whatever `torch.Tensor` has been patched with."""
        return self.call(name, getattr(TensorBase, name), *args)

    def _call_op(self, op: Any, args: Any, kwargs: Any) -> Node:
        if op is aten._reshape_alias.default:
            op, args = aten.view.default, args[:2]
        if op in _METHODS and not kwargs:
            return self.call_method(_METHODS[op], *args)
        return self.graph.call_function(op, args, kwargs)

    def compute(
        self, work: list[Node], results: Iterable[Node], compiler: graphs.Compiler, level: Level
    ) -> None:
        """Call one compiled graph, or one for each stretch between in-place ops."""
        recording = self.recording
        inputs = recording.placeholders
        for body, outputs in excerpts.stretches(work, results):
            if (first := next(iter(body))).meta.get("in_place"):
                args, kwargs = map_values(self.value, (first.args, first.kwargs))
                is_copy = first.target is aten.copy_.default and not kwargs
                op = self._below_autograd(TensorBase.copy_ if is_copy else first.target)
                self.values[first] = self.call(first.name, op, *args, **kwargs)
            else:
                excerpt = excerpts.extract(recording.mode, body, outputs, inputs, graphs.is_free)
                events.emit(GraphLowered(level, excerpt.graph_module))
                compiled = self._below_autograd(compiler(excerpt.graph_module))
                self.call_compiled(compiled, [*map(self.value, excerpt.inputs)], outputs)
            inputs = list(recording.builder.symbols.values())

    def call_compiled(self, compiled: Function, arguments: list[Node], outputs: list[Node]) -> None:
        results = self.call("compiled", compiled, *arguments)
        results.meta["is_compiled"] = True
        for index, node in enumerate(outputs):
            self.values[node] = self.item(results, index)
            if graphs.is_view(node):  # Its memory is new, and so autograd must not see a view.
                self.values[node] = self.call_method("detach", self.values[node])

    def _below_autograd(self, function: Any) -> Function:
        """Casts and derivatives are in the graph already, so autocast and autograd must be off."""
        recording = self.recording
        if global_state.is_any_autocast_enabled():
            function = run_time.inside(torch_private.without_autocast, function)
        if recording.inference_mode != torch.is_inference_mode_enabled():
            mode = functools.partial(torch_private.InferenceMode, recording.inference_mode)
            return run_time.inside(mode, run_time.inside(torch.no_grad, function))
        return run_time.without_grad(function) if recording.is_followed_by_autograd() else function

    def tensor(self, alias: Alias) -> Node:
        """The tensor that the caller gets for an alias: its root, or a real view of that."""
        memory = alias.memory
        node = self.roots.get(memory) or self.value(self.recording.results[memory])
        for view in alias.lineage()[1:]:
            view_op = view.made_by
            assert view_op is not None
            if view_op not in self._views:
                self._views[view_op] = self._call_view(view_op, node)
            node = self._views[view_op]
            if view.index is not None:
                node = self.item(node, view.index)
        return node

    def _call_view(self, view_op: ViewOp, parent: Node) -> Node:
        args, kwargs = map_values(self.value, (view_op.args, view_op.kwargs))
        if view_op.grad_enabled == torch.is_grad_enabled():
            return self._call_op(view_op.op, (parent, *args), kwargs)
        grad_mode = torch.enable_grad if view_op.grad_enabled else torch.no_grad
        return self.call("view", run_time.inside(grad_mode, view_op.op), parent, *args, **kwargs)

    def finish(self) -> Function:
        def output(value: Any) -> Any:
            if isinstance(value, FakeTensor):
                return self.tensor(self.recording.recorder.alias_of(value))
            return self.value(value)

        return self.returning(map_values(output, self.recording.outputs))

    def returning(self, outputs: Any) -> Function:
        call, *items = list(self.graph.nodes)[len(self.inputs) :] or [None]
        passes_inputs_on = call and call.meta.get("is_compiled") and list(call.args) == self.inputs
        only_unpacks = all(each.target is operator.getitem for each in items)
        if passes_inputs_on and only_unpacks and outputs == tuple(items):
            return getattr(self.objects, call.target)  # There is nothing to add.
        self.graph.output(outputs)
        code = self.graph.python_code("self")
        namespace = generated.execute("wrapper", code.src, dict(code.globals))
        return types.MethodType(namespace["forward"], self.objects)
