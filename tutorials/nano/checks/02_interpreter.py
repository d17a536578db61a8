"""The checks for step 2, the interpreter."""

import math
import operator
import random
import sys
from pathlib import Path

import torch

from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import ResumePoint

sys.path.append(str(Path(__file__).parent))

from nano_checking import matrix, number, ops_of, same

SCALE = number()


def interpret(nano, function, *args):
    program = decode(function.__code__)
    return nano.interpret(program, ResumePoint(0, program.parameters), nano.Call(function, args))


def expect_graph(nano, function, args, ops):
    """Trace a call. The graph must have these operations, and be right for other tensors too."""
    rewritten, name = interpret(nano, function, *args), function.__name__
    found = ops_of(rewritten.graph) if rewritten.graph else []
    assert found == ops, f"the graph of `{name}` has {found}, and should have {ops}"
    rewritten.compiled = rewritten.graph.forward
    others = tuple(torch.randn_like(x) if isinstance(x, torch.Tensor) else x for x in args)
    same(rewritten(nano.Call(function, others)), function(*others), f"the result of `{name}`")


def check_straight_lines(nano):
    def arithmetic(x, y):
        z = w = x - y
        x, y = y, z
        return (x / 2).sin(), [w, y]

    def keywords(x):
        return torch.clamp(x, -1, max=0.5).sum(0, keepdim=True)

    def writes(x):
        y = x * 2
        operator.setitem(y, 0, 1)
        y.relu_()
        return y

    x = matrix()
    expect_graph(nano, arithmetic, (x, x + 1), ["sub", "truediv", "sin"])
    expect_graph(nano, keywords, (x,), ["clamp", "sum"])
    expect_graph(nano, writes, (x,), ["mul", "setitem", "relu_"])


def check_constants_are_folded(nano):
    shift = number()

    def scaled(x, n):
        return x * (math.sqrt(x.size(1) + n) * SCALE) + max(shift, len(x))

    expect_graph(nano, scaled, (matrix(), random.randint(1, 9)), ["mul", "add"])


def check_branches_and_loops(nano):
    def branches(x, bias, n):
        if bias is not None:
            x = x + bias
        if bias is None:
            x = -x
        return x.sin() if (0 < n < 5 or n == 99) else x.cos()

    def loops(x, n):
        for i in range(n):
            for factor in (2, 3):
                x = x * factor - i
        while n > 1:
            x, n = x.tanh(), n - 1
        return x

    x, n = matrix(), random.randint(2, 4)
    expect_graph(nano, branches, (x, None, n), ["neg", "sin"])
    expect_graph(nano, branches, (x, x + 1, n + 5), ["add", "cos"])
    expect_graph(nano, branches, (x, 0, 99), ["add", "sin"])
    expect_graph(nano, loops, (x, n), ["mul", "sub"] * 2 * n + ["tanh"] * (n - 1))


def check_knows_its_limits(nano):
    def branch_on_data(x):
        return x + 1 if x.sum() > 0 else x

    def unknown_instruction(x):
        del x

    def unbound_local(x):
        if x is None:
            y = 1
        return y

    def unknown_global(x):
        return x + nowhere  # noqa: F821

    def division_by_zero(x):
        return x * (1 / (len(x) - len(x)))

    def folds_to_a_list(x):
        return max([1], [2])

    def endless_loop(x):
        while True:
            x = x

    expect_graph(nano, lambda x: x + 1, (matrix(),), ["add"])
    functions = [branch_on_data, unknown_instruction, unbound_local, unknown_global]
    for function in [*functions, division_by_zero, folds_to_a_list, endless_loop]:
        try:
            interpret(nano, function, matrix())
        except nano.Unsupported:
            continue
        raise AssertionError(f"`{function.__name__}` should raise Unsupported")
