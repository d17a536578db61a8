"""The neutral instruction set.

Between two neutral instructions the stack is exactly CPython's own, NULLs included. That is why
a graph break can stop before any of them and let the real interpreter carry on.
"""

from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from bytecode import UNSET, Instr


class Handler(NamedTuple):
    """Where an exception goes: cut the stack to `depth`, push it, and jump to `target`."""

    target: int
    depth: int
    pushes_offset: bool  # CPython's `lasti`, pushed below the exception


class Native(NamedTuple):
    """One of this Python's own instructions. It is quicker to make and to read than an `Instr`."""

    name: str
    argument: Any = UNSET
    location: Any = None

    def encoded(self) -> Instr:
        return Instr(self.name, self.argument, location=self.location)


class Instruction(NamedTuple):
    name: str
    argument: Any
    """A `Branch` for a jump. The handlers in minidynamo/tracer/opcodes/ explain the others."""
    line: int
    handler: Handler | None
    native: tuple[Native, ...]
    """What does the same in this Python."""


JUMPS = frozenset({"JUMP", "POP_JUMP_IF", "FOR_ITER", "SEND"})
NEVER_FALL_THROUGH = frozenset({"JUMP", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE"})


@dataclass(frozen=True)
class Branch:
    """The argument of every jump. `when` is True, False, "None" or "not None" for POP_JUMP_IF."""

    target: int
    when: bool | str | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """A decoded code object."""

    code: CodeType
    """A copy. Caches hang on the original and refer to its program, so they would keep it alive."""
    instructions: tuple[Instruction, ...]
    parameters: tuple[str, ...]

    def successors(self, index: int) -> list[int]:
        """Where control may go from an instruction that does not raise."""
        instruction = self.instructions[index]
        following = [] if instruction.name in NEVER_FALL_THROUGH else [index + 1]
        return [*following, instruction.argument.target] if instruction.name in JUMPS else following


@dataclass(frozen=True)
class ResumePoint:
    """A place to carry on from, and the layout of the values that are handed to it."""

    index: int
    locals: tuple[str, ...]
    """The locals that are bound. A local that is a cell is handed over as the cell itself."""
    nulls: tuple[bool, ...] = ()
    """One item for each slot of the stack: whether it is NULL, and so is not handed over."""


def free_slot(name: str) -> str:
    """The slot of a free variable. An inlined comprehension may have a local of the same name."""
    return f"{name} (free)"
