"""The interpreter's loop, and its table of handlers (Dynamo: `InstructionTranslatorBase`)."""

import builtins
import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from minidynamo.cache.skip_rules import is_library
from minidynamo.cpython.instructions import Instruction, Program
from minidynamo.events.tracing import Location
from minidynamo.guards.sources import Known
from minidynamo.plugins import Table
from minidynamo.settings import config
from minidynamo.tracer import calls, data, exceptions, mappings, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Dict, Lazy, Object, Variable

TOO_LONG = "the trace has reached config.max_instructions, or a tenth of it without an op"

Handler = Callable[["Frame", Any], Variable | None]


class Handlers(Table[str, Handler]):
    def __missing__(self, name: str) -> Handler:
        if handler := self.find(name):
            return handler
        raise unsupported(f"the instruction {name}")


HANDLERS = Handlers("opcodes")
"""By the name of an instruction. opcodes/ has the common ones, and a plug-in adds the rest."""

LOOPS: Table[str, Callable[..., None]] = Table("loops")
"""Under "turns", what sees each jump back to a loop's header, and may break the graph there.
Under "calls", the same for each call that is inlined into a long graph."""
long_loops: weakref.WeakKeyDictionary[Program, dict[int, str]] = weakref.WeakKeyDictionary()
"""By its header, why a loop is compiled one turn at a time."""


def opcode(handler: Handler) -> Handler:
    HANDLERS[handler.__name__.upper()] = handler
    return handler


class Frame:
    def __init__(
        self, trace: Trace, program: Program, function: Variable, slots: dict[str, Variable]
    ) -> None:
        self.trace, self.program, self.function = trace, program, function
        self.slots = slots
        """The bound locals and free variables. The slot of a cell variable holds the cell."""
        self.stack: list[Variable] = []
        self.current = self.next = 0
        self.is_library = is_library(program.code.co_filename)
        self.turns: Counter[int] = Counter()

    @property
    def instruction(self) -> Instruction:
        return self.program.instructions[self.current]

    @property
    def location(self) -> Location:
        code = self.program.code
        return Location(code.co_filename, self.instruction.line, code.co_name)

    @property
    def globals_of(self) -> Variable:
        """The function whose globals these are. One made by traced code has its maker's."""
        if isinstance(self.function, Object) and self.function.source is None:
            return self.function.fields[".globals of"] or self.function
        return self.function

    def run(self) -> Variable:
        """Interpret instructions until one returns or yields a value."""
        self.trace.frames.append(self)
        try:
            while True:
                instruction = self.advance()
                try:
                    if result := HANDLERS[instruction.name](self, instruction.argument):
                        return result
                    continue
                except exceptions.Raised as raised:
                    pending = raised
                self.unwind(pending)  # Outside the `except`, or it would be `sys.exception()`.
        except Unsupported as failure:
            failure.locate(self.trace)
            raise
        finally:
            self.trace.frames.pop()

    def advance(self) -> Instruction:
        self.current, self.next = self.next, self.next + 1
        self.trace.instruction_count += 1
        if self.trace.instruction_count > self.trace.instruction_limit:
            raise Unsupported(Break.LIMIT, TOO_LONG)
        if self.trace.recorder:
            self.trace.recorder.before_instruction(self)
        return self.program.instructions[self.current]

    def callee(self, program: Program, function: Variable, slots: dict[str, Variable]) -> "Frame":
        """The frame of a function that is inlined into this one."""
        if self.trace.graph.op_count > config.max_unrolled_ops and (ask := LOOPS.find("calls")):
            ask(self.trace)
        return Frame(self.trace, program, function, slots)

    def jump(self, target: int) -> None:
        if target <= self.current:
            self.turns[target] += 1
            if self.turns[target] > config.max_loop_turns:
                raise self.loop_is_too_long(target)
            if not self.trace.options.fullgraph and (after_turn := LOOPS.find("turns")):
                after_turn(self, target)
        self.next = target

    def loop_is_too_long(self, header: int) -> BaseException:
        return Unsupported(Break.LIMIT, "a loop has more turns than config.max_loop_turns")

    def unwind(self, raised: exceptions.Raised) -> None:
        handler = self.instruction.handler
        if handler is None:
            exceptions.leave_frame(self.trace, raised.exception)
            raise raised
        del self.stack[handler.depth :]
        if handler.pushes_offset:
            self.push(Constant(0))
        self.push(raised.exception)
        self.next = handler.target

    def push(self, *values: Variable) -> None:
        self.stack += values

    def pop(self) -> Variable:
        return self.stack.pop()

    def pop_many(self, count: int) -> list[Variable]:
        start = len(self.stack) - count
        values, self.stack[start:] = self.stack[start:], []
        return values

    def peek(self, depth: int) -> Any:
        return reading.read(self.trace, self.stack[-depth])

    def apply(self, function: Any, *args: Variable) -> Variable:
        return calls.call(self.trace, Constant(function), list(args))

    def namespace(self, name: str = "__globals__") -> Dict:
        found = reading.read(self.trace, calls.part_of(self.trace, self.globals_of, name))
        if found.cls is not dict:
            raise unsupported(f"a function whose {name} is not a plain dict")
        return found

    def load_global(self, name: str) -> Variable:
        if isinstance(self.globals_of, Constant):  # A polyfill: nobody changes what it uses.
            own = self.globals_of.real.__globals__
            real = own[name] if name in own else getattr(builtins, name)
            return Lazy(real, Known(real)) if inspect.ismodule(real) else data.from_python(real)
        for namespace in ("__globals__", "__builtins__"):
            if found := mappings.lookup(self.trace, self.namespace(namespace), Constant(name)):
                return found
        raise Unsupported(Break.RAISES, f"the name {name!r} is not defined")
