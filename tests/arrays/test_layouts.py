"""Results lie in memory as NumPy's do, and have its C types."""

import functools
import operator

import numpy as np
import pytest
from harness import collect, name_of

import minidynamo

PROGRAMS, WITH_BREAKS = [], []
program, with_a_break = collect(PROGRAMS), collect(WITH_BREAKS)


def traits(results):
    return [
        (type(each), each.dtype.char, each.strides, each.ravel()[::997].tolist())
        for each in (results if isinstance(results, tuple) else [results])
    ]


def compare(function, backend, *arguments, **options):
    compiled = minidynamo.compile(function, backend=backend, **options)
    assert traits(compiled(*arguments)) == traits(function(*arguments))
    assert minidynamo.stats().graphs


def square(size, dtype=float):
    return np.arange(1, size * size + 1).reshape(size, size).astype(dtype)


@program
def left_is_a_temporary(x, y):
    return x.T * 2 + y, x.T * 2 - y, -x.T * y, np.sqrt(x.T) / y, (x.T * 2 + y) * 3 + y


@program
def right_is_a_temporary(x, y):
    return y + x.T * 2, y - x.T * 2, y * (x.T + 1), y / (x.T + 1)


@program
def both_are_temporaries(x, y):
    return x.T * 2 + y * 2, y * 2 + x.T * 2, x.T.astype(np.float32) + y.T * 2


@program
def on_booleans_and_integers(x, y):
    return (x.T > 9) & (y > 5), (y > 5) | (x.T > 9), x.T.astype(int) / y, x.T.astype(int) + y


@program
def something_holds_it(x, y):
    named, listed = x.T * 2, [x.T * 3]
    return named + y, listed[0] + y, (kept := x.T * 4) + y, named, kept


@program
def it_is_a_view_or_the_call_is_no_operator(x, y):
    return (x * 2).T + y, np.add(x.T * 2, y), x.T * 2 + y[0], operator.add(x.T * 2, y)


def doubled(x):
    result = x.T * 2
    return result


@program
def a_callee_has_let_go_of_it(x, y):
    return doubled(x) + y, (lambda a, b: a + b)(x.T * 2, y)


@program
def a_write_through_ravel(x, y):
    result = x.T * 2 + y
    result.ravel()[:1] = -1
    return result


@pytest.mark.parametrize("backend", ["auto", "numpy", pytest.param("c", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
def test_an_operator_may_reuse_a_large_temporary(function, backend):
    compare(function, backend, square(520), square(520), fullgraph=True)


def test_a_small_temporary_is_not_reused():
    compare(left_is_a_temporary, "numpy", square(20), square(20), fullgraph=True)


opaque = minidynamo.disable(lambda x: x)


@with_a_break
def it_waits_on_the_stack(x, y):
    return x.T * 2 + opaque(y)


@with_a_break
def it_comes_from_uncompiled_code(x, y):
    return minidynamo.disable(doubled)(x * 2) + y


@with_a_break
def it_is_on_the_stack_and_has_a_name(x, y):
    named = x.T * 2
    return named + opaque(y), named


@with_a_break
def sum_holds_it(x, y):
    return sum([x.T * 2, y]), functools.reduce(operator.add, [x.T, x.T, y])


OUTSIDE = []


@with_a_break
def a_list_from_outside_holds_it(x, y):
    OUTSIDE[:] = [x.T * 2]
    return OUTSIDE[0] + y, OUTSIDE.pop() + y


@pytest.mark.parametrize("function", WITH_BREAKS, ids=name_of)
def test_python_decides_where_the_tracer_cannot_count_references(function):
    compare(function, "auto", square(200), square(200))


@pytest.mark.parametrize("backend", ["auto", "numpy", "c"])
def test_long_long_is_not_long(backend):
    def mixed(a, b, scalar):
        same = a * 2 + 1
        made = b.astype(np.longlong) + 1, b.sum(dtype="q"), b * scalar, scalar + 1
        return same, same.max(), a * 2 + b, b * 2 + a, b + a * 2, np.where(a > 5, a, b), *made

    for first, scalar in [("l", "l"), ("l", "q"), ("q", "l")]:
        arguments = square(200, first), square(200, "l"), np.dtype(scalar).type(3)
        compare(mixed, backend, *arguments, fullgraph=True)
