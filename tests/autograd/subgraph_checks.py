"""Compare a program with eager, and say how much of it must have been compiled."""

import functools

import torch
from harness import assert_same, observe, of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, RanEagerly
from minidynamo.events.tracing import Fallback, GraphBreak, GraphCaptured


def leaf(*sizes):
    count = torch.Size(sizes).numel()
    return torch.linspace(-1.3, 1.7, count).view(sizes).clone().requires_grad_()


def differentiated(function, sizes=((3, 4),)):
    """A program that differentiates a function of one tensor."""

    def program(compile):
        compiled, seen = compile(function), []
        for x in (leaf(*each) for each in sizes):
            results = compiled(x)
            results = results if isinstance(results, tuple) else (results,)
            sum((each * each.detach().cos()).sum() for each in results).backward()
            seen += [results, x.grad]
        return seen

    return program


def compare(program, raises=False, **options):
    """Run `program(compile)` both ways. Returns the record of the compiled run."""
    minidynamo.reset()
    with events.recording() as record:
        got = observe(program, functools.partial(minidynamo.compile, **options))
    want = observe(program, lambda function: function)
    assert raises == isinstance(want["value"], Exception), repr(want["value"])
    assert_same((got["value"], got["stdout"]), (want["value"], want["stdout"]))
    assert not of_kind(record, Fallback)
    return record


def check_compiled(program, backend="aten", replays=None, **options):
    """No break, and the backward pass is lowered. `replays` is a part of each reason why some of
    it has still run in eager."""
    record = compare(program, backend=backend, fullgraph=True, **options)
    assert of_kind(record, GraphCaptured) and not of_kind(record, GraphNotLowered)
    if backend != "eager":
        assert any(each.level == "backward" for each in of_kind(record, GraphLowered))
        reasons = [each.reason for each in of_kind(record, RanEagerly)]
        assert bool(reasons) == bool(replays) and all(replays in x for x in reasons), reasons
    return record


def check_breaks(program, kind, *words, raises=False):
    record = compare(program, raises, backend="aten")
    first = of_kind(record, GraphBreak)[0]
    assert first.kind == kind and all(each in first.reason for each in words), first.reason
