"""From a code object to a `Program` of neutral instructions."""

import inspect
import operator
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from bytecode import CellVar, FreeVar, Label, TryBegin

from minidynamo.cpython.instructions import Branch, Handler, Instruction, Native, Program, free_slot
from minidynamo.cpython.simplify import Group, groups_of
from minidynamo.cpython.version import VERSION

# Instructions that only call a function on the top of the stack, and how many values they take.
OPERATORS: dict[str, tuple[Callable[..., Any], int]] = {
    "UNARY_POSITIVE": (operator.pos, 1),
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "UNARY_NOT": (operator.not_, 1),
    "TO_BOOL": (operator.truth, 1),
    "GET_YIELD_FROM_ITER": (iter, 1),
    "LIST_TO_TUPLE": (tuple, 1),
    "BINARY_SUBSCR": (operator.getitem, 2),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
}

# Instructions that always run natively, and what they belong to.
NEVER_TRACED = {
    name: purpose
    for purpose, names in {
        "async code": """ASYNC_GEN_WRAP BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT
            GET_AWAITABLE""",
        "`except*`": "CHECK_EG_MATCH PREP_RERAISE_STAR",
        "a class statement": """LOAD_BUILD_CLASS LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF
            LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS""",
        "module-level code": """DELETE_NAME IMPORT_STAR LOAD_NAME PRINT_EXPR SETUP_ANNOTATIONS
            STORE_NAME""",
        "a template string": "BUILD_INTERPOLATION BUILD_TEMPLATE",
        "type parameters": """TYPEVAR PARAMSPEC TYPEVARTUPLE SUBSCRIPT_GENERIC TYPEALIAS
            TYPEVAR_WITH_BOUND TYPEVAR_WITH_CONSTRAINTS SET_FUNCTION_TYPE_PARAMS
            SET_TYPEPARAM_DEFAULT""",
        "the interpreter's own bookkeeping": """CACHE CLEANUP_THROW ENTER_EXECUTOR EXIT_INIT_CHECK
            EXTENDED_ARG INTERPRETER_EXIT RESERVED STOPITERATION_ERROR PRINT 1_INVALID 2_INVALID""",
    }.items()
    for name in names.split()
}

# Instructions that mean the same whatever their argument is.
FIXED: dict[str, tuple[str, Any]] = {
    **{name: ("OPERATOR", call) for name, call in OPERATORS.items()},
    **{name: ("NATIVE", purpose) for name, purpose in NEVER_TRACED.items()},
    "POP_ITER": ("POP_TOP", None),
    "LOAD_ASSERTION_ERROR": ("LOAD_CONST", AssertionError),
    "WITH_EXCEPT_START": ("WITH_EXCEPT_START", 5 if VERSION >= (3, 14) else 4),
}

# Instructions that are only a quicker or a safer form of another.
RENAMED = dict.fromkeys(("LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "LOAD_FAST")
RENAMED["LOAD_SMALL_INT"] = "LOAD_CONST"
LOADS_BY_NAME = frozenset({"LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR"})

# The names in the module `operator`, where they are not just CPython's in lower case.
BINARY_OPERATORS = {
    "FLOOR_DIVIDE": "floordiv",
    "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul",
    "REMAINDER": "mod",
    "POWER": "pow",
    "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv",
    "SUBSCR": "getitem",
}
JUMP_CONDITIONS: Any = {"TRUE": True, "FALSE": False, "NONE": "None", "NOT_NONE": "not None"}
CONVERSIONS = (None, str, repr, ascii)
COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
FUNCTION_PARTS = {  # By flag, in the order in which they are pushed.
    1: "__defaults__",
    2: "__kwdefaults__",
    4: "__annotations__",
    16: "__annotate__",
    8: "__closure__",
}

_programs: dict[int, tuple[weakref.ref[CodeType], Program]] = {}


def decode(code: CodeType) -> Program:
    # Keyed on identity, because code objects from different files can compare equal.
    key = id(code)
    if key not in _programs:
        forget = weakref.ref(code, lambda _, programs=_programs: programs.pop(key, None))  # type: ignore[misc]
        _programs[key] = forget, Program(code.replace(), instructions_of(code), parameters_of(code))
    return _programs[key][1]


def parameters_of(code: CodeType) -> tuple[str, ...]:
    stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def instructions_of(code: CodeType) -> tuple[Instruction, ...]:
    groups, labels = groups_of(code)
    instructions, line = [], code.co_firstlineno
    for group, block in groups:
        line = group[-1].location.lineno or line
        name, argument = describe(group, labels)
        handler = handler_of(block, groups, labels) if block else None
        instructions.append(Instruction(name, argument, line, handler, tuple(group)))
    return tuple(instructions)


def handler_of(block: TryBegin, groups: list[Group], labels: dict[Any, int]) -> Handler | None:
    target = labels[block.target]
    group, outer = groups[target]
    if name_of(group) in ("CLEANUP_THROW", "STOPITERATION_ERROR"):
        # Part of how generators work; 3.11 has neither.
        return handler_of(outer, groups, labels) if outer else None
    return Handler(target, block.stack_depth, block.push_lasti)


def name_of(group: list[Native]) -> str:
    """The name of the instruction that says what a group does."""
    main = group[0] if group[0].name in ("LOAD_SPECIAL", "MAKE_FUNCTION") else group[-1]
    return main.argument.name.removeprefix("INTRINSIC_") if "INTRINSIC" in main.name else main.name


def describe(group: list[Native], labels: dict[Label, int]) -> tuple[str, Any]:
    """The neutral name and argument of a group. Most are the same in every version of CPython."""
    name, argument = name_of(group), group[-1].argument
    if name in FIXED:
        return FIXED[name]
    if name in DECODERS:
        return DECODERS[name](argument, group)
    if type(argument) is Label:
        return jump(name, labels[argument])
    if type(argument) in (CellVar, FreeVar):
        argument = free_slot(argument.name) if type(argument) is FreeVar else argument.name
    elif name in LOADS_BY_NAME and type(argument) is tuple:  # Flags come before the name.
        argument = argument[-1]
    return RENAMED.get(name, name), argument


def jump(name: str, target: int) -> tuple[str, Branch]:
    if name.startswith("POP_JUMP"):
        return "POP_JUMP_IF", Branch(target, JUMP_CONDITIONS[name.partition("_IF_")[2]])
    return "JUMP" if name.startswith("JUMP") else name, Branch(target)


def binary_operator(kind: Any, group: list[Native]) -> tuple[str, Any]:
    plain = kind.name.removeprefix("INPLACE_")
    prefix, stem = "" if plain == kind.name else "i", BINARY_OPERATORS.get(plain, plain.lower())
    return "OPERATOR", (getattr(operator, f"__{prefix}{stem}__"), 2)


def call(count: int, group: list[Native]) -> tuple[str, Any]:
    return "CALL", (count, group[0].argument if group[0].name in ("KW_NAMES", "LOAD_CONST") else ())


def make_function(flags: int, group: list[Native]) -> tuple[str, Any]:
    flags = flags if VERSION < (3, 13) else sum(part.argument for part in group[1:])
    return "MAKE_FUNCTION", tuple(part for bit, part in FUNCTION_PARTS.items() if flags & bit)


DECODERS: dict[str, Callable[[Any, list[Native]], tuple[str, Any]]] = {
    "BINARY_OP": binary_operator,
    "COMPARE_OP": binary_operator,
    "CALL": call,
    "CALL_KW": call,
    "MAKE_FUNCTION": make_function,
    "CALL_FUNCTION_EX": lambda flag, _: ("CALL_FUNCTION_EX", VERSION >= (3, 14) or flag == 1),
    "LOAD_COMMON_CONSTANT": lambda index, _: ("LOAD_CONST", COMMON_CONSTANTS[index]),
    "LOAD_SPECIAL": lambda _, group: ("LOAD_SPECIAL", SPECIAL_METHODS[group[0].argument]),
    "BUILD_SLICE": lambda count, _: ("OPERATOR", (slice, count)),
    "CONVERT_VALUE": lambda index, _: ("OPERATOR", (CONVERSIONS[index], 1)),
    "FORMAT_VALUE": lambda flags, _: ("FORMAT_VALUE", (CONVERSIONS[flags & 3], bool(flags & 4))),
}
"""Where the argument is flags or an index of CPython's: a function of it and of the group."""
