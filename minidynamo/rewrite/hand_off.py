"""The end of a rewritten frame that stops at a graph break: its live values, and a break stub."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from minidynamo.cache.code_cache import BreakStub, CodeCache
from minidynamo.cpython import encode
from minidynamo.cpython.instructions import ResumePoint
from minidynamo.plugins import Table
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tracer.breaks import LeaveUncompiled
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import NULL

HAND_OFFS: Table[str, Callable[..., Any]] = Table("hand-offs")
"""What makes breaks cheaper. "locals" chooses which to hand on, and "stubs" may offer one of more
than one instruction. "failures" and "segments" are shown those of a function that has a break."""

# Through these, code can keep or change the dict of its locals, which belongs to one real frame.
NEED_ONE_FRAME = frozenset({"locals", "exec"})


def hand_off(cache: CodeCache, frame: RootFrame, builder: Builder) -> tuple[str, BreakStub]:
    """The source of the list that is returned to the trampoline, and the stub at its end."""
    program = frame.program
    if NEED_ONE_FRAME.intersection(program.code.co_names):
        raise LeaveUncompiled("it has a graph break, and uses locals() or exec()")
    names = sorted(frame.slots.keys() & {*program.code.co_varnames, *program.code.co_cellvars})
    if needed_locals := HAND_OFFS.find("locals"):
        names = needed_locals(frame, names)
    nulls = tuple(value is NULL for value in frame.stack)
    values = [frame.slots[name] for name in names] + [x for x in frame.stack if x is not NULL]
    items = [builder.build(value) for value in values]
    point = ResumePoint(frame.current, tuple(names), nulls)
    longer_stub = HAND_OFFS.find("stubs")
    stub = (longer_stub and longer_stub(cache, frame, point)) or stub_at(cache, point)
    return f"[{', '.join([*items, builder.helper(stub, stub.name)])}]", stub


def stub_at(cache: CodeCache, point: ResumePoint) -> BreakStub:
    stubs = cache.shared.stubs
    if point not in stubs:
        stubs[point] = new_stub(cache, point, *encode.stub_code(cache.program, point))
    return stubs[point]


def new_stub(
    cache: CodeCache,
    point: ResumePoint,
    code: CodeType,
    exits: list[ResumePoint],
    is_loop: bool = False,
) -> BreakStub:
    stub = BreakStub(code, tuple(map(cache.resume_cache, exits)))
    stub.instruction, stub.is_loop = cache.program.instructions[point.index], is_loop
    stub.location = cache.location._replace(line=stub.instruction.line)
    namesakes = sum(each.location == stub.location for each in cache.shared.stubs.values())
    stub.name = f"{'loop' if is_loop else 'step'}_at_line_{stub.location.line}"
    stub.name += f"_{namesakes + 1}" if namesakes else ""
    return stub
