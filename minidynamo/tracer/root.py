"""Tracing one segment of the frame that the hook handed over (Dynamo: `InstructionTranslator`).

Only this frame can be stopped and resumed. Its instructions are counted as *steps*, and a graph
break is simply a step number at which to stop: tracing is repeatable and changes nothing, so
whatever turns out to be unsupported, the caller can trace again and stop before it.
"""

import types
import weakref
from typing import Any

import torch

from minidynamo.cpython.instructions import Instruction, Program, ResumePoint
from minidynamo.cpython.stack import call_with_room
from minidynamo.guards.sources import Argument, Function, StackSlot
from minidynamo.tracer import calls, exceptions, lifetimes, models, opcodes  # noqa: F401
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.frame import Frame, long_loops
from minidynamo.tracer.graph import GraphBuilder
from minidynamo.tracer.torch_state import TorchState
from minidynamo.tracer.trace import Options, Trace
from minidynamo.tracer.values import NULL, Lazy, Object, Variable, serial_numbers

PLAIN = (torch.Tensor, int, float, bool, str, types.NoneType)


class Stopped(BaseException):
    """The root frame has reached the step at which it was told to stop."""


class RootFrame(Frame):
    def __init__(
        self,
        program: Program,
        point: ResumePoint,
        function: types.FunctionType,
        values: tuple[Any, ...],
        options: Options,
        stop: int | None,
    ) -> None:
        trace = Trace(options)
        trace.graph, trace.torch_state = GraphBuilder(trace), TorchState(trace)
        own = Object(types.FunctionType, Function(), function)
        slots = calls.closure_of(trace, own, program.code) if program.code.co_freevars else {}
        super().__init__(trace, program, own, slots)

        inputs = map(Lazy, values, argument_sources(program, point))
        self.slots.update(zip(point.locals, inputs, strict=False))
        self.stack = [NULL if is_null else next(inputs) for is_null in point.nulls]
        self.start = self.current = self.next = point.index
        self.stop = stop
        # At a function's start, the caller still holds what it passed.
        self.must_not_drop = self.with_finalizers() if options.is_resumed else set()
        self.first_turns: dict[int, tuple[int, int]] = {}
        """For each loop, the step and the count of instructions when its second turn began."""

    def trace_segment(self) -> Variable | None:
        """Returns the function's result, or None if it stopped before the current instruction."""
        try:
            result = call_with_room(self.run)
        except Stopped:
            result = None
        except RecursionError:  # As with an object whose `__call__` is the object itself.
            raise Unsupported(Break.LIMIT, "special methods call each other without end") from None
        except exceptions.Raised as raised:
            raise self.escaped(raised.exception) from None
        finally:
            self.trace.frames.append(self)  # What is guarded from now on is blamed on this line.
        for generator in list(self.trace.generators):
            generator.abandon()
        for mode, _, _ in self.trace.torch_state.inference_modes:
            raise self.trace.outlives(mode)
        return result

    def advance(self) -> Instruction:
        """Begin the next step, unless it is the one at which to stop."""
        steps = self.trace.step_starts
        if self.must_not_drop:
            self.refuse_drop()
        is_new_turn = bool(steps) and self.next <= self.current
        steps.append(next(serial_numbers))
        self.trace.step_lines.append(self.program.instructions[self.next].line)
        if len(steps) - 1 == self.stop:
            self.current = self.next
            raise Stopped
        instruction = super().advance()
        if instruction.name in ("STORE_FAST", "DELETE_FAST"):
            self.note_drop(self.slots.get(instruction.argument))
        if is_new_turn:
            self.begin_turn()
        return instruction

    def where_to_stop(self, failure: Unsupported) -> int:
        """The step at which the next attempt must stop. Each attempt stops sooner than the last."""
        latest = len(self.trace.step_starts) - 1
        if latest == self.stop:
            latest -= 1
        assert latest >= 0, f"nowhere to break: {failure.reason}"
        return latest if failure.step is None else min(failure.step, latest)

    def escaped(self, exception: Object) -> Unsupported:
        """An exception leaves the frame: it must be raised for real, where it first was."""
        traceback = exception.fields.get("__traceback__")
        step = len(self.trace.step_starts) - 1
        if isinstance(traceback, Object) and traceback.source is None:
            step = self.trace.step_at(traceback.serial)
        failure = Unsupported(Break.RAISES, f"{exception.cls.__name__} is raised", step)
        failure.stack = (self.location,)
        return failure

    def with_finalizers(self) -> set[int]:
        handed = (*self.stack, *self.slots.values())
        return lifetimes.held_by(filter(lifetimes.may_have_finalizer, handed))

    def refuse_drop(self) -> None:
        if not self.must_not_drop <= lifetimes.held_by(self.stack, self.slots.values()):
            raise Unsupported(Break.SEQUEL, "an object whose death can be seen is dropped here")

    def note_drop(self, value: Variable | None) -> None:
        if isinstance(value, Lazy):
            is_watched = type(value.real) not in PLAIN or weakref.getweakrefcount(value.real) > 0
            self.trace.has_dropped |= is_watched

    def begin_turn(self) -> None:
        reason = long_loops.get(self.program, {}).get(self.current)
        if reason and not self.trace.options.fullgraph:
            raise Unsupported(Break.LIMIT, reason)
        start = len(self.trace.step_starts) - 1, self.trace.instruction_count
        self.first_turns.setdefault(self.current, start)

    def loop_is_too_long(self, header: int) -> BaseException:
        """Compile one turn at a time instead, unless the loop has nothing to compile."""
        step, instruction_count = self.first_turns[header]
        if self.trace.options.fullgraph:
            return super().loop_is_too_long(header)
        if self.trace.last_progress < instruction_count:
            return LeaveUncompiled(
                "a loop over single numbers has more turns than config.max_loop_turns"
            )
        failure: Any = super().loop_is_too_long(header)
        long_loops.setdefault(self.program, {})[header] = failure.reason
        failure.step = step
        failure.stack = (self.location._replace(line=self.program.instructions[header].line),)
        return failure


def argument_sources(program: Program, point: ResumePoint) -> list[Argument]:
    """The sources of the values that a segment is handed: its locals, then its stack."""
    cells = program.code.co_cellvars if point.index else ()
    named = [Argument(index, name, name in cells) for index, name in enumerate(point.locals)]
    slots = [slot for slot, is_null in enumerate(point.nulls) if not is_null]
    return named + [StackSlot(at, f"stack{slot}") for at, slot in enumerate(slots, len(named))]
