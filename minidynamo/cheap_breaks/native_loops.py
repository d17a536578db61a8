"""A loop whose graphs cannot pay for its breaks runs natively, as one break stub.

Each hand-off takes as long as dozens of Python's own operations. What follows the loop is compiled
as usual. Dynamo leaves the whole frame instead. There are two grounds: under any backend, that the
loop works on single numbers; and under the default, that NumPy is as fast without us.
"""

import dataclasses
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from minidynamo import _runtime, events
from minidynamo.cache.code_cache import BreakStub, CodeCache, all_caches
from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.array_loops import CHANGING_SIZES, NO_SAVING, NotUnrolled
from minidynamo.cheap_breaks.ledger import Ledger, ledgers
from minidynamo.cheap_breaks.loop_stubs import loop_code
from minidynamo.cheap_breaks.loops import Loop, loops_around
from minidynamo.cheap_breaks.scalar_loops import Work, has_turned
from minidynamo.cpython.instructions import JUMPS, ResumePoint
from minidynamo.events.tracing import FrameSkipped, GraphBreak
from minidynamo.guards.checks import Guard, has_type
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.hand_off import HAND_OFFS, new_stub
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import Lazy, Variable

SMALL = 2**14
"""Beside the work on a larger array, the hand-offs of one call do not matter."""


@dataclass
class Notes:
    """What is known of one function that has a graph break."""

    ledger: Ledger
    scalars: Work = field(default_factory=Work)
    refused: tuple[Loop, Break] | None = None
    """The loop that the trace in hand will not unroll."""
    told: set[Loop] = field(default_factory=set)
    """The loops of which the user has heard that."""
    start: Any = None
    """A weak reference to the cache at the function's start."""
    sizes_at_start: list[Guard] = field(default_factory=list)


def notes_of(cache: CodeCache) -> Notes:
    if cache.shared.work is None:
        cache.shared.work = Notes(Ledger(cache.program))
    return cache.shared.work


def note_failure(cache: CodeCache, frame: RootFrame, failure: Unsupported) -> None:
    if payoff.is_weighed(frame.trace):
        notes = notes_of(cache)
        notes.ledger.add_failure(frame, failure)
        if isinstance(failure, NotUnrolled) and failure.step is not None:
            notes.refused = failure.loop, failure.kind
            if failure.kind is Break.NO_GAIN:
                notes.told.add(failure.loop)
                notes.ledger.savings.update(dict.fromkeys(failure.loop.body, 0))


def note_segment(cache: CodeCache, frame: RootFrame) -> None:
    notes, shared = notes_of(cache), cache.shared
    notes.scalars.add(frame)
    shared.is_idle = notes.scalars.is_idle(frame.program)
    if shared.is_idle:
        all_caches.refresh()  # The entries at the function's start are dead now.
    if payoff.is_weighed(frame.trace):
        has_stopped = len(frame.trace.step_starts) - 1 == frame.stop
        ledgers[frame.program] = notes.ledger
        notes.ledger.add_segment(frame, has_stopped)
        if cache.is_resume_point:
            if not has_stopped:
                leave_small_function(notes, frame)
        elif not (notes.start and notes.ledger.is_recursive):  # Then the outermost call counts.
            notes.start, notes.sizes_at_start = weakref.ref(cache), guards_on_arguments(frame)


def loop_stub(cache: CodeCache, frame: RootFrame, point: ResumePoint) -> BreakStub | None:
    """For the rest of a loop from `point`, if that is better run natively."""
    notes = notes_of(cache)
    refused, notes.refused = notes.refused, None
    if payoff.is_weighed(frame.trace):
        if refused and (stub := stub_from_the_top(cache, frame, point, *refused)):
            return stub
        if loop := unpaying_loop(notes.ledger, frame):
            tell(notes, frame, loop)
            return stub_for(cache, frame, point, loop.body) or stub_to_the_end(cache, frame, point)
    if (loop := notes.scalars.idle_loop(frame)) is None:
        return None
    stub = stub_for(cache, frame, point, loop.body)
    if stub is None and not loop.body.isdisjoint(notes.scalars.on_scalars):
        raise LeaveUncompiled("a loop over single elements has a graph break")
    return stub


HAND_OFFS.update(failures=note_failure, segments=note_segment, stubs=loop_stub)


def stub_from_the_top(
    cache: CodeCache, frame: RootFrame, point: ResumePoint, loop: Loop, kind: Break
) -> BreakStub | None:
    """It begins with what leads straight to the loop, such as the call of `range`."""
    lead_in = frozenset(range(point.index, loop.header))
    instructions = [frame.program.instructions[index] for index in lead_in]
    if point.index > loop.header or any(
        x.name in JUMPS or x.line != loop.line for x in instructions
    ):
        return None
    if kind is Break.NO_GAIN and (stub := stub_for(cache, frame, point, lead_in | loop.body)):
        return stub
    # The iterator is real after this, so the turns come one at a time. A loop that binds a local
    # for later has no stub yet, and gets one when its first turn has done that.
    if not lead_in or not (made := loop_code(cache.program, point, lead_in)):
        return None
    stub = new_stub(cache, point, *made, is_loop=True)
    stub.name = stub.name.replace("loop", "loop_start")
    return stub


def unpaying_loop(ledger: Ledger, frame: RootFrame) -> Loop | None:
    """The outermost one around the break that has been seen to the end of a turn."""
    for loop in loops_around(frame.program, frame.current):
        if ledger.has_calls(loop.body) and (has_turned(frame, loop) or loop in ledger.has_paid):
            if not ledger.pays(loop.body):
                return loop
            ledger.has_paid.add(loop)
    return None


def tell(notes: Notes, frame: RootFrame, loop: Loop) -> None:
    """Not if the work is in a callee that is compiled."""
    if loop not in notes.told and notes.ledger.needs_no_hook(loop.body):
        notes.told.add(loop)
        reason = CHANGING_SIZES if notes.ledger.changes_size(loop.body) else NO_SAVING
        place = frame.location._replace(line=loop.line)
        events.emit(GraphBreak(Break.NO_GAIN.name, reason, Break.NO_GAIN.value, (place,)))


def stub_for(
    cache: CodeCache, frame: RootFrame, point: ResumePoint, body: frozenset[int]
) -> BreakStub | None:
    is_unhooked, stubs = needs_no_hook(notes_of(cache), frame, body), cache.shared.stubs
    key = point, body, is_unhooked
    if key not in stubs and (made := loop_code(cache.program, point, body)):
        stubs[key] = new_stub(cache, point, *made, is_loop=True)
        stubs[key].is_unhooked = is_unhooked
    if key in stubs and payoff.is_weighed(frame.trace):
        frame.trace.guards += guards_on_sizes(frame)
    return stubs.get(key)


def stub_to_the_end(cache: CodeCache, frame: RootFrame, point: ResumePoint) -> BreakStub:
    """For a loop that no stub can leave again. It is the resume function, and has no exits."""
    notes = notes_of(cache)
    stub = new_stub(cache, point, cache.resume_cache(point).resume_code(False), [], is_loop=True)
    stub.is_unhooked = needs_no_hook(notes, frame, notes.ledger.everything)
    frame.trace.guards += guards_on_sizes(frame)
    return stub


def needs_no_hook(notes: Notes, frame: RootFrame, part: Any) -> bool:
    is_numpy = payoff.is_weighed(frame.trace) and notes.ledger.needs_no_hook(part)
    return is_numpy and not may_reach_torch(frame)


def may_reach_torch(frame: Frame) -> bool:
    """A branch that has not run yet may call a model, which must then be compiled."""
    names = frame.program.code.co_names
    reals = [
        *map(real_of(frame.function).__globals__.get, names),
        *map(real_of, frame.slots.values()),
    ]
    torchs = torch.Tensor | torch.nn.Module
    return any(real is torch or issubclass(type(real), torchs) for real in reals)


def real_of(value: Variable) -> Any:
    return getattr(value, "real", None) if value.source else None


def guards_on_sizes(frame: RootFrame) -> list[Guard]:
    """What the segment has read is guarded anyway."""
    namespace = real_of(frame.function).__globals__
    names = (x for x in frame.program.code.co_names if type(namespace.get(x)) is numpy.ndarray)
    values = *frame.slots.values(), *map(frame.load_global, names)
    unread = [x for x in values if isinstance(x, Lazy)]
    checks = [check for x in unread for check in payoff.checks_on_size(x.real, x.source)]
    return [Guard(check, frame.location, False) for check in checks]


def guards_on_arguments(frame: RootFrame) -> list[Guard]:
    """An int may be the size of arrays that are yet to be made."""
    guards = guards_on_sizes(frame)
    for x in frame.slots.values():
        if isinstance(x, Lazy) and type(x.real) is int:
            checks = has_type(x.source, int), payoff.at_most(x.source, 2 * abs(x.real) + 8)
            guards += [Guard(check, frame.location, False) for check in checks]
    return guards


def leave_small_function(notes: Notes, frame: RootFrame) -> None:
    """A call has come to its end. If it has not paid, those like it will run uncompiled."""
    ledger, cache = notes.ledger, notes.start and notes.start()
    if not cache or ledger.largest > SMALL or ledger.pays(ledger.everything):
        return
    ours = [x for x in cache.all_entries if x.stub and getattr(x.compiler(), "is_default", False)]
    if not ours or not needs_no_hook(notes, frame, ledger.everything):
        return
    entry, notes.start = ours[-1], None
    # The inner calls of a recursion have many shapes, and one entry takes the place of them all.
    is_for_all = ledger.is_recursive and notes.sizes_at_start
    exact = () if is_for_all else entry.guards.guards.values()
    guards = GuardProgram([*exact, *notes.sizes_at_start])
    native = guards.entry(entry.compiler().key, lambda: _runtime.RUN_UNHOOKED)
    reason = "kernels would save less on its small arrays than its graph breaks cost"
    plain: Any = {"compiled": None, "stub": None, "compile_events": (), "reason": reason}
    for each in ours if is_for_all else [entry]:
        cache.all_entries.remove(each)
    cache.refresh(dataclasses.replace(entry, native=native, guards=guards, **plain))
    events.emit(FrameSkipped(cache.name, reason, cache.unique_name))
