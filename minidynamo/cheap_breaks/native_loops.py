"""A loop whose graphs cannot pay for its breaks runs natively, as one break stub.

Each hand-off takes as long as dozens of Python's own operations. What follows the loop is compiled
as usual. Dynamo leaves the whole frame instead.
"""

import dataclasses
import weakref
from typing import Any

from minidynamo import _runtime, events
from minidynamo.cache.code_cache import BreakStub, CodeCache, all_caches
from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.ledger import Ledger, Part, ledger_of
from minidynamo.cheap_breaks.loop_stubs import loop_code
from minidynamo.cheap_breaks.loops import Loop
from minidynamo.cpython.instructions import JUMPS, ResumePoint
from minidynamo.events.tracing import FrameSkipped, GraphBreak
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.hand_off import HAND_OFFS, new_stub
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.root import RootFrame


def note_failure(cache: CodeCache, frame: RootFrame, failure: Unsupported) -> None:
    ledger_of(cache, frame).add_failure(frame, failure)


def note_segment(cache: CodeCache, frame: RootFrame) -> None:
    ledger, has_stopped = ledger_of(cache, frame), len(frame.trace.step_starts) - 1 == frame.stop
    ledger.add_segment(frame, has_stopped)
    cache.shared.is_idle = ledger.is_idle
    if cache.shared.is_idle:
        all_caches.refresh()  # The entries at the function's start are dead now.
    if not has_stopped:
        leave_small_function(ledger, frame)
    elif ledger.is_weighed and not cache.is_resume_point:
        if not (ledger.start and ledger.is_recursive):  # Then the outermost call counts.
            ledger.start = weakref.ref(cache), payoff.guards_on_sizes(frame, with_ints=True)


def loop_stub(cache: CodeCache, frame: RootFrame, point: ResumePoint) -> BreakStub | None:
    """For the rest of a loop from `point`, if that is better run natively."""
    ledger = ledger_of(cache, frame)
    refused, ledger.refused = ledger.refused, None
    if refused and (stub := stub_from_the_top(cache, frame, point, *refused)):
        return stub
    if (loop := ledger.unpaying_loop(frame)) is None:
        return None
    tell(ledger, frame, loop)
    if (stub := stub_for(cache, frame, point, loop.body)) or not ledger.has_ops(loop.body):
        return stub
    return stub_for(cache, frame, point, None)


HAND_OFFS.update(failures=note_failure, segments=note_segment, stubs=loop_stub)


def stub_from_the_top(
    cache: CodeCache, frame: RootFrame, point: ResumePoint, loop: Loop, kind: Break
) -> BreakStub | None:
    """It begins with what leads straight to the loop, such as the call of `range`."""
    lead_in = frozenset(range(point.index, loop.header))
    instructions = [frame.program.instructions[index] for index in lead_in]
    is_straight = all(x.name not in JUMPS and x.line == loop.line for x in instructions)
    if point.index > loop.header or not is_straight:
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


def stub_for(
    cache: CodeCache, frame: RootFrame, point: ResumePoint, body: frozenset[int] | None
) -> BreakStub | None:
    """Without a body it is the resume function, for a loop that no stub can leave again."""
    ledger, stubs = ledger_of(cache, frame), cache.shared.stubs
    is_unhooked = needs_no_hook(ledger, frame, body or ledger.everything)
    key = point, body, is_unhooked
    if key not in stubs:
        if body is None:
            made = cache.resume_cache(point).resume_code(False), list[ResumePoint]()
        elif code := loop_code(cache.program, point, body):
            made = code
        else:
            return None
        stubs[key] = new_stub(cache, point, *made, is_loop=True)
        stubs[key].is_unhooked = is_unhooked
    if ledger.is_weighed:
        frame.trace.guards += payoff.guards_on_sizes(frame)
    return stubs[key]


def needs_no_hook(ledger: Ledger, frame: RootFrame, part: Part) -> bool:
    return ledger.gains_nothing(part) and not payoff.may_reach_torch(frame)


def tell(ledger: Ledger, frame: RootFrame, loop: Loop) -> None:
    """Not if the work is in a callee that is compiled."""
    if loop not in ledger.told and ledger.gains_nothing(loop.body):
        ledger.told.add(loop)
        reason = payoff.CHANGING_SIZES if ledger.changes_size(loop.body) else payoff.NO_SAVING
        place = frame.location._replace(line=loop.line)
        events.emit(GraphBreak(Break.NO_GAIN.name, reason, Break.NO_GAIN.value, (place,)))


def leave_small_function(ledger: Ledger, frame: RootFrame) -> None:
    """A call has come to its end. If it has not paid, those like it will run uncompiled."""
    if not ledger.start or not ledger.is_small or ledger.pays(ledger.everything):
        return
    cache, sizes = ledger.start[0](), ledger.start[1]
    if not cache or not needs_no_hook(ledger, frame, ledger.everything):
        return
    ours: Any = [
        x for x in cache.all_entries if x.stub and getattr(x.compiler(), "is_default", False)
    ]
    if not ours:
        return
    entry, ledger.start = ours[-1], None
    # The inner calls of a recursion have many shapes, and one entry takes the place of them all.
    is_for_all = ledger.is_recursive and sizes
    guards = GuardProgram(sizes if is_for_all else [*entry.guards.guards.values(), *sizes])
    native = guards.entry(entry.compiler().key, lambda: _runtime.RUN_UNHOOKED)
    reason = "kernels would save less on its small arrays than its graph breaks cost"
    plain: Any = {"compiled": None, "stub": None, "compile_events": (), "reason": reason}
    for each in ours if is_for_all else [entry]:
        cache.all_entries.remove(each)
    cache.refresh(dataclasses.replace(entry, native=native, guards=guards, **plain))
    events.emit(FrameSkipped(cache.name, reason, cache.unique_name))
