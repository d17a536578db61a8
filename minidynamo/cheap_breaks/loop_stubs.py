"""A break stub that is the whole rest of a loop."""

from dataclasses import replace
from types import CodeType

from bytecode import Label

from minidynamo.cheap_breaks.liveness import live_locals
from minidynamo.cpython.encode import Assembler, native, ways_out
from minidynamo.cpython.instructions import JUMPS, Program, ResumePoint


def loop_code(
    program: Program, point: ResumePoint, body: frozenset[int]
) -> tuple[CodeType, list[ResumePoint]] | None:
    """Like `stub_code`, but it runs on for as long as it is inside the body of a loop.

    None if the body handles exceptions, or if which locals are bound depends on the way taken.
    """
    instructions = {index: program.instructions[index] for index in body}
    handlers = {each.handler.target: each.handler for each in instructions.values() if each.handler}
    stored = {each.argument for each in instructions.values() if each.name == "STORE_FAST"}
    # Nothing reads these before it sets them, so they may as well be bound from the start.
    unread = sorted(stored - {*point.locals} - live_locals(program, point.index))
    start = replace(point, locals=tuple(sorted([*point.locals, *unread])))
    points = points_within(program, start, body)
    if not points or not body.isdisjoint(handlers):
        return None
    labels = [Label() for _ in program.instructions]
    assembler = Assembler(program, point)
    assembler.slack += len(stored)
    assembler.emit("DELETE_FAST", ".extra")
    for name in unread:
        assembler.emit("LOAD_CONST", None)
        assembler.emit("STORE_FAST", name)
    assembler.emit("JUMP_FORWARD", labels[point.index])
    for index, after in sorted(points.items()):  # In their order, so that each falls through.
        assembler.items.append(labels[index])
        if instruction := instructions.get(index):
            target = labels[instruction.argument.target] if instruction.name in JUMPS else None
            handler = instruction.handler and instruction.handler._replace(pushes_offset=False)
            assembler.protected(native(instruction, target), handler, labels)
        else:
            assembler.hand_off(after, handlers.get(index))
    return assembler.finish(), assembler.exits


def points_within(
    program: Program, start: ResumePoint, body: frozenset[int]
) -> dict[int, ResumePoint] | None:
    """The point before each instruction of `body`, and before each one that it leads out to."""
    points: dict[int, ResumePoint] = {}
    pending = [start]
    while pending:
        point = pending.pop()
        if point.index not in points and point.index in body:
            pending += ways_out(program.instructions[point.index], point).values()
        if points.setdefault(point.index, point) != point:
            return None
    return points
