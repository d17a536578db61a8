"""After each turn of a loop: go on unrolling, compile one turn for all, or leave it to NumPy?

Unrolled, a loop that generates 100 tokens is 100 copies of the model, and is compiled again for
101. A loop over layers or parameters is different: each turn works on new objects, so it stays in
its graph. Dynamo unrolls every loop, however long that takes.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from minidynamo import _runtime
from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.loops import Loop, NotUnrolled, loop_at
from minidynamo.cheap_breaks.payoff import CHANGING_SIZES, NO_SAVING
from minidynamo.cpython.instructions import JUMPS
from minidynamo.guards.checks import Guard, numbers_in
from minidynamo.guards.sources import Apply, Argument, Item, Source
from minidynamo.settings import config
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.frame import LOOPS, Frame, long_loops
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.trace import MOST_VALUES, Trace
from minidynamo.tracer.values import Object

LARGE_BODY = 24
"""With this many ops, a turn pays for its hand-offs, and little is fused from one to the next."""
FEW_TURNS = 4
SHORT_LOOP = 100
"""This many NumPy calls are soon compiled, and a break around them would cost more than they do."""
AMPLE = 2
"""If a turn saves this many times its hand-off, unrolling has little to add."""
MOST_SIZES = 8
"""Enough for the levels of a pyramid or the layers of a network."""
LARGE_ARRAY = 2**16
"""An op on this many elements takes about a tenth as long as compiling it does."""


@dataclass
class Run:
    """The turns of one run of a loop. Nothing tells where the first began, so it is left out."""

    end: Node | None
    counts: tuple[int, ...]
    """Of the trace's objects, guards and guards on sizes, when the last turn ended."""
    nodes: list[Node] = field(default_factory=list)
    turn: list[Node] = field(default_factory=list)
    repeats: int = 0
    """How many turns in a row, up to the last, worked on no new tensor or object."""
    has_new_guards: bool = True
    """A turn over a table of directions or of layers has: those values had better be constants."""
    guards_sizes: bool = False
    has_other_ops: bool = False
    sizes: set[frozenset[tuple[int, ...]]] = field(default_factory=set)
    worth: float | None = None
    """What the kernels of one turn save, over what a hand-off to them costs."""

    def add_turn(self, trace: Trace) -> None:
        before, self.counts = self.counts, counts_of(trace)
        has_new_objects, self.has_new_guards, self.guards_sizes = (
            now > then for now, then in zip(self.counts, before, strict=True)
        )
        last, turn = self.turn, payoff.calls_since(trace, self.end)
        is_repeat = payoff.inputs_of(turn) <= {*last, *payoff.inputs_of(last)}
        self.repeats = self.repeats + 1 if turn and is_repeat and not has_new_objects else 0
        self.turn = turn
        if turn:
            self.end = turn[-1]
            self.nodes += turn
            self.sizes.add(payoff.shapes_of(turn))
            self.has_other_ops = self.has_other_ops or payoff.has_other_ops(turn)


def counts_of(trace: Trace) -> tuple[int, ...]:
    return len(trace.objects), len(trace.guards), trace.shape_guards_seen


_runs: weakref.WeakKeyDictionary[Frame, dict[int, Run]] = weakref.WeakKeyDictionary()


def after_turn(frame: Frame, header: int) -> None:
    trace = frame.trace
    loop = None if frame.is_library else loop_at(frame.program, header)
    if loop is None or trace.graph.parent:  # A subgraph cannot break.
        return
    if is_one_turn(frame, loop):
        raise Unsupported(Break.SEQUEL, "the loop is compiled one turn at a time")
    run = note_turn(frame, loop)
    if payoff.is_weighed(trace) and any(run.sizes) and not run.has_other_ops:
        reason = why_not_for_arrays(trace, run) or why_not_for_each_length(frame, loop, run, False)
    elif reason := long_loops.get(frame.program, {}).get(header) or why_not(frame, loop, run):
        long_loops.setdefault(frame.program, {})[header] = reason
    if reason:
        break_before(frame, loop, reason)


def note_turn(frame: Frame, loop: Loop) -> Run:
    trace, runs = frame.trace, _runs.setdefault(frame, {})
    for inner in loop.body.intersection(runs) - {loop.header}:
        del runs[inner]  # The next turn runs it anew.
    if loop.header in runs:
        runs[loop.header].add_turn(trace)
    else:
        runs[loop.header] = Run(
            next(iter(reversed(trace.graph.graph.nodes)), None), counts_of(trace)
        )
    return runs[loop.header]


# Loops of tensors


def why_not(frame: Frame, loop: Loop, run: Run) -> str | None:
    is_large, count = len(run.turn) >= LARGE_BODY, run.repeats + 2
    if is_large and count > FEW_TURNS:
        if count * len(run.turn) > config.max_unrolled_ops:
            return "a loop has more ops than config.max_unrolled_ops"
        if run.guards_sizes:  # As when a growing context is compared with its limit.
            return "a loop would be unrolled again for each first size"
    return why_not_for_each_length(frame, loop, run, is_large)


def why_not_for_each_length(frame: Frame, loop: Loop, run: Run, is_large: bool) -> str | None:
    """A small body is worth unrolling a few times. So is a large one for each depth of a model
    whose layers share their weights: that number is an attribute, and not an argument."""
    options, most = frame.trace.options, max(MOST_VALUES, config.recompile_limit - 2)
    for guard in lengths_fixed_by(frame, loop) if run.repeats == 1 else ():
        equation = guard.check.sources[0]
        is_given = is_large and any(map(is_given_by_caller, numbers_in(equation)))
        if is_given or options.observe(f"turns of {guard.location}", equation.name) > most:
            return "a loop would be unrolled again for each number of turns"
    return None


def lengths_fixed_by(frame: Frame, loop: Loop) -> Iterator[Guard]:
    """Guards such as `n == 100` from the loop's first line. Only a number that changes has one."""
    place = frame.location._replace(line=loop.line)
    for guard in frame.trace.guards if frame.trace.symbols else ():
        if guard.location == place and getattr(guard.check.sources[0], "symbol", None) == "==":
            yield guard


def is_given_by_caller(source: Source) -> bool:
    """An argument, one of `*args` or `**kwargs`, or the size of a tensor."""
    owner = source.parent if isinstance(source, Item) else source
    return isinstance(owner, Argument | Apply)


# Loops of NumPy calls, under the default backend


def why_not_for_arrays(trace: Trace, run: Run) -> str | None:
    count, most = len(run.nodes), config.max_unrolled_ops
    if count <= SHORT_LOOP:
        return None
    is_long = not run.has_new_guards and count > most // 3
    is_full = count > most or (is_long and trace.graph.op_count > most // 2)
    if len(run.sizes) > (MOST_VALUES if is_full else MOST_SIZES):
        return CHANGING_SIZES
    if run.worth is None:
        saving = sum(payoff.savings_of(trace, run.turn).values())
        run.worth = saving / payoff.cost_of_segment(run.turn)
        # A turn may be too small for a kernel, and several together not.
        if not saving and (run.turn == run.nodes or not payoff.savings_of(trace, run.nodes)):
            return NO_SAVING
    if is_full and run.worth <= 1:
        return NO_SAVING
    if is_full or (is_long and run.worth > AMPLE and len(run.sizes) <= MOST_VALUES):
        return "a long loop of NumPy calls is compiled one turn at a time"
    return None


def is_one_turn(frame: Frame, loop: Loop) -> bool:
    """Whether the segment began inside a `while` loop, and must not go on to unroll the rest.
    The real iterator of a `for` loop sees to that by itself."""
    trace = frame.trace
    if not isinstance(frame, RootFrame) or frame.start not in loop.body or loop.is_for:
        return False
    if not (trace.options.is_resumed and trace.graph.op_count and payoff.is_weighed(trace)):
        return False
    return not payoff.has_other_ops(payoff.calls_since(trace))


class TooManyCalls(LeaveUncompiled):
    instead = staticmethod(lambda: _runtime.RUN_UNHOOKED)


_judged: weakref.WeakSet[Trace] = weakref.WeakSet()


def before_call(trace: Trace) -> None:
    """Recursion and `map` repeat NumPy calls without a loop that could be left to NumPy. So where
    they have made a long graph on small arrays, the whole function is left."""
    # Up to here, a loop may yet be compiled one turn at a time.
    is_long = trace.graph.op_count > 1.5 * config.max_unrolled_ops
    if not is_long or trace in _judged or not payoff.is_weighed(trace):
        return
    _judged.add(trace)
    nodes = payoff.calls_since(trace)
    if payoff.has_other_ops(nodes) or payoff.may_reach_torch(trace.frames[0]):
        return
    elements = sum(math.prod(shape) for node in nodes for shape in payoff.shapes_of([node]))
    if elements < LARGE_ARRAY * len(nodes):
        trace.break_guards += trace.guards
        raise TooManyCalls("it makes too many NumPy calls on small arrays for compiling to pay")


LOOPS.update(turns=after_turn, calls=before_call)


# Where the graph ends


def break_before(frame: Frame, loop: Loop, reason: str) -> None:
    """In a callee, that breaks the call, and the hook then makes the callee a root frame."""
    kind = Break.NO_GAIN if reason in (NO_SAVING, CHANGING_SIZES) else Break.LIMIT
    failure = NotUnrolled(kind, reason, loop)
    failure.locate(frame.trace)
    failure.stack = (*failure.stack[:-1], frame.location._replace(line=loop.line))
    if isinstance(frame, RootFrame):
        iterator = frame.stack[-1] if loop.is_for else None
        if isinstance(iterator, Object) and iterator.source is None:
            failure.step = start_of_line(frame, loop, frame.trace.step_at(iterator.serial))
        elif loop.header in frame.first_turns:  # The first turn stays in the graph.
            failure.step = frame.first_turns[loop.header][0]
        else:
            return  # The root frame stops by itself, as the second turn begins.
    raise failure


def start_of_line(frame: RootFrame, loop: Loop, made_at: int) -> int:
    """Go back from the step that makes the iterator to where the `for` statement begins.

    If `range(n)` runs natively, no guard holds `n`.
    """
    lines, step, index = frame.trace.step_lines, made_at, loop.header
    while step and index and lines[step - 1] == lines[step] == loop.line:
        step, index = step - 1, index - 1
        if frame.program.instructions[index].name in JUMPS:
            return made_at
    return step
