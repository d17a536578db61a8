"""Generators: a traced frame that stops at each `yield`, and is run on by whoever iterates it."""

import types
from typing import NoReturn

from minidynamo.cpython.instructions import Branch
from minidynamo.polyfills.raising import instantiate
from minidynamo.tracer import calls, data, exceptions, iteration, objects, reading
from minidynamo.tracer.breaks import Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Iterator, Object, Variable, new_tuple, serial_numbers


class Generator(Iterator):
    def __init__(self, suspended: Frame) -> None:
        super().__init__(types.GeneratorType, self)  # type: ignore[arg-type]
        self.frame = suspended
        self.has_started = self.is_finished = False
        self.returned: Variable = NONE
        self.handled: Variable = NONE
        suspended.trace.generators[self] = None

    def __next__(self) -> Variable:
        if (item := self.resume(NONE)) is None:
            raise StopIteration
        return item

    @property
    def has_cleanup(self) -> bool:
        """Whether dropping it now would run a `finally` or an `__exit__`."""
        return self.has_started and not self.is_finished and bool(self.frame.instruction.handler)

    @property
    def is_delegating(self) -> bool:
        return self.frame.program.instructions[self.frame.current - 1].name == "SEND"

    def resume(self, sent: Variable, thrown: Object | None = None) -> Variable | None:
        """Run to the next `yield` and return its value, or None if the generator returns."""
        trace = self.frame.trace
        if self.frame in trace.frames:
            raise unsupported("resuming a generator that is running")
        if self.is_finished:
            self.returned = NONE
            return None
        if not self.has_started and sent is not NONE:
            raise unsupported("sending a value to a generator that has not started")

        self.has_started = self.is_finished = True
        self.frame.push(sent)
        trace.handled.append(self.handled)
        try:
            if thrown:
                self.frame.unwind(exceptions.throw(trace, thrown))
            result = self.frame.run()
        except exceptions.Raised as raised:
            if raised.matches(StopIteration):
                raise unsupported("a StopIteration that leaves a generator") from None
            raise
        finally:
            self.handled = trace.handled.pop()
        if self.frame.instruction.name == "YIELD_VALUE":
            self.is_finished = False
            return result
        self.returned = result
        return None

    def close(self) -> None:
        if self.has_started and not self.is_finished:
            if self.is_delegating and isinstance(inner := self.frame.stack[-1], Generator):
                inner.close()
            if self.has_cleanup:
                leaving = exceptions.new_exception(GeneratorExit, GeneratorExit, new_tuple(()))
                with exceptions.suppress(GeneratorExit):
                    if self.resume(NONE, leaving) or self.returned is not NONE:
                        raise unsupported("a generator that yields or returns a value when closed")
        self.is_finished = True

    def abandon(self) -> None:
        """CPython closes a generator when it is dropped, at a moment that the tracer does not know.

        The moment does not matter if closing has no effect. Otherwise the generator has to be real.
        """
        if not self.has_cleanup:
            return
        trace = self.frame.trace
        before = trace.graph.op_count, trace.torch_state.current()
        trace.read_only_before = next(serial_numbers)
        try:
            self.close()
            is_harmless = (trace.graph.op_count, trace.torch_state.current()) == before
        except (Unsupported, exceptions.Raised):
            is_harmless = False
        if not is_harmless:
            raise trace.outlives(self)
        trace.read_only_before = 0


# Instructions


@opcode
def return_generator(frame: Frame, _: None) -> Variable:
    """--"""
    return Generator(frame)


@opcode
def yield_value(frame: Frame, _: None) -> Variable:
    """value -- what is sent back"""
    return frame.pop()


@opcode
def send(frame: Frame, branch: Branch) -> None:
    """iterator, sent -- iterator, item. At the end: iterator, sent -- returned, and jump."""
    sent, inner = frame.pop(), frame.peek(1)
    if isinstance(inner, Generator):
        item = inner.resume(sent)
    elif sent is NONE and inner.source is None and objects.is_immutable(inner.cls):
        item = iteration.next_item(frame.trace, inner)
    else:
        raise unsupported(f"`yield from` a {inner.cls.__name__}")
    if item:
        frame.push(item)
    else:
        frame.stack[-1] = getattr(inner, "returned", NONE)
        frame.jump(branch.target)


# Methods


@model(*methods(types.GeneratorType, "send __next__"))
def resume(trace: Trace, generator: Generator, sent: Variable = NONE, /) -> Variable:
    item = generator.resume(NONE if reading.is_none(trace, sent) else sent)
    return item or stop_iteration(trace, generator)


@model(types.GeneratorType.throw)
def throw(trace: Trace, generator: Generator, thrown: Variable, *legacy: Variable) -> Variable:
    if legacy and reading.type_of(trace, legacy[0]) is not data.to_python(trace, thrown):
        raise unsupported("throw() with a class and separate arguments")
    if generator.is_finished or (generator.has_started and generator.is_delegating):
        raise unsupported("throw() into a generator that has finished, or is in `yield from`,")
    exception = instantiate(trace, legacy[0] if legacy else thrown)
    return generator.resume(NONE, exception) or stop_iteration(trace, generator)


@model(types.GeneratorType.close)
def close(trace: Trace, generator: Generator, /) -> None:
    generator.close()


@model(next)
def next_(trace: Trace, iterator: Variable, default: Variable | None = None, /) -> Variable:
    iterator = reading.read(trace, iterator)
    if default is None and not isinstance(iterator, Iterator):
        iteration.refuse_outside_iterator(iterator)
        return calls.call_special(trace, iterator, "__next__")
    return iteration.next_item(trace, iterator) or default or stop_iteration(trace, iterator)


def stop_iteration(trace: Trace, iterator: Variable) -> NoReturn:
    returned = getattr(iterator, "returned", NONE)
    args = () if reading.is_none(trace, returned) else (returned,)
    raise exceptions.error(trace, StopIteration, *args)
