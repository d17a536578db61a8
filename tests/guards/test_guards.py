import builtins
import functools
import itertools
import math

import pytest
import torch
from harness import assert_same, of_kind
from torch import nn

import minidynamo
from minidynamo import events
from minidynamo._runtime import MISSING
from minidynamo.cache.code_cache import all_caches
from minidynamo.events.tracing import FrameCompiled, Recompiled
from minidynamo.guards.sources import Apply, Known, lookup
from minidynamo.tensors.expressions import INFIX

OFFSET = 1


def parts_of(source):
    yield source
    for operand in source.operands:
        yield from parts_of(operand)


def failures_after(function, first, second, **options):
    compiled = minidynamo.compile(function, backend="eager", **options)
    compiled(*first)
    with events.recording() as record:
        compiled(*first)
        assert record == []
        assert_same(compiled(*second), function(*second))
    (event,) = of_kind(record, Recompiled)
    return [(each.subject, each.old, each.new) for each in event.failures]


@pytest.mark.parametrize(
    "other, expected",
    [
        (torch.ones(2, 3).double(), [("x.dtype", "torch.float32", "torch.float64")]),
        (torch.ones(4, 3), [("x.shape", "(2, 3)", "(4, 3)")]),
        (torch.ones(3, 2).t(), [("x.stride()", "(3, 1)", "(1, 2)")]),
        (torch.ones(2, 3, requires_grad=True), [("x.requires_grad", "False", "True")]),
        (nn.Parameter(torch.ones(2, 3)), [("type(x)", "Tensor", "Parameter")]),
        (2, [("type(x)", "Tensor", "int")]),
        (torch.ones(6), [("x.shape", "(2, 3)", "(6,)"), ("x.stride()", "(3, 1)", "(1,)")]),
    ],
)
def test_tensor_guards(other, expected):
    assert failures_after(lambda x: x + 1, [torch.ones(2, 3)], [other]) == expected


def test_every_failing_guard_is_recorded():
    x = torch.ones(2)
    found = failures_after(
        lambda x, n, mode: x * n + len(mode), [x, 1, {"a": 1}], [x.long(), 2, {}]
    )
    assert [subject for subject, *_ in found] == ["x.dtype", "n", "len(mode)"]
    assert found[1:] == [("n", "1", "2"), ("len(mode)", "1", "0")]


def test_a_failed_condition_gives_the_new_size():
    found = failures_after(
        lambda x: x + 1 if len(x) % 2 else x - 1, [torch.ones(4)], [torch.ones(7)], dynamic=True
    )
    assert found == [("x.size(0)", "such that x.size(0) % 2 == 0", "7")]


def test_aliasing_among_inputs():
    x, y = torch.ones(2), torch.ones(2)
    assert failures_after(lambda a, b: a + b, [x, y], [x, x]) == [
        ("b", "distinct from a", "the same object")
    ]
    assert failures_after(lambda a, b: a - b, [x, x], [x, y]) == [
        ("b", "the same object as a", "another")
    ]


@pytest.mark.needs("polyfills")
@pytest.mark.parametrize(
    "first, second", [(1, True), (1, 1.0), (0.0, -0.0), (range(0), range(2, 2))]
)
def test_equal_values_that_are_not_the_same(first, second):
    assert failures_after(lambda v: repr(v), [first], [second], dynamic=False)


def test_nan_matches_itself():
    compiled = minidynamo.compile(lambda x, v: x + v)
    for _ in range(3):
        assert compiled(torch.ones(()), math.inf - math.inf).isnan()
    assert minidynamo.stats().frames == 1


def test_a_value_that_is_only_passed_along_is_not_guarded():
    compiled = minidynamo.compile(lambda x, anything: (x + 1, [anything]))
    for anything in (1, "text", None, torch.ones(3), object()):
        assert compiled(torch.ones(1), anything)[1][0] is anything
    assert minidynamo.stats().frames == 1


class DefaultDtype:
    def __enter__(self):
        torch.set_default_dtype(torch.float64)

    def __exit__(self, *exception):
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "state",
    [
        torch.no_grad,
        torch.inference_mode,
        DefaultDtype,
        functools.partial(torch.autocast, "cpu"),
        functools.partial(torch.autocast, "cpu", torch.float16),
        functools.partial(torch.device, "cpu"),
    ],
)
def test_global_state(state):
    def function(weight):
        return weight @ weight, torch.ones(2) / 2

    compiled, weight = minidynamo.compile(function), torch.eye(2, requires_grad=True)
    compiled(weight)
    with state():
        assert_same(compiled(weight), function(weight))
    assert minidynamo.stats().graphs == 2


def test_the_default_device():
    compiled = minidynamo.compile(lambda: torch.ones(2) + 1)
    compiled()
    with torch.device("meta"):
        assert compiled().is_meta
    assert not compiled().is_meta


def test_each_backend_has_entries_of_its_own():
    def function(x):
        return x + 1

    for backend in ("eager", "aten", "eager"):
        minidynamo.compile(function, backend=backend)(torch.ones(1))
    assert (minidynamo.stats().graphs, minidynamo.stats().recompiles) == (2, 0)


@pytest.mark.needs("views")
def test_a_guard_names_the_line_that_caused_it():
    def function(x, options):
        y = x + 1
        return y * options["gain"]

    with events.recording() as record:
        minidynamo.compile(function)(torch.ones(1), {"gain": 2})
    (frame,) = of_kind(record, FrameCompiled)
    lines = {guard.expression: guard.location.source for guard in frame.guards}
    assert lines["type(x) is Tensor"] == "y = x + 1"
    assert lines["type(options['gain']) is int and options['gain'] == 2"].startswith("return y")


def test_past_the_limit_one_warning_ranks_the_causes():
    def function(x, name, flag):
        return x + len(name) + flag

    compiled = minidynamo.compile(function, backend="eager")
    with pytest.warns(minidynamo.RecompileLimitWarning) as caught:
        for n in range(20):
            assert compiled(torch.zeros(()), "a" * n, n > 5) == n + (n > 5)
    (warning,) = caught
    assert str(warning.message).splitlines()[1:] == ["  8 x name", "  1 x flag"]
    assert warning.filename == __file__
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (8, 1)


def test_functions_under_one_decorator_have_a_limit_each():
    def decorate(function):
        return lambda x: function(x) + 1

    for n in range(20):
        assert minidynamo.compile(decorate(eval(f"lambda x: x * {n}")))(torch.ones(())) == n + 1
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (20, 0)


class Settings:
    __slots__ = ("gain",)


@pytest.mark.needs("polyfills")
def test_the_expressions_say_what_the_machine_checks():
    def function(x, y, n, table, layer, settings):
        if x.size(0) % 2 == 0 and n > -3 and "absent" not in table and x is not y:
            x = x + sum(table.values()) * getattr(settings, "gain", 0.0)
        return layer(x) * n + OFFSET

    def arguments(rows=4, n=2, table=None, gain=0.0, bias=True, dtype=None, alias=False):
        x, settings = torch.ones(rows, 3, dtype=dtype), Settings()
        if gain is not None:
            settings.gain = gain
        layer = nn.Linear(3, 2, bias=bias)
        return x, x if alias else x + 1, n, table or {"a": 1.5}, layer, settings

    minidynamo.compile(function, backend="eager", dynamic=True)(*arguments())
    (entry,) = [entry for cache in all_caches for entry in cache.all_entries]
    verdicts = set()
    for changes in (
        *({}, {"rows": 6}, {"rows": 5}, {"rows": 0}, {"n": -5}, {"n": 2.0}, {"alias": True}),
        *({"table": {"absent": 1.5}}, {"table": {"a": 2.5}}, {"table": {"a": 1.5, "b": 1}}),
        *({"gain": -0.0}, {"gain": None}, {"gain": 0}, {"bias": False}, {"dtype": torch.int8}),
    ):
        values = arguments(**changes)
        report = entry.diagnose(function, values)
        names = dict(zip(function.__code__.co_varnames, values, strict=True))
        names |= {"G": globals(), "this_function": function, "torch": torch}
        names["__builtins__"] = vars(builtins)
        for number, guard in entry.guards.guards.items():
            parts = (part for source in guard.check.sources for part in parts_of(source))
            known = {part.name: part.value for part in parts if isinstance(part, Known)}
            try:
                holds = eval(
                    guard.check.expression, {**known, **names, "lookup": lookup, "MISSING": MISSING}
                )
            except (KeyError, AttributeError):
                holds = False
            if number in report:
                assert holds == report[number], (changes, guard.check.expression)
                verdicts.add((guard.check.operation, holds))
    assert len(verdicts) == 8  # Each of the four checks has both passed and failed.


def test_a_string_that_changed_is_shown_as_it_is():
    def scale(x, mode):
        return x * len(mode)

    x = torch.ones(2)
    failures = failures_after(scale, (x, "that_one"), (x, "this"))
    assert failures == [("mode", "'that_one'", "'this'")]


def test_nested_operators_print_as_what_they_compute():
    a, b, c = -3, 2, 3
    for outer, inner in itertools.product(INFIX, repeat=2):
        on_the_left = Apply(outer, Apply(inner, Known(a), Known(b)), Known(c))
        on_the_right = Apply(outer, Known(a), Apply(inner, Known(b), Known(c)))
        for source, operands in ((on_the_left, (inner(a, b), c)), (on_the_right, (a, inner(b, c)))):
            try:
                expected = outer(*operands)
            except (TypeError, ValueError, ZeroDivisionError):
                continue
            assert eval(source.name) == expected, source.name
