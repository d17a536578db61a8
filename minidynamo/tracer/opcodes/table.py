"""The table of handlers, and what they all use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minidynamo.tracer import calls, reading
from minidynamo.tracer.values import Constant, Variable

if TYPE_CHECKING:
    from minidynamo.tracer.frame import Frame


HANDLERS: dict[str, Callable[[Frame, Any], Variable | None]] = {}


def opcode(
    handler: Callable[[Frame, Any], Variable | None],
) -> Callable[[Frame, Any], Variable | None]:
    HANDLERS[handler.__name__.upper()] = handler
    return handler


def apply(frame: Frame, function: Any, *args: Variable) -> Variable:
    return calls.call(frame.trace, Constant(function), list(args))


def peek(frame: Frame, depth: int) -> Any:
    return reading.read(frame.trace, frame.stack[-depth])
