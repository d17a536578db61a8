"""Force a graph break at every instruction in turn, and compare with plain Python."""

import pytest
from cpython.programs import PROGRAMS
from harness import assert_same, observe

import minidynamo
from minidynamo.cache.requests import CompileRequest
from minidynamo.cpython.decode import decode
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.root import RootFrame

NUMBERS = range(4)
each_program = pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__qualname__)


@pytest.fixture
def break_at(monkeypatch):
    """Call it with a program and some indices. It returns the indices at which a break happened."""
    advance, wanted, taken = RootFrame.advance, {}, set()

    def advance_or_break(frame):
        instruction = advance(frame)
        if frame.current in wanted.get(frame.program, ()):
            taken.add(frame.current)
            raise Unsupported(Break.REQUESTED, "forced")
        return instruction

    def choose(program, indices):
        minidynamo.reset()
        wanted[program] = indices
        return taken

    monkeypatch.setattr(RootFrame, "advance", advance_or_break)
    return choose


def compare(function, where, numbers):
    compiled = minidynamo.compile(function, backend="eager")
    for n in numbers:
        assert_same(observe(compiled, n, []), observe(function, n, []), f"{where}, n={n}")
    assert minidynamo.stats().frames and not minidynamo.stats().fallbacks


def reachable(function, break_at):
    """Break at every instruction at once. Gives the last argument that reaches each of them."""
    program = decode(function.__code__)
    taken, found = break_at(program, range(len(program.instructions))), {}
    for n in NUMBERS:
        taken.clear()
        minidynamo.reset()
        compare(function, "everywhere at once", [n])
        found |= dict.fromkeys(taken, n)
    assert len(found) > len(program.instructions) / 2
    return program, sorted(found.items())


@each_program
def test_a_break_at_every_instruction_at_once(function, break_at):
    assert reachable(function, break_at)[1]


@pytest.mark.slow
@pytest.mark.every_python
@each_program
def test_a_break_at_each_instruction_in_turn(function, break_at, monkeypatch):
    program, places = reachable(function, break_at)
    resolve = CompileRequest.reuse_or_skip

    def leave_uncompiled_after_the_break(request):
        if request.cache.is_resume_point and index in taken:
            return request.give_up("the test wants the resume function")
        return resolve(request)

    for index, n in places:
        where = f"at {index}, {program.instructions[index].name}"
        for rest in (
            resolve,
            leave_uncompiled_after_the_break,
        ):  # The latter runs resume functions.
            monkeypatch.setattr(CompileRequest, "reuse_or_skip", rest)
            taken = break_at(program, {index})
            taken.clear()
            compare(function, where, [n])
            assert taken == {index}
