"""Tracing one segment of the frame that the hook handed over (Dynamo: `InstructionTranslator`).

Only this frame can be stopped and resumed. Its instructions are counted as *steps*, and a graph
break is simply a step number at which to stop: tracing is repeatable and changes nothing, so
whatever turns out to be unsupported, the caller can trace again and stop before it.
"""

import gc
import types
import weakref
from typing import Any, TypeGuard

import torch

from minidynamo._runtime import MISSING
from minidynamo.cpython.instructions import Program, ResumePoint
from minidynamo.guards.sources import Argument, Function, StackSlot, lookup
from minidynamo.tracer import calls, exceptions, generators, models, stand_ins  # noqa: F401
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.graph import GraphBuilder
from minidynamo.tracer.torch_state import TorchState
from minidynamo.tracer.trace import Options, Trace
from minidynamo.tracer.values import NULL, Lazy, Object, Value, reachable, serial_numbers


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
        super().__init__(trace, program, own, calls.closure_of(trace, own, program.code))

        inputs = (
            Lazy(*each) for each in zip(values, argument_sources(program, point), strict=True)
        )
        self.slots.update(zip(point.locals, inputs, strict=False))
        self.stack = [NULL if is_null else next(inputs) for is_null in point.nulls]
        self.current = self.next = point.index
        self.stop = stop
        self.first_turns: dict[int, tuple[int, int]] = {}
        """For each loop, the step and the size of the graph when its second turn began."""

    def trace_segment(self) -> Value | None:
        """Returns the function's result, or None if it stopped before the current instruction."""
        try:
            result = self.run()
        except Stopped:
            result = None
        except RecursionError:  # As with an object whose `__call__` is the object itself.
            raise Unsupported(Break.LIMIT, "special methods call each other without end") from None
        except exceptions.Raised as raised:
            raise self.escaped(raised.exception) from None
        finally:
            self.trace.frames.append(self)  # What is guarded from now on is blamed on this line.
        generators.close_abandoned(self.trace)
        for mode, _, _ in self.trace.torch_state.inference_modes:
            raise self.trace.outlives(mode)
        return result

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
            step = self.trace.step_that_made(traceback)
        failure = Unsupported(Break.RAISES, f"{exception.cls.__name__} is raised", step)
        failure.stack = (self.location,)
        return failure

    def advance(self) -> None:
        steps = self.trace.step_starts
        is_new_turn = bool(steps) and self.next <= self.current
        steps.append(next(serial_numbers))
        self.trace.step_lines.append(self.program.instructions[self.next].line)
        if len(steps) - 1 == self.stop:
            self.current = self.next
            raise Stopped
        super().advance()
        for real in self.about_to_drop():
            self.trace.has_dropped |= not issubclass(type(real), torch.Tensor | int | float | str)
            if self.trace.options.is_resumed and has_finaliser(real):
                raise Unsupported(Break.SEQUEL, "an object with a finaliser may die here")
        if is_new_turn:
            if self.current in self.trace.options.long_loops:
                raise super().loop_is_too_long(self.current)
            self.first_turns.setdefault(self.current, (len(steps) - 1, self.trace.graph.op_count))

    def about_to_drop(self) -> list[Any]:
        """What the current instruction lets go of, among the real objects that were handed in."""
        match self.instruction.name:
            case "POP_TOP":
                dropped: Value | None = self.stack[-1]
            case "STORE_FAST" | "DELETE_FAST":
                dropped = self.slots.get(self.instruction.argument)
            case _:
                return []
        is_explicit = self.instruction.name == "DELETE_FAST"  # Worth a look into containers.
        parts = reachable(dropped) if dropped and is_explicit else [dropped]
        found = [each.real for each in parts if is_handed_in(each)]
        containers = [each for each in found if is_explicit and type(each) in (list, tuple, dict)]
        return found + gc.get_referents(*containers)[:100]

    def loop_is_too_long(self, header: int) -> BaseException:
        """Compile one turn at a time instead, unless the loop has nothing to compile."""
        step, op_count = self.first_turns[header]
        if self.trace.options.fullgraph:
            return super().loop_is_too_long(header)
        if op_count == self.trace.graph.op_count:
            return LeaveUncompiled(
                "a loop without tensors has more turns than config.max_loop_turns"
            )
        self.trace.options.long_loops.add(header)
        failure: Any = super().loop_is_too_long(header)
        failure.step = step
        failure.stack = (self.location._replace(line=self.program.instructions[header].line),)
        return failure


def is_handed_in(value: Value | None) -> TypeGuard[Lazy | Object]:
    return isinstance(value, Lazy | Object) and isinstance(value.source, Argument)


def has_finaliser(real: Any) -> bool:
    """Whether its death runs code, as a suspended generator's does."""
    if issubclass(type(real), type):
        return False
    references = (each for each in weakref.getweakrefs(real) if issubclass(type(each), weakref.ref))
    return lookup(type(real), "__del__") is not MISSING or any(x.__callback__ for x in references)


def argument_sources(program: Program, point: ResumePoint) -> list[Argument]:
    """The sources of the values that a segment is handed: its locals, then its stack."""
    cells = program.code.co_cellvars if point.index else ()
    named = [Argument(index, name, name in cells) for index, name in enumerate(point.locals)]
    slots = [slot for slot, is_null in enumerate(point.nulls) if not is_null]
    return named + [StackSlot(at, f"stack{slot}") for at, slot in enumerate(slots, len(named))]
