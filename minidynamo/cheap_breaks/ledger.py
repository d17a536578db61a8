"""What the segments of a NumPy function save, against what their graph breaks cost.

A turn of a loop with breaks is many segments, each traced on its own. The ledger adds them up.
"""

import inspect
import math
import weakref
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from types import FunctionType, MethodType

from torch.fx import Node

from minidynamo.cache.skip_rules import is_library
from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.loops import Loop, all_loops
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import Program
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import NULL, Object

MOST_SIZES = 2
"""An instruction that has been traced with more will soon be a graph break of its own."""
OWN_BREAKS = (Break.DATA_BRANCH, Break.TENSOR_DATA, Break.NO_GAIN)
"""A callee meets these as a frame of its own too. If it has no ledger all the same, the hook passes
it by: it is a generator, or is given only numbers."""

ledgers: weakref.WeakValueDictionary[Program, "Ledger"] = weakref.WeakValueDictionary()
"""For callers to look up. Each belongs to the caches of its function, and is reset with them."""


@dataclass(eq=False)
class Ledger:
    """All keys are instructions of the function. The latest trace of each is what counts."""

    program: Program
    savings: dict[int, float] = field(default_factory=dict)
    """Of each that made NumPy calls."""
    costs: dict[int, float] = field(default_factory=dict)
    """Of each segment, by the instruction that ends it."""
    sizes: dict[int, set[frozenset[tuple[int, ...]]]] = field(default_factory=dict)
    with_tensors: set[int] = field(default_factory=set)
    callees: dict[int, tuple[weakref.ref[Program], Break]] = field(default_factory=dict)
    """The user's functions that have a break, and so are compiled as frames of their own."""
    has_paid: set[Loop] = field(default_factory=set)
    """For smaller arrays only some segments of these are traced again, and maybe not the last."""
    largest: int = 0
    """The most elements that an array had."""

    def add_failure(self, frame: RootFrame, failure: Unsupported) -> None:
        if callee := next((each for each in failure.frames[1:] if not each.is_library), None):
            self.callees[frame.current] = weakref.ref(callee.program), failure.kind
            if failure.kind is Break.NO_GAIN:
                self.savings[frame.current] = 0

    def add_segment(self, frame: RootFrame, has_stopped: bool) -> None:
        if not frame.trace.options.is_resumed:  # Other sizes now come from other arguments.
            self.sizes.clear()
            self.largest = 0
        nodes = [node for node in frame.trace.graph.graph.nodes if node.op != "placeholder"]
        savings = {} if payoff.has_other_ops(nodes) else payoff.savings_of(frame.trace, nodes)
        by_instruction = defaultdict[int, list[Node]](list)
        for node in (each for each in nodes if "instruction" in each.meta):
            by_instruction[node.meta["instruction"]].append(node)
        for index, made in by_instruction.items():
            if payoff.has_other_ops(made):
                self.with_tensors.add(index)
            elif any(map(payoff.is_array_call, made)):
                self.add_calls(index, made, sum(savings.get(node, 0) for node in made))
        self.costs[frame.current] = payoff.cost_of_segment(nodes)
        if has_stopped and frame.current in self.savings.keys() - by_instruction.keys():
            self.savings[frame.current] = 0
        if has_stopped and (callee := callee_at(frame)):  # The break may have moved up to here.
            self.callees.setdefault(frame.current, (weakref.ref(callee), Break.SEQUEL))

    def add_calls(self, index: int, nodes: list[Node], saving: float) -> None:
        shapes = payoff.shapes_of(nodes)
        self.sizes.setdefault(index, set()).add(shapes)
        self.savings[index] = saving if len(self.sizes[index]) <= MOST_SIZES else 0
        self.largest = max([self.largest, *map(math.prod, shapes)])

    def changes_size(self, part: Collection[int]) -> bool:
        return any(len(self.sizes[index]) > MOST_SIZES for index in self.sizes if index in part)

    def pays(self, part: Collection[int]) -> bool:
        """Whether graphs are of use in a loop, or in all of the function. A loop within it runs
        more often than the rest, and so has a balance of its own."""
        inner: list[Loop] = [x for x in all_loops(self.program) if x.header in part]
        parts = [part, *(loop.body for loop in inner)]
        return not self.with_tensors.isdisjoint(part) or any(map(self.is_in_credit, parts))

    def is_in_credit(self, part: Collection[int]) -> bool:
        saved = sum(saving for index, saving in self.savings.items() if index in part)
        return saved > sum(cost for index, cost in self.costs.items() if index in part)

    def callees_of(self, part: Collection[int]) -> list["Ledger | None"]:
        """At any depth. None stands for one of which nothing is known."""
        found: list[Ledger | None] = []
        pending = [callee for index, callee in self.callees.items() if index in part]
        while pending:
            callee, kind = pending.pop()
            ledger = ledgers.get(program) if (program := callee()) else None
            if ledger not in found and (ledger or kind not in OWN_BREAKS):
                found.append(ledger)
                pending += ledger.callees.values() if ledger else ()
        return found

    def needs_no_hook(self, part: Collection[int]) -> bool:
        """Whether it is NumPy code, and what it was seen to call gains nothing either."""
        callees = self.callees_of(part)
        if any(each is None or each.pays(each.everything) for each in callees):
            return False
        return self.has_calls(part) or any(each and each.savings for each in callees)

    def has_calls(self, part: Collection[int]) -> bool:
        return any(index in part for index in self.savings)

    @property
    def is_recursive(self) -> bool:
        return self in self.callees_of(self.everything)

    @property
    def everything(self) -> range:
        return range(len(self.program.instructions))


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
