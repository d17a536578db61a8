"""Regroup real bytecode, so that each group means the same in every version of CPython.

Instructions that do two things are split (LOAD_FAST_LOAD_FAST, LOAD_METHOD), those that only
work together are joined (KW_NAMES, PRECALL, CALL), and those that do nothing are dropped. The
result is still real bytecode, with the last instruction of each group saying what it does.
"""

from collections.abc import Iterator
from types import MethodType
from typing import Any

from bytecode import UNSET
from bytecode.instr import BinaryOp, Compare

from minidynamo.cpython.instructions import Real
from minidynamo.cpython.version import VERSION

Group = list[Real]

# Resume functions have a prologue of their own, and FOR_ITER and SEND clean up after themselves.
DROPPED = {"NOP", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS", "END_FOR", "END_SEND"}
PREFIXES = {"KW_NAMES", "PRECALL"}
TAKE_A_BOOL = {"POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "UNARY_NOT"}

# From 3.12 on, a plain LOAD_FAST of an unbound local crashes the interpreter.
LOAD_LOCAL = "LOAD_FAST_CHECK" if VERSION >= (3, 12) else "LOAD_FAST"


def bind(*found: Any) -> Any:
    """Make one callable of what LOAD_SPECIAL pushes: `self` (unless NULL) and the method."""
    return MethodType(found[1], found[0]) if len(found) == 2 else found[0]


def split(instr: Real) -> Iterator[Group]:
    """The groups that one real instruction becomes."""

    def make(name: str, argument: Any = UNSET) -> Real:
        return Real(name, argument, instr.position)

    def callable_and_null(load: Group) -> Iterator[Group]:
        # A method is loaded bound, so the slot beside a callable is NULL whatever the object is.
        yield from (load, [make("PUSH_NULL")])
        if VERSION < (3, 13):
            yield [make("SWAP", 2)]

    argument: Any = instr.arg
    match instr.name, argument:
        case "LOAD_METHOD", name:
            yield from callable_and_null([make("LOAD_ATTR", name)])
        case "LOAD_GLOBAL", (True, name) if VERSION < (3, 13):
            yield from ([make("PUSH_NULL")], [make("LOAD_GLOBAL", (False, name))])
        case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_SUPER_ATTR", (True, *rest):
            yield from callable_and_null([make(instr.name, (False, *rest))])
        case "LOAD_SPECIAL", _:
            load = [instr, make("LOAD_CONST", bind), make("SWAP", 3), make("CALL", 1)]
            yield from callable_and_null(load)
        case "LOAD_FAST" | "LOAD_FAST_BORROW", name:
            yield [make(LOAD_LOCAL, name)]
        case "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW", (first, second):
            yield from ([make(LOAD_LOCAL, first)], [make(LOAD_LOCAL, second)])
        case "STORE_FAST_LOAD_FAST", (first, second):
            yield from ([make("STORE_FAST", first)], [make(LOAD_LOCAL, second)])
        case "STORE_FAST_STORE_FAST", (first, second):
            yield from ([make("STORE_FAST", first)], [make("STORE_FAST", second)])
        case "RETURN_CONST", constant:
            yield from ([make("LOAD_CONST", constant)], [make("RETURN_VALUE")])
        case "BINARY_SLICE", _:
            yield [make("BUILD_SLICE", 2)]
            yield [
                make("BINARY_OP", BinaryOp["SUBSCR"])
                if VERSION >= (3, 14)
                else make("BINARY_SUBSCR")
            ]
        case "STORE_SLICE", _:
            yield from ([make("BUILD_SLICE", 2)], [make("STORE_SUBSCR")])
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP", label:
            jump = f"POP_JUMP_FORWARD_IF_{instr.name.split('_')[2]}"
            yield from ([make("COPY", 1)], [make(jump, label)], [make("POP_TOP")])
        case "COMPARE_OP", comparison if comparison.name.endswith("_CAST"):
            plain = Compare[comparison.name.removesuffix("_CAST")]
            yield from ([make("COMPARE_OP", plain)], [make("TO_BOOL")])
        case "RERAISE", _:
            # Any other argument rewinds the frame to an offset, which a hand-off cannot carry.
            yield [make("RERAISE", 0)]
        case name, _ if name not in DROPPED:
            yield [instr]


def belong_together(first: Group, second: Group) -> bool:
    last, following = first[-1].name, second[0].name
    return (
        last in PREFIXES
        or following in ("CALL_KW", "SET_FUNCTION_ATTRIBUTE")
        or (last == "TO_BOOL" and following in TAKE_A_BOOL)
    )


def is_loop_cleanup(previous: Real | None) -> bool:
    """Whether the instruction after `previous` pops the iterator of a finished loop."""
    return VERSION >= (3, 13) and previous is not None and previous.name == "END_FOR"
