"""The loops of a program, found from its jumps."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from minidynamo.cpython.instructions import Program
from minidynamo.tracer.breaks import Break, Unsupported


@dataclass(frozen=True)
class Loop:
    header: int
    latches: frozenset[int]
    """The instructions that jump back to the header."""
    body: frozenset[int]
    """All that can reach a latch without passing the header, and the header."""
    line: int
    is_for: bool


class NotUnrolled(Unsupported):
    def __init__(self, kind: Break, reason: str, loop: Loop) -> None:
        super().__init__(kind, reason)
        self.loop = loop


_results: weakref.WeakKeyDictionary[Program, list[Loop]] = weakref.WeakKeyDictionary()


def all_loops(program: Program) -> list[Loop]:
    """Outermost first."""
    if program not in _results:
        _results[program] = sorted(find_loops(program), key=lambda loop: -len(loop.body))
    return _results[program]


def loop_at(program: Program, header: int) -> Loop | None:
    return next((loop for loop in all_loops(program) if loop.header == header), None)


def find_loops(program: Program) -> Iterator[Loop]:
    sources = defaultdict[int, set[int]](set)
    for index, instruction in enumerate(program.instructions):
        for after in program.successors(index):
            sources[after].add(index)
        if instruction.handler:
            sources[instruction.handler.target].add(index)
    for header in list(sources):
        latches = {index for index in sources[header] if index > header}
        body, pending = {header}, list(latches)
        while pending:
            if (index := pending.pop()) not in body:
                body.add(index)
                pending += sources[index]
        # Since 3.12 handlers stand at the end, and jump back without making a loop.
        if latches and (header == 0 or 0 not in body):
            first = program.instructions[header]
            is_for = first.name == "FOR_ITER"
            yield Loop(header, frozenset(latches), frozenset(body), first.line, is_for)
