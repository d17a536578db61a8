"""The checks for step 8, fusion."""

import math
import random
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent))

from nano_checking import captured, counted, matrix, number, ops_of, same


def kernels_of(graph_module):
    return [node.target for node in graph_module.graph.nodes if hasattr(node.target, "source")]


def fused(nano, function, *examples, kernels, left=()):
    """Fuse a function, into so many kernels beside the operators `left`. Compare it with eager."""
    graph, name = nano.fuse(nano.lower(captured(function), examples)), function.__name__
    found = kernels_of(graph)
    assert len(found) == kernels, f"`{name}` should have {kernels} kernels, not {len(found)}"
    others = [op for op in ops_of(graph) if op not in {"getitem", found[0].__name__}]
    assert others == list(left), f"`{name}` should leave {list(left)} to ATen, but leaves {others}"
    calls = [[torch.randn_like(each) for each in examples] for _ in range(2)]
    with counted(nano, f"calling `{name}` twice", launches=2 * kernels, kernels=0):
        results = [graph(*args) for args in calls]
    for result, args in zip(results, calls, strict=True):
        expected = function(*args)
        same(result, expected, f"the result of `{name}`, once fused,")
        same([x.stride() for x in result], [x.stride() for x in expected], "the list of strides")
    return found


def check_schedule(nano):
    def mixed(x, bias):
        a = x.sin()
        b = bias.cos() * 2
        c = a + b
        total = c.sum()
        return ((c * total).tanh() + x.exp(),)

    def interleaved(x, bias):
        a = x.sin()
        product = bias @ bias
        return a * 2, product

    x = matrix()
    for function, expected in [
        (mixed, [["cos", "mul"], ["sin", "add"], ["sum"], ["mul", "tanh", "exp", "add"]]),
        (interleaved, [["dot"], ["sin", "mul"]]),
    ]:
        graph = nano.lower(captured(function), [x, x[0].clone()]).graph
        groups = [g for g in nano.schedule(graph.nodes) if g[0].op == "call_function"]
        found = [[node.target.__name__.partition(".")[0] for node in group] for group in groups]
        assert found == expected, f"`{function.__name__}` has {found}, and should have {expected}"


def check_one_kernel(nano):
    a, b = number(), number()

    def chain(x, y):
        return (torch.sigmoid(x * a - y).sqrt() / b + y.abs(),)

    x = torch.randn(2 * nano.TILE + random.randint(1, 99))
    (kernel,) = fused(nano, chain, x, x + 1, kernels=1)
    sizes = []

    def tiles(*args):
        for pieces in nano.tiles(*args):
            sizes.append(len(pieces[0]))
            yield pieces

    result = torch.empty_like(x)
    nano.define(kernel.source, np=nano.np, tiles=tiles)([x, x], [result])
    same(result, chain(x, x)[0], "the result of the kernel's `source`")
    assert len(sizes) == 3, f"the kernel should make one pass of three tiles, but took {sizes}"


def check_awkward_kernels(nano):
    def two_outputs(x):
        y = x.sin() * 2
        return y, y.cos() - y

    def with_a_mask(x):
        return (torch.where(x > 0.5, x * 2, x.exp()) + 1,)

    def broadcast(x, row):
        return ((x + row).relu() * row,)

    def not_finite(x):
        return (x.log() / 0 + -math.inf,)

    def around_a_product(x):
        return ((((x + 1).tanh() @ x.T) * 2).relu(),)

    x = matrix()
    fused(nano, two_outputs, x.double(), kernels=1)
    fused(nano, with_a_mask, x, kernels=1)
    fused(nano, broadcast, x.T, x[:, 0].clone(), kernels=1)
    fused(nano, around_a_product, x, kernels=2, left=["permute", "mm"])
    with nano.np.errstate(all="raise"):
        fused(nano, not_finite, x, kernels=1)


def check_compile(nano):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    compiled, x = nano.compile(gelu), matrix()
    with counted(nano, "two calls of a compiled GELU", kernels=1, launches=2):
        for each in (x, torch.randn_like(x)):
            same(compiled(each), gelu(each), "the result")
