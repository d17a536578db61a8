"""Generators: a traced frame that stops at each `yield`, and is run on by whoever iterates it."""

import types

from minidynamo.tracer import exceptions, frame
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.values import NONE, Iterator, Object, Value


class Generator(Iterator):
    def __init__(self, suspended: "frame.Frame") -> None:
        super().__init__(types.GeneratorType, self)  # type: ignore[arg-type]
        self.frame = suspended
        self.has_started = self.is_finished = self.has_failed = False
        self.returned: Value = NONE
        self.handled: Value = NONE
        suspended.trace.generators.append(self)

    def __next__(self) -> Value:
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

    def resume(self, sent: Value, thrown: Object | None = None) -> Value | None:
        """Run to the next `yield` and return its value, or None if the generator returns."""
        trace = self.frame.trace
        if self.frame in trace.frames:
            raise unsupported("resuming a generator that is running")
        if self.has_failed and self.cls is not types.GeneratorType:
            raise unsupported(f"using a {self.cls.__name__} again after it has raised")
        if self.is_finished:
            self.returned = NONE
            return None
        if not self.has_started and sent is not NONE:
            raise unsupported("sending a value to a generator that has not started")

        self.has_started = self.is_finished = True
        self.frame.push(sent)
        trace.handled.append(self.handled)
        try:
            result = self.frame.run(thrown)
        except exceptions.Raised as raised:
            self.has_failed = True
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
