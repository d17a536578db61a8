"""The loops of a program, found from its jumps."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from minidynamo.cpython.instructions import JUMPS, NEVER_FALL_THROUGH, Program


@dataclass(frozen=True)
class Loop:
    header: int
    latches: frozenset[int]
    """The instructions that jump back to the header."""
    body: frozenset[int]
    """All that can reach a latch without passing the header, and the header."""
    line: int


_results: weakref.WeakKeyDictionary[Program, list[Loop]] = weakref.WeakKeyDictionary()


def all_loops(program: Program) -> list[Loop]:
    """Outermost first."""
    if program not in _results:
        _results[program] = sorted(find_loops(program), key=lambda loop: -len(loop.body))
    return _results[program]


def loops_around(program: Program, index: int) -> list[Loop]:
    return [loop for loop in all_loops(program) if index in loop.body]


def loop_at(program: Program, header: int) -> Loop | None:
    return next((loop for loop in all_loops(program) if loop.header == header), None)


def successors(program: Program, index: int) -> Iterator[int]:
    instruction = program.instructions[index]
    if instruction.name not in NEVER_FALL_THROUGH:
        yield index + 1
    if instruction.name in JUMPS:
        yield instruction.argument.target


def find_loops(program: Program) -> list[Loop]:
    sources = defaultdict[int, set[int]](set)
    for index, instruction in enumerate(program.instructions):
        for after in successors(program, index):
            sources[after].add(index)
        if instruction.handler:
            sources[instruction.handler.target].add(index)
    loops = []
    for header in list(sources):
        latches = {index for index in sources[header] if index > header}
        body, pending = {header}, list(latches)
        while pending:
            if (index := pending.pop()) not in body:
                body.add(index)
                pending += sources[index]
        # Since 3.12 handlers stand at the end, and jump back without making a loop.
        if latches and (header == 0 or 0 not in body):
            line = program.instructions[header].line
            loops.append(Loop(header, frozenset(latches), frozenset(body), line))
    return loops
