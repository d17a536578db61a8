"""What the segments of a function save, against what their graph breaks cost.

A turn of a loop with breaks is many segments, each traced on its own. The ledger adds them up.
"""

import inspect
import math
import weakref
from collections import defaultdict
from collections.abc import Collection
from types import FunctionType, MethodType

from torch.fx import Node

from minidynamo.cache.code_cache import CodeCache
from minidynamo.cache.skip_rules import is_library
from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.loops import Loop, NotUnrolled, all_loops
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import Program
from minidynamo.guards.checks import Guard
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import NULL, Object

MOST_SIZES = 2
"""An instruction that has been traced with more will soon be a graph break of its own."""
SMALL = 2**14
"""Beside the work on a larger array, the hand-offs of one call do not matter."""
OWN_BREAKS = (Break.DATA_BRANCH, Break.TENSOR_DATA, Break.NO_GAIN)
"""A callee meets these as a frame of its own too. If it has no ledger all the same, the hook passes
it by: it is a generator, or is given only numbers."""

Part = Collection[int]
"""Instructions of a function, such as the body of a loop."""


class Ledger:
    """The ints are instructions of the function. The latest trace of each is what counts."""

    def __init__(self, program: Program, is_weighed: bool) -> None:
        self.program, self.is_weighed = program, is_weighed
        self.everything = range(len(program.instructions))
        self.lines: set[int] = set()
        """Those that have run."""
        self.on_scalars: set[int] = set()
        self.on_arrays: set[int] = set()
        self.unweighed: set[int] = set()
        """Those whose ops are taken to pay: torch's, and under a named backend NumPy's too."""
        self.savings: dict[int, float] = {}
        """Of each of the others that made NumPy calls."""
        self.sizes = defaultdict[int, set[frozenset[tuple[int, ...]]]](set)
        self.costs: dict[int, float] = {}
        """Of each segment, by the instruction that ends it."""
        self.callees: dict[int, tuple[Program, Break]] = {}
        """The user's functions that have a break, and so are compiled as frames of their own."""

        self.has_paid: set[Loop] = set()
        """For smaller arrays only some segments of these are traced again, maybe not the last."""
        self.refused: tuple[Loop, Break] | None = None
        """The loop that the trace in hand will not unroll."""
        self.told: set[Loop] = set()
        """The loops of which the user has heard that they are left to NumPy."""
        self.start: tuple[weakref.ref[CodeCache], list[Guard]] | None = None
        """The cache at the function's start, and guards that fit calls of about the same size."""

    def add_failure(self, frame: RootFrame, failure: Unsupported) -> None:
        is_left = failure.kind is Break.NO_GAIN
        if callee := next((each for each in failure.frames[1:] if not each.is_library), None):
            self.callees[frame.current] = callee.program, failure.kind
            if is_left:
                self.savings[frame.current] = 0
        elif isinstance(failure, NotUnrolled):
            self.refused = failure.loop, failure.kind
            if is_left:
                self.told.add(failure.loop)
                self.savings.update(dict.fromkeys(failure.loop.body, 0))

    def add_segment(self, frame: RootFrame, has_stopped: bool) -> None:
        trace, nodes = frame.trace, payoff.calls_since(frame.trace)
        if not trace.options.is_resumed:  # Other sizes now come from other arguments.
            self.sizes.clear()
        self.lines.update(trace.step_lines)
        self.costs[frame.current] = payoff.cost_of_segment(nodes)
        if has_stopped and frame.current in self.savings:  # It is a break now.
            self.savings[frame.current] = 0
        if has_stopped and (callee := callee_at(frame)):  # The break may have moved up to here.
            self.callees.setdefault(frame.current, (callee, Break.SEQUEL))
        is_numpys = self.is_weighed and not payoff.has_other_ops(nodes)
        savings = payoff.savings_of(trace, nodes) if is_numpys else {}
        by_instruction = defaultdict[int, list[Node]](list)
        for node in (each for each in nodes if "instruction" in each.meta):
            by_instruction[node.meta["instruction"]].append(node)
        for index, made in by_instruction.items():
            if examples := [each for node in made for each in payoff.computed_with(node)]:
                is_scalar = all(map(payoff.is_scalar, examples))
                (self.on_scalars if is_scalar else self.on_arrays).add(index)
            if not self.is_weighed or payoff.has_other_ops(made):
                self.unweighed.add(index)
            elif any(map(payoff.is_array_call, made)):
                self.sizes[index].add(payoff.shapes_of(made))
                saving = sum(savings.get(node, 0) for node in made)
                self.savings[index] = 0 if self.changes_size([index]) else saving

    def unpaying_loop(self, frame: RootFrame) -> Loop | None:
        """The outermost one around the break that has been seen to the end of a turn."""
        for loop in (each for each in all_loops(self.program) if frame.current in each.body):
            has_turned = frame.turns[loop.header] or frame.current in loop.latches
            # A branch that has not run yet may have the real work, unless this is about elements.
            is_known = self.has_ops(loop.body) or self.has_run(loop.body)
            if (has_turned and is_known) or loop in self.has_paid:
                if self.on_arrays.isdisjoint(loop.body) or not self.pays(loop.body):
                    return loop
                self.has_paid.add(loop)
        return None

    def pays(self, part: Part) -> bool:
        """Whether graphs are of use in a loop, or in all of the function. A loop within it runs
        more often than the rest, and so has a balance of its own."""
        inner = [loop.body for loop in all_loops(self.program) if loop.header in part]
        return not self.unweighed.isdisjoint(part) or any(map(self.is_in_credit, [part, *inner]))

    def is_in_credit(self, part: Part) -> bool:
        saved = sum(saving for index, saving in self.savings.items() if index in part)
        return saved > sum(cost for index, cost in self.costs.items() if index in part)

    def has_ops(self, part: Part) -> bool:
        """NumPy's, or any on scalars."""
        return any(index in part for index in (*self.savings, *self.on_scalars))

    def has_run(self, part: Part) -> bool:
        return all(self.program.instructions[index].line in self.lines for index in part)

    def changes_size(self, part: Part) -> bool:
        return any(len(self.sizes.get(index, ())) > MOST_SIZES for index in part)

    @property
    def is_idle(self) -> bool:
        return bool(self.on_scalars) and not self.on_arrays and self.has_run(self.everything)

    @property
    def is_small(self) -> bool:
        shapes = (shape for seen in self.sizes.values() for each in seen for shape in each)
        return all(math.prod(shape) <= SMALL for shape in shapes)

    @property
    def is_recursive(self) -> bool:
        return self in self.callees_of(self.everything)

    def callees_of(self, part: Part) -> list["Ledger | None"]:
        """At any depth. None stands for one of which nothing is known."""
        found: list[Ledger | None] = []
        pending = [callee for index, callee in self.callees.items() if index in part]
        while pending:
            program, kind = pending.pop()
            ledger = _weighed.get(program)
            if ledger not in found and (ledger or kind not in OWN_BREAKS):
                found.append(ledger)
                pending += ledger.callees.values() if ledger else ()
        return found

    def gains_nothing(self, part: Part) -> bool:
        """Whether it is NumPy code, and what it was seen to call gains nothing either."""
        callees = self.callees_of(part)
        if not self.is_weighed or any(x is None or x.pays(x.everything) for x in callees):
            return False
        has_calls = not self.savings.keys().isdisjoint(part)
        return has_calls or any(each and each.savings for each in callees)


_weighed: weakref.WeakValueDictionary[Program, Ledger] = weakref.WeakValueDictionary()
"""For callers to look up."""


def ledger_of(cache: CodeCache, frame: RootFrame) -> Ledger:
    """A function has one for the default backend and one for the rest. They go with its caches."""
    ledgers = cache.shared.work = cache.shared.work or {}
    if (is_weighed := payoff.is_weighed(frame.trace)) not in ledgers:
        ledgers[is_weighed] = Ledger(cache.program, is_weighed)
    if is_weighed:
        _weighed[cache.program] = ledgers[True]
    return ledgers[is_weighed]


def callee_at(frame: RootFrame) -> Program | None:
    """The user's function that the current instruction calls, if that is plain to see."""
    if frame.instruction.name != "CALL":
        return None
    callee = next(x for x in frame.stack[-frame.instruction.argument[0] - 2 :] if x is not NULL)
    if isinstance(callee, Object):
        callee = callee.fields.get("__func__") or callee
    real = getattr(callee, "real", None)
    function = real.__func__ if type(real) is MethodType else real
    if type(function) is not FunctionType or inspect.isgeneratorfunction(function):
        return None
    return None if is_library(function.__code__.co_filename) else decode(function.__code__)
