"""Regroup real bytecode, so that each group means the same in every version of CPython.

Instructions that do two things are split (LOAD_FAST_LOAD_FAST, LOAD_METHOD), those that only
work together are joined (KW_NAMES, PRECALL, CALL), and those that do nothing are dropped. The
result is still real bytecode, with the last instruction of each group saying what it does.
"""

from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, NamedTuple

from bytecode import Bytecode, Instr, Label, TryBegin, TryEnd
from bytecode.instr import BinaryOp, Compare

from minidynamo.cpython.version import VERSION

# Resume functions have a prologue of their own, and FOR_ITER and SEND clean up after themselves.
DROPPED = {"NOP", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS", "END_FOR", "END_SEND"}
DROPS_THE_NEXT = {"END_FOR"} if VERSION >= (3, 13) else set()  # That pops the loop's iterator.
PREFIXES = {"KW_NAMES", "PRECALL"}
TAKE_A_BOOL = {"POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "UNARY_NOT"}


class Group(NamedTuple):
    instrs: list[Instr]
    block: TryBegin | None
    """The `try` block that it is in."""


def groups_of(code: CodeType) -> tuple[list[Group], dict[Label, int]]:
    """The groups, and the index of the one at each label."""
    groups: list[Group] = []
    labels, block, previous = {}, None, ""
    for item in Bytecode.from_code(code, conserve_exception_block_stackdepth=True):
        if isinstance(item, Label):
            labels[item] = len(groups)
        elif isinstance(item, TryBegin | TryEnd):
            block = item if isinstance(item, TryBegin) else None
        elif isinstance(item, Instr):
            for instr in () if previous in DROPS_THE_NEXT else split(item):
                if groups and belongs_to(groups[-1].instrs, instr):
                    groups[-1].instrs.append(instr)
                else:
                    groups.append(Group([instr], block))
            previous = item.name
    return groups, labels


def belongs_to(group: list[Instr], instr: Instr) -> bool:
    return (
        group[-1].name in PREFIXES
        or instr.name in ("CALL_KW", "SET_FUNCTION_ATTRIBUTE")
        or (group[-1].name == "TO_BOOL" and instr.name in TAKE_A_BOOL)
        or (group[0].name == "LOAD_SPECIAL" and group[-1].name != "CALL")
    )


def split(instr: Instr) -> list[Instr]:
    if rule := SPLITS.get(instr.name):
        return [Instr(*part, location=instr.location) for part in rule(instr.name, instr.arg)]
    return [] if instr.name in DROPPED else [instr]


Parts = list[tuple[Any, ...]]
"""Instructions, each as its name and perhaps an argument."""
Rule = Callable[[str, Any], Parts]
SPLITS: dict[str, Rule] = {}


def splits(*names: str) -> Callable[[Rule], None]:
    return lambda rule: SPLITS.update(dict.fromkeys(names, rule))


# A method is loaded bound, so the slot beside a callable is NULL whatever the object is.
ADD_NULL: Parts = [("PUSH_NULL",)] if VERSION >= (3, 13) else [("PUSH_NULL",), ("SWAP", 2)]


@splits("LOAD_METHOD")
def load_method(name: str, attribute: str) -> Parts:
    return [("LOAD_ATTR", attribute), *ADD_NULL]


@splits("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR")
def load_for_a_call(name: str, argument: Any) -> Parts:
    """The first flag of the argument says that what is loaded will be called."""
    if isinstance(argument, str) or not argument[0]:
        return [(name, argument)]
    load = (name, (False, *argument[1:]))
    is_null_first = name == "LOAD_GLOBAL" and VERSION < (3, 13)
    return [("PUSH_NULL",), load] if is_null_first else [load, *ADD_NULL]


@splits("LOAD_SPECIAL")
def load_special(name: str, method: Any) -> Parts:
    return [(name, method), ("LOAD_CONST", bind), ("SWAP", 3), ("CALL", 1), *ADD_NULL]


def bind(*found: Any) -> Any:
    """Make one callable of what LOAD_SPECIAL pushes: `self` (unless NULL) and the method."""
    return MethodType(found[1], found[0]) if len(found) == 2 else found[0]


@splits("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW")
def load_two(name: str, variables: Any) -> Parts:
    return [("LOAD_FAST", each) for each in variables]


@splits("STORE_FAST_LOAD_FAST", "STORE_FAST_STORE_FAST")
def store_and_more(name: str, variables: Any) -> Parts:
    return [("STORE_FAST", variables[0]), (name.removeprefix("STORE_FAST_"), variables[1])]


@splits("RETURN_CONST")
def return_const(name: str, constant: Any) -> Parts:
    return [("LOAD_CONST", constant), ("RETURN_VALUE",)]


@splits("BINARY_SLICE", "STORE_SLICE")
def use_a_slice(name: str, argument: Any) -> Parts:
    if name == "BINARY_SLICE" and VERSION >= (3, 14):
        return [("BUILD_SLICE", 2), ("BINARY_OP", BinaryOp["SUBSCR"])]
    return [("BUILD_SLICE", 2), (name.replace("SLICE", "SUBSCR"),)]


@splits("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def jump_or_pop(name: str, label: Label) -> Parts:
    return [("COPY", 1), (f"POP_JUMP_FORWARD_IF_{name.split('_')[2]}", label), ("POP_TOP",)]


@splits("RERAISE")
def reraise(name: str, argument: int) -> Parts:
    """Any other argument rewinds the frame to an offset, which a hand-off cannot carry."""
    return [(name, 0)]


@splits("COMPARE_OP")
def compare(name: str, comparison: Any) -> Parts:
    plain = Compare[comparison.name.removesuffix("_CAST")]
    return [(name, plain)] if plain is comparison else [(name, plain), ("TO_BOOL",)]
