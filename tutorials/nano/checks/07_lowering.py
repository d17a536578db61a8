"""The checks for step 7, lowering."""

import operator
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.append(str(Path(__file__).parent))

from nano_checking import captured, matrix, number, ops_of, same

aten = torch.ops.aten


def lowered(nano, function, *examples):
    """Lower a function. That must write nothing, and be right for other tensors too."""
    graph, name = nano.lower(captured(function), examples), function.__name__
    for node in graph.graph.nodes:
        if node.op.startswith("call") and node.target not in (operator.getitem, nano.updated):
            assert hasattr(node.target, "_schema"), f"`{name}` has {node.target}, which is not ATen"
            assert not node.target._schema.is_mutable, f"`{name}` still writes, with {node.target}"
    others = [torch.randn_like(each) for each in examples]
    same(graph(*others), function(*others), f"the result of `{name}`, once lowered,")
    return ops_of(graph)


def check_records_aten(nano):
    def layer(x, weight):
        return (F.linear(x, weight).softmax(-1), x.max(dim=0)[0] * 2)

    x = matrix()
    found = lowered(nano, layer, x, torch.randn_like(x))
    assert {"mm", "_softmax", "max"} <= set(found), f"the operators are {found}"


def check_decompositions(nano):
    x = torch.cat([torch.randn(20), torch.tensor([-200.0, 0.0, 0.5, 200.0])])
    grad, simple = torch.randn_like(x), {op.__name__ for op in nano.OPS} | {"scalar_tensor"}
    for op, *args in [
        (aten.sigmoid.default, x),
        (aten.silu.default, x),
        (aten.pow.Tensor_Scalar, x, 2),
        (aten.pow.Tensor_Scalar, x, 3.0),
        (aten.rsub.Scalar, x, number()),
        (aten.tanh_backward.default, grad, x.tanh()),
        (aten.threshold_backward.default, grad, x, 0.5),
    ]:
        same(nano.decompose(op, tuple(args)), op(*args), f"the decomposition of {op}")
    for op, *args in [(aten.pow.Tensor_Scalar, x, 2.5), (aten.rsub.Scalar, x, 1, 2)]:
        assert nano.decompose(op, tuple(args)) is None, f"{op} has no rule for {args[1:]}"

    def activations(x):
        return (1 - F.silu(x) ** 2, x.sigmoid())

    def of_integers(x):
        return ((x > 0).sigmoid(),)

    left = set(lowered(nano, activations, x)) - simple
    assert not left, f"{left} should have been decomposed"
    assert "sigmoid" in lowered(nano, of_integers, x), "only floats should be decomposed"


def check_writes(nano):
    def whole(x):
        y = x * 2
        before = y + 1
        y.add_(x).relu_()
        return before, y

    def of_another_dtype(x):
        y = x * 2
        y.add_(x.double())
        return (y * 3,)

    def without_a_twin(x):
        return ((x + 1).clamp_(min=0.5) * 2,)

    found = lowered(nano, whole, matrix())
    assert found == ["mul", "add", "add", "relu"], f"twins should be used, but we have {found}"
    lowered(nano, of_another_dtype, matrix())
    lowered(nano, without_a_twin, matrix())
    base = matrix()
    kept = base.clone()
    nano.updated(base, ((2,), (1,), 0), aten.add_.Tensor, 1)
    same(base, kept, "the base that was given to `updated`")


def check_writes_through_views(nano):
    row = random.randint(0, 1)

    def view_then_base(x):
        y = x + 1
        y[row].mul_(3)
        return (y * 2,)

    def base_then_view(x):
        y = x + 1
        column = y.T[row]
        y.mul_(3)
        return (column * 2,)

    def two_views(x):
        y = x + 1
        first, second = y[row], y[:, 2]
        before = second * 1
        first.sub_(x[0])
        return before, second * 1

    for function in (view_then_base, base_then_view, two_views):
        lowered(nano, function, matrix())
        x = matrix()
        same(nano.compile(function, backend="aten")(x), function(x), "the result of `compile`")
