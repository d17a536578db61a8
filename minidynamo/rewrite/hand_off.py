"""The end of a rewritten frame that stops at a graph break: its live values, and a break stub."""

import weakref

import torch

from minidynamo.cache.code_cache import BreakStub, CodeCache, all_caches
from minidynamo.cpython import encode
from minidynamo.cpython.instructions import ResumePoint
from minidynamo.cpython.liveness import live_locals
from minidynamo.cpython.loops import Loop
from minidynamo.rewrite.onlookers import has_onlooker
from minidynamo.rewrite.rebuild import LITERALS, Builder
from minidynamo.tracer.breaks import LeaveUncompiled
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import NULL, Iterator, Lazy, Tensor, Variable, reachable

# Through these, code can keep or change the dict of its locals, which belongs to one real frame.
NEED_ONE_FRAME = frozenset({"locals", "exec"})


def hand_off(cache: CodeCache, frame: RootFrame, builder: Builder) -> tuple[str, BreakStub]:
    """The source of the list that is returned to the trampoline, and the stub at its end."""
    program = frame.program
    if NEED_ONE_FRAME.intersection(program.code.co_names):
        raise LeaveUncompiled("it has a graph break, and uses locals() or exec()")
    live = live_locals(program, frame.current)
    bound = sorted(frame.slots.keys() & {*program.code.co_varnames, *program.code.co_cellvars})
    names = [x for x in bound if x in live or keeps_something_alive(frame.slots[x], frame.stack)]
    if names != bound and has_onlooker(frame):
        names = bound
    nulls = tuple(value is NULL for value in frame.stack)
    values = [frame.slots[name] for name in names] + [x for x in frame.stack if x is not NULL]
    items = [builder.build(value) for value in values]
    stub = choose_stub(cache, frame, ResumePoint(frame.current, tuple(names), nulls))
    return f"[{', '.join([*items, builder.helper(stub, stub.name)])}]", stub


def note_work(cache: CodeCache, frame: RootFrame) -> None:
    cache.shared.work.add(frame)
    if cache.shared.work.is_idle:
        all_caches.refresh()  # The entries at the function's start are dead now.


def choose_stub(cache: CodeCache, frame: RootFrame, point: ResumePoint) -> BreakStub:
    work = cache.shared.work
    if loop := work.idle_loop(frame):
        if stub := stub_at(cache, point, loop):
            return stub
        if not loop.body.isdisjoint(work.on_scalars):
            raise LeaveUncompiled("a loop over single elements has a graph break")
    stub = stub_at(cache, point)
    assert stub
    return stub


def stub_at(cache: CodeCache, point: ResumePoint, loop: Loop | None = None) -> BreakStub | None:
    """For the instruction at `point`, or the rest of a loop from there, which may be impossible."""
    stubs, program = cache.shared.stubs, cache.program
    if (point, loop) not in stubs:
        made = (
            encode.loop_code(program, point, loop.body)
            if loop
            else encode.stub_code(program, point)
        )
        if made is None:
            return None
        code, exits = made
        stub = BreakStub(code, tuple(map(cache.resume_cache, exits)))
        stub.instruction, stub.is_loop = program.instructions[point.index], bool(loop)
        stub.location = cache.location._replace(line=stub.instruction.line)
        namesakes = sum(each.location == stub.location for each in stubs.values())
        stub.name = f"{'loop' if loop else 'step'}_at_line_{stub.location.line}"
        stub.name += f"_{namesakes + 1}" if namesakes else ""
        stubs[point, loop] = stub
    return stubs[point, loop]


def keeps_something_alive(value: Variable, stack: list[Variable]) -> bool:
    """Whether a local that nobody reads again must be kept all the same.

    An object from outside may have a finaliser, as a temporary directory does, and eager would
    not run that before the function returns. Numbers and strings can go. So can a tensor, unless
    it has a weak reference, or the instruction at the break might give it one.
    """
    if isinstance(value, Tensor) and any(value is each for each in stack):
        return True
    if isinstance(value, Lazy) and type(value.real) is torch.Tensor:
        return weakref.getweakrefcount(value.real) > 0 or any(value is each for each in stack)
    parts = list(reachable(value))
    if any(isinstance(part, Iterator) for part in parts):
        return False
    kinds = (
        type(part.real) if isinstance(part, Lazy) else part.cls for part in parts if part.source
    )
    return any(kind not in (*LITERALS, torch.Tensor) for kind in kinds)
