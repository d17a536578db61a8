"""A long loop that does the same large work on each turn is compiled one turn at a time.

Unrolled, a loop that generates 100 tokens is 100 copies of the model, and is compiled again for
101. A loop over layers or parameters is different: each turn works on new objects, so it stays in
its graph. Dynamo unrolls both.
"""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from minidynamo.cheap_breaks import array_loops
from minidynamo.cpython.instructions import JUMPS
from minidynamo.guards.checks import Guard, numbers_in
from minidynamo.guards.sources import Apply, Argument, Item, Source
from minidynamo.settings import config
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.frame import LOOPS, Frame, long_loops
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.trace import MOST_VALUES
from minidynamo.tracer.values import Object

LARGE_BODY = 24
"""With this many ops, a turn pays for its hand-offs, and little is fused from one to the next."""
FEW_TURNS = 4


@dataclass(frozen=True)
class Turn:
    """What one turn did, and the counts at its end."""

    op_count: int
    object_count: int
    size_guard_count: int
    made: frozenset[Node] = frozenset()
    used: frozenset[Node] = frozenset()
    repeats: int = 0
    """How many turns in a row, up to this one, worked on nothing new."""
    guards_sizes: bool = False


_last_turns: weakref.WeakKeyDictionary[Frame, dict[int, Turn]] = weakref.WeakKeyDictionary()


def after_turn(frame: Frame, header: int) -> None:
    if frame.is_library or frame.trace.graph.parent:  # A subgraph cannot break.
        return
    if array_loops.after_turn(frame, header):
        if failure := why_not_for_each_length(frame, header, note_turn(frame, header), False):
            break_before(frame, header, failure)
        return
    reason = long_loops.get(frame.program, {}).get(header)
    known = Unsupported(Break.LIMIT, reason) if reason else None
    if failure := known or why_not_unroll(frame, header, note_turn(frame, header)):
        long_loops.setdefault(frame.program, {})[header] = failure.reason
        break_before(frame, header, failure)


LOOPS["turns"] = after_turn


def note_turn(frame: Frame, header: int) -> Turn:
    trace, turns = frame.trace, _last_turns.setdefault(frame, {})
    counts = trace.graph.op_count, len(trace.objects), trace.shape_guards_seen
    if (last := turns.get(header)) is None:
        return turns.setdefault(header, Turn(*counts))
    newest = reversed(trace.graph.graph.nodes)
    made = frozenset(itertools.islice(newest, trace.graph.op_count - last.op_count))
    used = frozenset(each for node in made for each in node.all_input_nodes)
    is_repeat = used <= made | last.made | last.used and len(trace.objects) == last.object_count
    repeats = last.repeats + 1 if is_repeat and made else 0
    guards_sizes = trace.shape_guards_seen > last.size_guard_count
    turns[header] = Turn(*counts, made, used, repeats, guards_sizes)
    return turns[header]


def why_not_unroll(frame: Frame, header: int, turn: Turn) -> Unsupported | None:
    is_large, count = len(turn.made) >= LARGE_BODY, turn.repeats + 2
    if is_large and count > FEW_TURNS:
        if count * len(turn.made) > config.max_unrolled_ops:
            return Unsupported(Break.LIMIT, "a loop has more ops than config.max_unrolled_ops")
        if turn.guards_sizes:  # As when a growing context is compared with its limit.
            return Unsupported(Break.LIMIT, "a loop would be unrolled again for each first size")
    return why_not_for_each_length(frame, header, turn, is_large)


def why_not_for_each_length(
    frame: Frame, header: int, turn: Turn, is_large: bool
) -> Unsupported | None:
    if turn.repeats == 1 and has_changing_length(frame, header, is_large):
        return Unsupported(Break.LIMIT, "a loop would be unrolled again for each number of turns")
    return None


def has_changing_length(frame: Frame, header: int, is_large: bool) -> bool:
    """A small body is worth unrolling a few times. So is a large one for each depth of a model
    whose layers share their weights: that number is an attribute, and not an argument."""
    trace, most = frame.trace, max(MOST_VALUES, config.recompile_limit - 2)
    for guard in lengths_fixed_by(frame, header):
        equation = guard.check.sources[0]
        if is_large and any(map(is_given_by_caller, numbers_in(equation))):
            return True
        if trace.options.observe(f"turns of {guard.location}", equation.name) > most:
            return True
    return False


def lengths_fixed_by(frame: Frame, header: int) -> Iterator[Guard]:
    """Guards such as `n == 100` from the loop's first line. Only a number that changes has one."""
    place = frame.location._replace(line=frame.program.instructions[header].line)
    for guard in frame.trace.guards if frame.trace.symbols else ():
        if guard.location == place and getattr(guard.check.sources[0], "symbol", None) == "==":
            yield guard


def is_given_by_caller(source: Source) -> bool:
    """An argument, one of `*args` or `**kwargs`, or the size of a tensor."""
    owner = source.parent if isinstance(source, Item) else source
    return isinstance(owner, Argument | Apply)


def break_before(frame: Frame, header: int, failure: Unsupported) -> None:
    """In a callee, that breaks the call, and the hook then makes the callee a root frame."""
    trace, instruction = frame.trace, frame.program.instructions[header]
    failure.stack = (*trace.user_stack()[:-1], frame.location._replace(line=instruction.line))
    if isinstance(frame, RootFrame):
        iterator = frame.stack[-1] if instruction.name == "FOR_ITER" else None
        if isinstance(iterator, Object) and iterator.source is None:
            failure.step = step_of_first_call(frame, header, trace.step_at(iterator.serial))
        elif header in frame.first_turns:
            failure.step = frame.first_turns[header][0]
        else:
            return  # The root frame stops by itself, as the second turn begins.
    raise failure


def step_of_first_call(frame: Frame, header: int, step: int) -> int:
    """Go back from the `step` that makes the iterator to the first call on the loop's line.

    If `range(n)` runs natively, no guard holds `n`.
    """
    instructions, found = frame.program.instructions, step
    for back in range(1, min(step, header - 1) + 1):
        earlier = instructions[header - 1 - back]
        if earlier.line != instructions[header].line or earlier.name in JUMPS:
            break
        found = step - back if earlier.name == "CALL" else found
    return found
