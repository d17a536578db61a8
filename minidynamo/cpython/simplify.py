"""Regroup real bytecode, so that each group means the same in every version of CPython.

Instructions that do two things are split (LOAD_FAST_LOAD_FAST, LOAD_METHOD), those that only
work together are joined (KW_NAMES, PRECALL, CALL), and those that do nothing are dropped. The
result is still real bytecode, with the last instruction of each group saying what it does.
"""

from collections.abc import Callable
from functools import partial
from types import CodeType, MethodType
from typing import Any

from bytecode import Bytecode, Instr, Label, TryBegin
from bytecode.instr import BinaryOp, Compare

from minidynamo.cpython.instructions import Native
from minidynamo.cpython.version import VERSION

# Resume functions have a prologue of their own, and FOR_ITER and SEND clean up after themselves.
DROPPED = {"NOP", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS", "END_FOR", "END_SEND"}
DROPS_THE_NEXT = {"END_FOR"} if VERSION >= (3, 13) else set()  # That pops the loop's iterator.
PREFIXES = {"KW_NAMES", "PRECALL"}
TAKE_A_BOOL = {"POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "UNARY_NOT"}

# A method is loaded bound, so the slot beside a callable is NULL whatever the object is.
ADD_NULL: list[Any] = [("PUSH_NULL",)] if VERSION >= (3, 13) else [("PUSH_NULL",), ("SWAP", 2)]
SUBSCRIPT = ("BINARY_OP", BinaryOp["SUBSCR"]) if VERSION >= (3, 14) else ("BINARY_SUBSCR",)

Group = tuple[list[Native], TryBegin | None]
"""Instructions, and the `try` block that they are in."""


def groups_of(code: CodeType) -> tuple[list[Group], dict[Label, int]]:
    """The groups, and the index of the one at each label."""
    groups: list[Group] = []
    labels, block, previous = {}, None, ""
    for item in Bytecode.from_code(code, conserve_exception_block_stackdepth=True):
        if isinstance(item, Instr):
            for native in () if previous in DROPS_THE_NEXT else split(item):
                if groups and belongs_to(groups[-1][0], native):
                    groups[-1][0].append(native)
                else:
                    groups.append(([native], block))
            previous = item.name
        elif isinstance(item, Label):
            labels[item] = len(groups)
        else:  # A `try` block begins or ends.
            block = item if isinstance(item, TryBegin) else None
    return groups, labels


def belongs_to(group: list[Native], native: Native) -> bool:
    return (
        group[-1].name in PREFIXES
        or native.name in ("CALL_KW", "SET_FUNCTION_ATTRIBUTE")
        or (group[-1].name == "TO_BOOL" and native.name in TAKE_A_BOOL)
        or (group[0].name == "LOAD_SPECIAL" and group[-1].name != "CALL")
    )


def split(instr: Instr) -> list[Native]:
    name, argument, location = instr.name, instr.arg, instr.location
    if rule := SPLITS.get(name):
        return [Native(*part, location=location) for part in rule(argument)]  # type: ignore[misc]
    return [] if name in DROPPED else [Native(name, argument, location)]


def load(name: str, argument: Any) -> list[Any]:
    """The first flag of the argument says that what is loaded will be called."""
    if isinstance(argument, str) or not argument[0]:
        return [(name, argument)]
    plain = (name, (False, *argument[1:]))
    is_null_first = name == "LOAD_GLOBAL" and VERSION < (3, 13)
    return [("PUSH_NULL",), plain] if is_null_first else [plain, *ADD_NULL]


def load_special(method: Any) -> list[Any]:
    return [("LOAD_SPECIAL", method), ("LOAD_CONST", bind), ("SWAP", 3), ("CALL", 1), *ADD_NULL]


def bind(*found: Any) -> Any:
    """Make one callable of what LOAD_SPECIAL pushes: `self` (unless NULL) and the method."""
    return MethodType(found[1], found[0]) if len(found) == 2 else found[0]


def jump_or_pop(when: str, label: Label) -> list[Any]:
    return [("COPY", 1), (f"POP_JUMP_FORWARD_IF_{when}", label), ("POP_TOP",)]


def compare(comparison: Any) -> list[Any]:
    plain = Compare[comparison.name.removesuffix("_CAST")]
    return [("COMPARE_OP", plain)] if plain is comparison else [("COMPARE_OP", plain), ("TO_BOOL",)]


SPLITS: dict[str, Callable[[Any], list[Any]]] = {
    "LOAD_GLOBAL": partial(load, "LOAD_GLOBAL"),
    "LOAD_ATTR": partial(load, "LOAD_ATTR"),
    "LOAD_SUPER_ATTR": partial(load, "LOAD_SUPER_ATTR"),
    "LOAD_METHOD": lambda name: [("LOAD_ATTR", name), *ADD_NULL],
    "LOAD_SPECIAL": load_special,
    "LOAD_FAST_LOAD_FAST": lambda names: [("LOAD_FAST", each) for each in names],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": lambda names: [("LOAD_FAST", each) for each in names],
    "STORE_FAST_STORE_FAST": lambda names: [("STORE_FAST", each) for each in names],
    "STORE_FAST_LOAD_FAST": lambda names: [("STORE_FAST", names[0]), ("LOAD_FAST", names[1])],
    "RETURN_CONST": lambda constant: [("LOAD_CONST", constant), ("RETURN_VALUE",)],
    "BINARY_SLICE": lambda _: [("BUILD_SLICE", 2), SUBSCRIPT],
    "STORE_SLICE": lambda _: [("BUILD_SLICE", 2), ("STORE_SUBSCR",)],
    "JUMP_IF_TRUE_OR_POP": partial(jump_or_pop, "TRUE"),
    "JUMP_IF_FALSE_OR_POP": partial(jump_or_pop, "FALSE"),
    "COMPARE_OP": compare,
    # Any other argument rewinds the frame to an offset, which a hand-off cannot carry.
    "RERAISE": lambda _: [("RERAISE", 0)],
}
"""From an instruction's argument to those that replace it, each a name and perhaps an argument."""
