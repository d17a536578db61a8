"""Lower a function without the tracer, and compare it with eager."""

import itertools
from dataclasses import dataclass

import comparer
import torch
from torch.fx import Graph, GraphModule

from minidynamo import events
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, GraphPartitioned
from minidynamo.lowering import lower
from minidynamo.tensors import FakeMode

TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
"""Tight, since ATen computes both sides."""


def graph_of(function, inputs, symbolic=False):
    """A torch-level graph with one node, which calls `function` and returns its tuple."""
    mode, graph, names = FakeMode(), Graph(), (f"s{n}" for n in itertools.count())
    for place, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            dims = [dim for dim, size in enumerate(value.shape) if symbolic and size > 1]
            sizes = {d: mode.shape_env.new_symbol(next(names), value.size(d), True) for d in dims}
            example = mode.from_real(value, sizes)
        else:
            example = mode.shape_env.new_symbol(next(names), value, False)
        graph.placeholder(f"input_{place}").meta["example_value"] = example

    def call(*arguments):
        return function(*arguments)

    node = graph.call_function(call, tuple(graph.nodes))
    node.stack_trace = f'  File "test.py", line 1, in {function.__name__}\n    call()\n'
    graph.output(node)
    graph_module = GraphModule(torch.nn.Module(), graph)
    graph_module.meta["fake_mode"] = mode
    return graph_module


def checking_compiler(graph_module):
    """Runs an ATen graph, and holds it to what lowering promises to a compiler."""
    nodes = list(graph_module.graph.nodes)
    writes = [n for n in nodes if hasattr(n.target, "_schema") and n.target._schema.is_mutable]
    for node in writes:
        assert node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder"
    assert writes == nodes[len(nodes) - 1 - len(writes) : -1]
    assert {node.op for node in nodes} <= {"placeholder", "call_function", "output"}

    class Checker(torch.fx.Interpreter):
        def run_node(self, node):
            real, fake = super().run_node(node), node.meta.get("val")
            if isinstance(real, torch.Tensor):
                assert not torch.is_autocast_enabled("cpu")
                assert node.op == "placeholder" or real.grad_fn is None
                assert (real.dtype, real.dim()) == (fake.dtype, fake.dim()), node
                if not fake.metadata.is_symbolic:
                    assert real.shape == fake.shape, node
                    pairs = zip(real.shape, real.stride(), fake.stride())
                    assert all(a == b or n < 2 for n, a, b in pairs) or not real.numel(), node
            return real

    return lambda *inputs: Checker(graph_module).run(*inputs)


@dataclass
class Lowered:
    function: object
    record: list
    graph_module: GraphModule

    def __call__(self, *inputs):
        return self.function(*inputs)

    @property
    def shape_env(self):
        return self.graph_module.meta["fake_mode"].shape_env

    @property
    def refusals(self):
        return [each.reason for each in self.record if isinstance(each, GraphNotLowered)]

    @property
    def partition(self):
        return next(each for each in self.record if isinstance(each, GraphPartitioned))

    def graphs(self, level):
        lowered = [each for each in self.record if isinstance(each, GraphLowered)]
        return [each.graph_module.graph for each in lowered if each.level == level]

    def ops(self, level):
        nodes = [node for graph in self.graphs(level) for node in graph.nodes]
        return [n.target.overloadpacket.__name__ for n in nodes if hasattr(n.target, "_schema")]


def lowered(function, *inputs, symbolic=False, may_refuse=False):
    graph_module = graph_of(function, inputs, symbolic)
    with events.recording() as record:
        result = Lowered(lower(graph_module, inputs, checking_compiler), record, graph_module)
    assert may_refuse or not result.refusals, result.refusals
    return result


def observe(function, make_inputs):
    """Everything that a caller can see of one call, and of a backward pass after it."""
    torch.manual_seed(0)
    inputs = make_inputs()
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    leaves = _leaves_behind(tensors)
    versions = [each._version for each in tensors]
    outputs = function(*inputs)
    seen = tensors + [each for each in outputs if isinstance(each, torch.Tensor)]
    observed = {
        "call": comparer.Snapshot({"inputs": inputs, "outputs": list(outputs)}),
        "views": [each._is_view() for each in seen],
        "bumped": [x._version != before for x, before in zip(tensors, versions)],
        "next random number": torch.rand(()).item(),
    }
    differentiable = [each for each in seen if each.grad_fn is not None]
    if differentiable:
        weights = [torch.randn(each.shape, dtype=each.dtype) for each in differentiable]
        torch.autograd.backward(differentiable, weights)
    return observed | {"gradients": [each.grad for each in leaves]}


def _leaves_behind(tensors):
    leaves = [each for each in tensors if each.requires_grad and each.is_leaf]
    nodes = [each.grad_fn for each in tensors]
    while nodes:
        if (node := nodes.pop()) is not None:
            leaves += [node.variable] if hasattr(node, "variable") else []
            nodes += [target for target, _ in node.next_functions]
    return leaves


def assert_same(function, compiled, make_inputs):
    want, got = observe(function, make_inputs), observe(compiled, make_inputs)
    comparer.assert_same(got, want, tolerances=TOLERANCES)


def check(function, make_inputs, **options):
    compiled = lowered(function, *make_inputs(), **options)
    assert_same(function, compiled, make_inputs)
    return compiled
