"""From neutral instructions back to real code: break stubs and resume functions.

The first argument of both is a list of the live locals, the stack and one more item, and a
prologue puts those values back in their places. Both carry the name, parameters, file and lines
of the original, so that tracebacks, warnings and `inspect` cannot tell them apart from it.
"""

import inspect
from types import CodeType
from typing import Any

from bytecode import UNSET, Bytecode, CellVar, CompilerFlags, Instr, Label, TryBegin, TryEnd

from minidynamo.cpython import generated
from minidynamo.cpython.instructions import (
    JUMPS,
    NEVER_FALL_THROUGH,
    Handler,
    Instruction,
    Program,
    ResumePoint,
)
from minidynamo.cpython.version import VERSION

# What must stand at the target of FOR_ITER. The interpreter knows, and skips some of it.
LOOP_CLEANUP = {
    (3, 11): (),
    (3, 12): ("END_FOR",),
    (3, 13): ("END_FOR", "POP_TOP"),
    (3, 14): ("END_FOR", "POP_ITER"),
}[VERSION]
# From 3.12 on, a plain LOAD_FAST of an unbound local crashes the interpreter.
LOAD_LOCAL = "LOAD_FAST_CHECK" if VERSION >= (3, 12) else "LOAD_FAST"


def resume_code(program: Program, point: ResumePoint, throwing: bool) -> CodeType:
    """A copy of the whole function that starts at `point`.

    With `throwing`, the extra item of the list is an exception, which is raised at that point.
    """
    labels = [Label() for _ in program.instructions]
    assembler = Assembler(program, point)
    if throwing:
        assembler.load_and_forget(".extra")
        handler = program.instructions[point.index].handler
        assembler.protected([Instr("RAISE_VARARGS", 1)], handler, labels)
    else:
        assembler.emit("DELETE_FAST", ".extra")
        assembler.emit("JUMP_FORWARD", labels[point.index])
    for label, instruction in zip(labels, program.instructions, strict=True):
        target = labels[instruction.argument.target] if instruction.name in JUMPS else None
        assembler.items.append(label)
        assembler.protected(native(instruction, target), instruction.handler, labels)
    return assembler.finish()


def stub_code(program: Program, point: ResumePoint) -> tuple[CodeType, list[ResumePoint]]:
    """Code that runs the one instruction at `point`, and the resume point of each way out of it.

    The code returns a list of the live values, followed by the number of the way that it took.
    """
    instruction = program.instructions[point.index]
    handler, ways = instruction.handler, ways_out(instruction, point)
    labels = {way: Label() for way in ("next", "jump", "raise")}
    assembler = Assembler(program, point)
    assembler.emit("DELETE_FAST", ".extra")
    body = native(instruction, labels["jump"], forward=True)
    assembler.protected(body, handler and Handler(0, handler.depth, False), [labels["raise"]])
    for way, after in ways.items():
        assembler.items.append(labels[way])
        assembler.hand_off(after, handler if way == "raise" else None)
    return assembler.finish(), assembler.exits


def ways_out(instruction: Instruction, point: ResumePoint) -> dict[str, ResumePoint]:
    ways = {}
    if instruction.name not in NEVER_FALL_THROUGH:
        ways["next"] = point_after(instruction, point, jump=False)
    if instruction.name in JUMPS:
        ways["jump"] = point_after(instruction, point, jump=True)
    if handler := instruction.handler:
        nulls = point.nulls[: handler.depth] + (False,) * (1 + handler.pushes_offset)
        ways["raise"] = ResumePoint(handler.target, point.locals, nulls)
    return ways


def point_after(instruction: Instruction, point: ResumePoint, jump: bool) -> ResumePoint:
    """Which locals are bound and which slots are NULL once `instruction` has run."""
    bound, nulls, argument = set(point.locals), list(point.nulls), instruction.argument
    match instruction.name:
        case "PUSH_NULL":
            nulls.append(True)
        case "SWAP":
            nulls[-1], nulls[-argument] = nulls[-argument], nulls[-1]
        case "LOAD_FAST_AND_CLEAR":
            nulls.append(argument not in bound)
            bound.discard(argument)
        case "STORE_FAST":
            (bound.discard if nulls.pop() else bound.add)(argument)
        case "DELETE_FAST":
            bound.discard(argument)
        case "MAKE_CELL":
            bound.add(argument)
        case "FOR_ITER":
            nulls = nulls[:-1] if jump else [*nulls, False]
        case name:
            effects = (each.encoded().stack_effect(jump) for each in instruction.native)
            depth = len(nulls) + sum(effects)
            nulls = (nulls + [False] * depth)[:depth]
            if name in ("CALL", "CALL_FUNCTION_EX"):
                nulls[-1] = False
    index = argument.target if jump else point.index + 1
    return ResumePoint(index, tuple(sorted(bound)), tuple(nulls))


def native(instruction: Instruction, target: Label | None, forward: bool = False) -> list[Any]:
    """The real instructions of `instruction`, with any jump going to `target`."""
    *before, last = (each.encoded() for each in instruction.native)
    if last.name in ("LOAD_FAST", "LOAD_FAST_BORROW"):
        return [Instr(LOAD_LOCAL, last.arg, location=last.location)]
    if instruction.name not in JUMPS:
        return [*before, last]
    assert target is not None
    if instruction.name == "FOR_ITER":
        finished, body = Label(), Label()
        return [
            Instr(last.name, finished, location=last.location),
            Instr("JUMP_FORWARD", body),
            finished,
            *map(Instr, LOOP_CLEANUP),
            Instr("JUMP_FORWARD", target),
            body,
        ]
    name = last.name
    if forward:
        name = name.replace("BACKWARD", "FORWARD").removesuffix("_NO_INTERRUPT")
    return [*before, Instr(name, target, location=last.location)]


class Assembler:
    """Collects real instructions for a function that is entered at `point`."""

    def __init__(self, program: Program, point: ResumePoint) -> None:
        self.code = program.code
        self.items: list[Any] = []
        self.exits: list[ResumePoint] = []
        self.slack = len(point.locals) + len(point.nulls) + 4
        # `super()` looks for `self` in the first argument, so the list arrives under that name.
        self.is_named = bool(self.code.co_argcount or self.code.co_kwonlyargcount)
        self.parameters = program.parameters if self.is_named else (".values",)
        self.parameter = self.parameters[0]
        self.prologue(point, program.instructions[point.index].line)

    def emit(self, name: str, argument: Any = UNSET) -> None:
        self.items.append(Instr(name, argument))

    def load_and_forget(self, name: str) -> None:
        self.emit(LOAD_LOCAL, name)
        self.emit("DELETE_FAST", name)

    def prologue(self, point: ResumePoint, line: int) -> None:
        if self.code.co_freevars:
            self.emit("COPY_FREE_VARS", len(self.code.co_freevars))
        stack = [f".stack{slot}" for slot, is_null in enumerate(point.nulls) if not is_null]
        names = [*point.locals, *stack, ".extra"]
        self.emit(LOAD_LOCAL, self.parameter)
        self.emit("UNPACK_SEQUENCE", len(names))
        # `del values[:]`, so that this frame holds the only references, as the original would.
        self.load_and_forget(self.parameter)
        self.emit("LOAD_CONST", None)
        self.emit("LOAD_CONST", None)
        self.emit("BUILD_SLICE", 2)
        self.emit("DELETE_SUBSCR")
        for name in self.parameters[1:]:
            if name not in names:
                self.emit("DELETE_FAST", name)
        for name in names:
            if name in self.code.co_cellvars:  # `locals()` unwraps a cell only after MAKE_CELL.
                self.emit("MAKE_CELL", CellVar(name))
            self.emit("STORE_FAST", name)
        for slot, is_null in enumerate(point.nulls):
            if is_null:
                self.emit("PUSH_NULL")
            else:
                self.load_and_forget(f".stack{slot}")
        self.items.append(Instr("NOP", lineno=line))

    def hand_off(self, point: ResumePoint, handler: Handler | None) -> None:
        """Add a way out. `handler` is given if an exception leads here."""
        if handler and handler.pushes_offset:  # Nothing reads it, and on 3.14 it is not an object.
            self.emit("LOAD_CONST", 0)
            self.emit("SWAP", 2)
        for slot in reversed(range(len(point.nulls))):
            self.emit("STORE_FAST", f".stack{slot}")  # Unlike POP_TOP, it accepts a NULL.
        for name in point.locals:
            self.emit(LOAD_LOCAL, name)
        for slot, is_null in enumerate(point.nulls):
            if not is_null:
                self.load_and_forget(f".stack{slot}")
        self.emit("LOAD_CONST", len(self.exits))
        self.emit("BUILD_LIST", len(point.locals) + point.nulls.count(False) + 1)
        self.emit("RETURN_VALUE")
        self.exits.append(point)

    def protected(self, body: list[Any], handler: Handler | None, labels: list[Label]) -> None:
        """Add `body`. If there is a handler, exceptions go to the label of its target."""
        if handler is None:
            self.items += body
            return
        begin = TryBegin(labels[handler.target], handler.pushes_offset, handler.depth)
        self.items += [begin, *body, TryEnd(begin)]

    def finish(self) -> CodeType:
        original = self.code
        # CPython hides a frame until it reaches RESUME. A generated one has nothing to hide, but a
        # signal that RESUME delivered before the prologue had run would skip the open handlers.
        # Its argument 2, "after yield from", does not look for signals.
        items = self.items.copy()
        items.insert(1 if original.co_freevars else 0, Instr("RESUME", 2))
        bytecode = Bytecode(items)
        bytecode.name, bytecode.qualname = original.co_name, original.co_qualname
        bytecode.filename, bytecode.first_lineno = original.co_filename, original.co_firstlineno
        bytecode.cellvars, bytecode.freevars = [*original.co_cellvars], [*original.co_freevars]
        # Naming all the variables here keeps their order in `f_locals`.
        bytecode.argnames = [*dict.fromkeys([*self.parameters, *original.co_varnames])]
        bytecode.argcount = original.co_argcount if self.is_named else 1
        bytecode.posonlyargcount = original.co_posonlyargcount
        bytecode.kwonlyargcount = original.co_kwonlyargcount
        stars = 0 if self.is_named else inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
        bytecode.flags = CompilerFlags(original.co_flags & ~stars)
        # Handler depths must be kept: computed afresh, they are wrong once a range is split.
        code = bytecode.to_code(
            stacksize=original.co_stacksize + self.slack, compute_exception_stack_depths=False
        )
        generated.assembled[id(code)] = code
        return code
