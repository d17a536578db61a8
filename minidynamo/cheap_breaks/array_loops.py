"""While a loop of NumPy calls is being unrolled: go on, compile one turn, or leave it to NumPy?

Only the default backend asks. Dynamo unrolls every loop, however long that takes.
"""

import weakref
from dataclasses import dataclass, field

from torch.fx import Node

from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.loops import Loop, loop_at
from minidynamo.cpython.instructions import JUMPS
from minidynamo.settings import config
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.trace import MOST_VALUES, Trace
from minidynamo.tracer.values import Object

SHORT_LOOP = 100
"""Up to this many ops are soon compiled, and a break around them would cost more than they do."""
AMPLE = 2
"""If a turn saves this many times its hand-off, unrolling has little to add."""
MOST_SIZES = 8
"""Enough for the levels of a pyramid or the layers of a network."""

NO_SAVING = "a loop is left to NumPy, since kernels would save less than compiling it costs"
CHANGING_SIZES = "a loop is left to NumPy, since its arrays change size from turn to turn"
ONE_TURN = "a long loop of NumPy calls is compiled one turn at a time"


class NotUnrolled(Unsupported):
    def __init__(self, reason: str, loop: Loop) -> None:
        super().__init__(Break.LIMIT if reason == ONE_TURN else Break.NO_GAIN, reason)
        self.loop = loop


@dataclass
class Unrolled:
    """The turns of one run of a loop. Nothing tells where the first began, so it is left out."""

    last: Node
    nodes: list[Node] = field(default_factory=list)
    sizes: set[frozenset[tuple[int, ...]]] = field(default_factory=set)
    has_other_ops: bool = False
    guard_count: int = 0
    is_repeating: bool = False
    """Whether the last turn read nothing new. One over a table of directions or of layers does,
    and those values had better stay constants."""
    worth: float | None = None
    """What the kernels of one turn save, over what a hand-off to them costs."""

    def add_turn(self, trace: Trace, last: Node) -> list[Node]:
        self.is_repeating = self.guard_count == len(trace.guards)
        self.guard_count = len(trace.guards)
        turn = []
        while self.last is not last:
            self.last = self.last.next
            turn += [self.last] if self.last.op != "placeholder" else []
        self.nodes += turn
        self.sizes |= {payoff.shapes_of(turn)} if turn else set()
        self.has_other_ops = self.has_other_ops or payoff.has_other_ops(turn)
        return turn


_unrolled: weakref.WeakKeyDictionary[Frame, dict[int, Unrolled]] = weakref.WeakKeyDictionary()


def after_turn(frame: Frame, header: int) -> bool:
    """Raises to stop unrolling. Returns whether the loop is one of NumPy calls, so far."""
    trace = frame.trace
    if not payoff.is_weighed(trace) or not trace.graph.op_count:
        return False
    if (loop := loop_at(frame.program, header)) is None:
        return False
    if is_one_turn(frame, loop):
        raise Unsupported(Break.SEQUEL, "the loop is compiled one turn at a time")
    runs, last = _unrolled.setdefault(frame, {}), next(iter(reversed(trace.graph.graph.nodes)))
    for inner in [each for each in runs if each in loop.body and each != header]:
        del runs[inner]  # The next turn runs it anew.
    if (run := runs.setdefault(header, Unrolled(last))).has_other_ops:
        return False
    if reason := why_stop(trace, run, run.add_turn(trace, last)):
        failure = NotUnrolled(reason, loop)
        failure.locate(trace)
        failure.stack = (*failure.stack[:-1], frame.location._replace(line=loop.line))
        failure.step = step_before(frame, loop) if isinstance(frame, RootFrame) else None
        raise failure
    return not run.has_other_ops and any(run.sizes)


def why_stop(trace: Trace, run: Unrolled, turn: list[Node]) -> str | None:
    if len(run.nodes) <= SHORT_LOOP or run.has_other_ops or not any(run.sizes):
        return None
    count, most = len(run.nodes), config.max_unrolled_ops
    is_long = run.is_repeating and count > most // 3
    is_full = count > most or (is_long and trace.graph.op_count > most // 2)
    if len(run.sizes) > (MOST_VALUES if is_full else MOST_SIZES):
        return CHANGING_SIZES
    if run.worth is None:
        run.worth = sum(payoff.savings_of(trace, turn).values()) / payoff.cost_of_segment(turn)
        # A turn may be too small for a kernel, and several together not.
        if not run.worth and (turn == run.nodes or not payoff.savings_of(trace, run.nodes)):
            return NO_SAVING
    if is_full:
        return ONE_TURN if run.worth > 1 else NO_SAVING
    return ONE_TURN if is_long and run.worth > AMPLE and len(run.sizes) <= MOST_VALUES else None


def is_one_turn(frame: Frame, loop: Loop) -> bool:
    """Whether the segment began inside a `while` loop, and must not go on to unroll the rest.
    The real iterator of a `for` loop sees to that by itself."""
    if not isinstance(frame, RootFrame) or frame.start not in loop.body:
        return False
    is_while = frame.program.instructions[loop.header].name != "FOR_ITER"
    nodes = [node for node in frame.trace.graph.graph.nodes if node.op != "placeholder"]
    return is_while and frame.trace.options.is_resumed and not payoff.has_other_ops(nodes)


def step_before(frame: RootFrame, loop: Loop) -> int | None:
    """Where a `for` statement begins, so that nothing in it is guarded. Of a `while` loop, the
    first turn stays in the graph."""
    instructions, trace = frame.program.instructions, frame.trace
    iterator = frame.stack[-1] if instructions[loop.header].name == "FOR_ITER" else None
    if not isinstance(iterator, Object) or iterator.source:
        return frame.first_turns[loop.header][0]
    step, index = trace.step_at(iterator.serial), loop.header
    while step and index and trace.step_lines[step - 1] == trace.step_lines[step] == loop.line:
        step, index = step - 1, index - 1
        if instructions[index].name in JUMPS:
            return trace.step_at(iterator.serial)
    return step
