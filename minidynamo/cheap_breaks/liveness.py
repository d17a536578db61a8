"""Which locals may still be read after each instruction.

A tensor that no one reads again need not be an output of the graph, and so can be fused away.
"""

import re
import weakref

from minidynamo.cheap_breaks.loops import successors
from minidynamo.cpython.instructions import Program

READS = frozenset({"LOAD_FAST", "LOAD_FAST_AND_CLEAR", "DELETE_FAST"})

# Code that mentions one of these may read any local without naming it.
INSPECTS_FRAME = frozenset(
    {"locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace", "f_locals"}
)
FORMULA = re.compile(r"@\w|[\w)] *[-+*/<>=!&|]+ *[\w(]|\w\(\w")

_results: weakref.WeakKeyDictionary[Program, list[frozenset[str]]] = weakref.WeakKeyDictionary()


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
            needed = set().union(*(live[after] for after in successors(program, index)))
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
