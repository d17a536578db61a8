"""From a code object to a `Program` of neutral instructions."""

import inspect
import operator
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from bytecode import FreeVar, Instr, Label, TryBegin

from minidynamo.cpython.instructions import Branch, Handler, Instruction, Program, free_slot
from minidynamo.cpython.simplify import Group, groups_of
from minidynamo.cpython.version import VERSION

# Instructions that are the same in every version that has them.
UNCHANGED = frozenset(
    """BEFORE_WITH BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET BUILD_STRING BUILD_TUPLE
    CHECK_EXC_MATCH CONTAINS_OP COPY DELETE_ATTR DELETE_GLOBAL DICT_MERGE DICT_UPDATE GET_LEN
    IMPORT_FROM IMPORT_NAME IS_OP LIST_APPEND LIST_EXTEND LOAD_CONST MAP_ADD MATCH_CLASS MATCH_KEYS
    MATCH_MAPPING MATCH_SEQUENCE POP_EXCEPT POP_TOP PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE
    RETURN_GENERATOR RETURN_VALUE SET_ADD SET_UPDATE STORE_ATTR STORE_GLOBAL STORE_SUBSCR
    DELETE_SUBSCR SWAP UNPACK_EX UNPACK_SEQUENCE YIELD_VALUE GET_ITER""".split()
)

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
    for instrs, block in groups:
        line = instrs[-1].lineno or line
        handler = handler_of(block, groups, labels) if block else None
        instructions.append(Instruction(*describe(instrs, labels), line, handler, tuple(instrs)))
    return tuple(instructions)


def handler_of(block: TryBegin, groups: list[Group], labels: dict[Any, int]) -> Handler | None:
    target = labels[block.target]
    instrs, outer = groups[target]
    if name_of(instrs) in ("CLEANUP_THROW", "STOPITERATION_ERROR"):
        # Part of how generators work; 3.11 has neither.
        return handler_of(outer, groups, labels) if outer else None
    return Handler(target, block.stack_depth, block.push_lasti)


def name_of(group: list[Instr]) -> str:
    """The name of the instruction that says what a group does."""
    main: Any = group[0] if group[0].name in ("LOAD_SPECIAL", "MAKE_FUNCTION") else group[-1]
    return main.arg.name.removeprefix("INTRINSIC_") if "INTRINSIC" in main.name else main.name


def describe(group: list[Instr], labels: dict[Label, int]) -> tuple[str, Any]:
    """The neutral name and argument of a group of real instructions."""
    name, argument = name_of(group), group[-1].arg
    if name in UNCHANGED:
        return name, argument
    if name in FIXED:
        return FIXED[name]
    if isinstance(argument, Label):
        return jump(name, labels[argument])
    return DECODERS[name](name, argument, group)


def jump(name: str, target: int) -> tuple[str, Branch]:
    if name.startswith("POP_JUMP"):
        return "POP_JUMP_IF", Branch(target, JUMP_CONDITIONS[name.partition("_IF_")[2]])
    return "JUMP" if name.startswith("JUMP") else name, Branch(target)


JUMP_CONDITIONS: dict[str, Any] = {
    "TRUE": True,
    "FALSE": False,
    "NONE": "None",
    "NOT_NONE": "not None",
}

Neutral = tuple[str, Any]
Rule = Callable[[str, Any, Any], Neutral]
DECODERS: dict[str, Rule] = {}
"""For the other instructions, a function of the name, the last argument and the group."""


def decodes(names: str) -> Callable[[Rule], None]:
    return lambda rule: DECODERS.update(dict.fromkeys(names.split(), rule))


PLAIN_LOADS = ("LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE")


@decodes("""LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_CLOSURE LOAD_FAST_AND_CLEAR STORE_FAST
    DELETE_FAST MAKE_CELL LOAD_DEREF STORE_DEREF DELETE_DEREF""")
def on_a_variable(name: str, variable: Any, group: Any) -> Neutral:
    slot = variable if isinstance(variable, str) else variable.name
    neutral = "LOAD_FAST" if name in PLAIN_LOADS else name
    return neutral, free_slot(slot) if isinstance(variable, FreeVar) else slot


@decodes("LOAD_GLOBAL LOAD_ATTR LOAD_SUPER_ATTR")
def load_by_name(name: str, argument: Any, group: Any) -> Neutral:
    return name, argument if isinstance(argument, str) else argument[-1]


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


@decodes("BINARY_OP COMPARE_OP")
def binary_operator(name: str, kind: Any, group: Any) -> Neutral:
    plain = kind.name.removeprefix("INPLACE_")
    prefix, stem = "" if plain == kind.name else "i", BINARY_OPERATORS.get(plain, plain.lower())
    return "OPERATOR", (getattr(operator, f"__{prefix}{stem}__"), 2)


@decodes("CALL CALL_KW")
def call(name: str, count: int, group: Any) -> Neutral:
    return "CALL", (count, group[0].arg if group[0].name in ("KW_NAMES", "LOAD_CONST") else ())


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


@decodes("""LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_SPECIAL BUILD_SLICE CONVERT_VALUE FORMAT_VALUE
    CALL_FUNCTION_EX MAKE_FUNCTION""")
def by_number(name: str, number: int, group: Any) -> Neutral:
    """Instructions whose argument is a count, an index into one of CPython's lists, or flags."""
    match name:
        case "LOAD_SMALL_INT":
            return "LOAD_CONST", number
        case "LOAD_COMMON_CONSTANT":
            return "LOAD_CONST", COMMON_CONSTANTS[number]
        case "LOAD_SPECIAL":
            return name, SPECIAL_METHODS[group[0].arg]
        case "BUILD_SLICE":
            return "OPERATOR", (slice, number)
        case "CONVERT_VALUE":
            return "OPERATOR", (CONVERSIONS[number], 1)
        case "FORMAT_VALUE":
            return name, (CONVERSIONS[number & 3], bool(number & 4))
        case "CALL_FUNCTION_EX":
            return name, VERSION >= (3, 14) or bool(number & 1)
    flags = number if VERSION < (3, 13) else sum(part.arg for part in group[1:])
    return name, tuple(part for bit, part in FUNCTION_PARTS.items() if flags & bit)
