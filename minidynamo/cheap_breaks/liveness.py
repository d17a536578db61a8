"""A break hands on only the locals that may still be read (Dynamo: `livevars_analysis`).

A tensor that no one reads again need not be an output of the graph, and so can be fused away.
"""

import re
import weakref

import torch

from minidynamo.cheap_breaks.onlookers import has_onlooker
from minidynamo.cpython.instructions import Program
from minidynamo.rewrite.hand_off import HAND_OFFS
from minidynamo.rewrite.rebuild import LITERALS
from minidynamo.tracer import values
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import Lazy, Tensor, Variable, reachable

READS = frozenset({"LOAD_FAST", "LOAD_FAST_AND_CLEAR", "DELETE_FAST"})

# Code that mentions one of these may read any local without naming it.
INSPECTS_FRAME = frozenset(
    {"locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace", "f_locals"}
)
FORMULA = re.compile(r"@\w|[\w)] *[-+*/<>=!&|]+ *[\w(]|\w\(\w")

_results: weakref.WeakKeyDictionary[Program, list[frozenset[str]]] = weakref.WeakKeyDictionary()


def needed_locals(frame: RootFrame, bound: list[str]) -> list[str]:
    live = live_locals(frame.program, frame.current)
    names = [x for x in bound if x in live or keeps_something_alive(frame.slots[x], frame.stack)]
    return bound if names != bound and has_onlooker(frame) else names


HAND_OFFS["locals"] = needed_locals


def keeps_something_alive(value: Variable, stack: list[Variable]) -> bool:
    """Whether a local that nobody reads again must be kept all the same.

    An object from outside may have a finalizer, as a temporary directory does, and eager would
    not run that before the function returns. Numbers and strings can go. So can a tensor, unless
    it has a weak reference, or the instruction at the break might give it one.
    """
    if isinstance(value, Tensor) and any(value is each for each in stack):
        return True
    if isinstance(value, Lazy) and type(value.real) is torch.Tensor:
        return weakref.getweakrefcount(value.real) > 0 or any(value is each for each in stack)
    parts = list(reachable(value))
    if any(isinstance(part, values.Iterator) for part in parts):
        return False
    kinds = (
        type(part.real) if isinstance(part, Lazy) else part.cls for part in parts if part.source
    )
    return any(kind not in (*LITERALS, torch.Tensor) for kind in kinds)


def live_locals(program: Program, index: int) -> frozenset[str]:
    """The locals whose values may be needed by the instruction at `index`, or a later one."""
    if program not in _results:
        _results[program] = analyse(program)
    return _results[program][index]


def words_in_formulas(program: Program) -> set[str]:
    """A callee may look up in our frame the names in a string such as "a * b" or "size > @most"."""
    constants = (each.argument for each in program.instructions if each.name == "LOAD_CONST")
    formulas = (each for each in constants if type(each) is str and FORMULA.search(each))
    return set(re.findall(r"\w+", " ".join(formulas)))


def analyse(program: Program) -> list[frozenset[str]]:
    code = program.code
    always = set(code.co_cellvars)
    if INSPECTS_FRAME.intersection(code.co_names):
        always.update(code.co_varnames)
    always.update(words_in_formulas(program).intersection(code.co_varnames))
    if "__class__" in code.co_freevars:
        always.update(program.parameters[:1])  # `super()` reads it.

    live: list[frozenset[str]] = [frozenset(always)] * len(program.instructions)
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(live))):
            instruction = program.instructions[index]
            needed = set().union(*(live[after] for after in program.successors(index)))
            if instruction.name == "STORE_FAST":
                needed.discard(instruction.argument)
            elif instruction.name in READS:
                needed.add(instruction.argument)
            if instruction.handler:
                needed |= live[instruction.handler.target]
            if not needed <= live[index]:
                live[index] |= needed
                changed = True
    return live
