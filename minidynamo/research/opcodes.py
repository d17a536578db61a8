"""Handlers of the user's own for the tracer's instructions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from minidynamo.codegen.values import Unsupported
from minidynamo.errors import blaming
from minidynamo.plugins import NAMES, load
from minidynamo.tracer import breaks
from minidynamo.tracer.frame import HANDLERS, Frame

Function = TypeVar("Function", bound=Callable[..., Any])


def opcodes() -> dict[str, Callable[[Frame, Any], Any]]:
    """The handler of each instruction, by name. Its docstring gives its effect on the stack."""
    load(HANDLERS.name)
    return dict(HANDLERS)


def opcode(name: str) -> Callable[[Function], Function]:
    """Register `handler(frame, argument)` as what the tracer does at an instruction."""
    if name not in opcodes():
        raise ValueError(f"unknown instruction {name!r}; they are {', '.join(sorted(opcodes()))}")

    def decorate(handler: Function) -> Function:
        @functools.wraps(handler)
        def blamed(frame: Frame, argument: Any) -> Any:
            try:
                with blaming("the handler", handler, but=(RecursionError, Unsupported)):
                    return handler(frame, argument)
            except Unsupported as unsupported:
                raise breaks.Unsupported(breaks.Break.PYTHON, str(unsupported)) from None

        HANDLERS[name] = blamed
        return handler

    return decorate


NAMES.update(opcode=opcode, opcodes=opcodes)
