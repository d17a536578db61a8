"""The table of handlers, and what they all use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minidynamo.plugins import Table
from minidynamo.tracer import calls, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.values import Constant, Variable

if TYPE_CHECKING:
    from minidynamo.tracer.frame import Frame

Handler = Callable[["Frame", Any], Variable | None]


class Handlers(Table[str, Handler]):
    def __missing__(self, name: str) -> Handler:
        if handler := self.find(name):
            return handler
        raise unsupported(f"the instruction {name}")


HANDLERS = Handlers("opcodes")
"""By the name of an instruction. A plug-in adds generators, sets, text, `import` and `match`."""


def opcode(handler: Handler) -> Handler:
    HANDLERS[handler.__name__.upper()] = handler
    return handler


def apply(frame: Frame, function: Any, *args: Variable) -> Variable:
    return calls.call(frame.trace, Constant(function), list(args))


def peek(frame: Frame, depth: int) -> Any:
    return reading.read(frame.trace, frame.stack[-depth])
