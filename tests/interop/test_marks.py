"""The marks of torch's own, set by torch's own functions."""

import pytest
import torch
from harness import Graphs, assert_same, check

import minidynamo


def dynamic_dimensions(x, **options):
    graphs = Graphs()
    assert_same(minidynamo.compile(lambda x: x + 1, backend=graphs, **options)(x), x + 1)
    sizes = next(iter(graphs[-1].graph.nodes)).meta["example_value"].shape
    return [dim for dim, size in enumerate(sizes) if type(size) is not int]


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("name", ["mark_dynamic", "maybe_mark_dynamic"])
def test_dynamic_marks(name, dynamic):
    x = torch.ones(2, 3, 4)
    getattr(torch._dynamo, name)(x, [0, -1])
    assert dynamic_dimensions(x, dynamic=dynamic) == [0, 2]


def test_mark_static_overrules_dynamic_and_a_change():
    x = torch.ones(2, 3)
    torch._dynamo.mark_static(x, 1)
    assert dynamic_dimensions(x, dynamic=True) == [0]
    compiled = minidynamo.compile(lambda x: x + 1, backend="eager")
    for size in (2, 3, 4):
        torch._dynamo.mark_static(x := torch.ones(size))
        compiled(x)
    assert minidynamo.stats().graphs == 1 + 3


def test_mark_static_in_traced_code():
    def function(x):
        torch._dynamo.mark_static(x, 0)
        return x * x.size(0)

    compiled = minidynamo.compile(function, dynamic=True, fullgraph=True)
    for shape in ((2, 3), (2, 4), (3, 4)):
        assert_same(compiled(torch.ones(shape)), function(torch.ones(shape)))
    assert minidynamo.stats().graphs == 2


@pytest.mark.parametrize("backend", ["eager", "numpy"])
def test_allow_in_graph(backend):
    @torch.compiler.allow_in_graph
    def inner(x, scale):
        return x.sin() * scale

    def outer(x):
        return inner(x, 2) + 1

    check(outer, torch.ones(3), backend=backend)
    minidynamo.compile(outer, backend=(graphs := Graphs()))(torch.ones(3))
    assert inner in [node.target for node in graphs[0].graph.nodes]


@pytest.mark.parametrize("given", [2, {"scale": 2}], ids=["gives a dict", "takes one too"])
def test_an_allowed_call_that_fits_no_node_is_traced_into(given):
    offset = 1

    @torch.compiler.allow_in_graph
    def inner(x, given):
        return {"y": x * (given["scale"] if isinstance(given, dict) else given) + offset}

    def outer(x):
        return inner(x, given)["y"]

    check(outer, torch.ones(3), fullgraph=True)
    offset = 2
    check(outer, torch.ones(3), fullgraph=True)


def test_an_allowed_function_writes_once():
    bump = torch.compiler.allow_in_graph(lambda x: x.add_(1))
    check(lambda x: bump(x) * 2, torch.ones(3), backend="numpy")
    turn = torch.compiler.allow_in_graph(lambda x: x.t_())
    check(lambda x: turn(x + 1).shape, torch.ones(2, 3), graphs=None)


def test_assume_constant_result_runs_once_for_each_argument():
    calls = []

    @torch.compiler.assume_constant_result
    def setting(name, *, scale):
        calls.append(name)
        print(end="")  # It could not be traced.
        return {"gain": len(name) * scale}

    compiled = minidynamo.compile(
        lambda x, name: x * setting(name, scale=2)["gain"], fullgraph=True
    )
    for name in ("a", "a", "abc", "a"):
        assert_same(compiled(torch.ones(2), name), torch.ones(2) * len(name) * 2)
    assert calls == ["a", "abc"]


def test_a_constant_result_may_come_from_tensors_and_hold_them():
    class Owner:
        @torch.compiler.assume_constant_result
        def table(self, mask):
            return mask.nonzero()[:, 0], mask.sum().item()

    owner = Owner()

    def function(x, mask):
        indices, count = owner.table(mask)
        return x[indices] / count

    check(function, torch.rand(3), torch.tensor([1, 0, 1]), backend="numpy", calls=3)
    assert minidynamo.stats().graphs == 1


def test_a_constant_result_that_cannot_be_had_while_tracing_is_a_break():
    @torch.compiler.assume_constant_result
    def inverse(x):
        return 1 / float(x)

    check(lambda x: x * inverse(x + 1), torch.ones(()), graphs=None, breaks=None)
    check(lambda x: x * inverse(0), torch.ones(()), graphs=0, raises=True)
