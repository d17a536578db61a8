"""From a code object to a `Program` of neutral instructions."""

import inspect
import operator
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from bytecode import FreeVar

from minidynamo.cpython import simplify
from minidynamo.cpython.disassemble import disassemble
from minidynamo.cpython.instructions import Branch, Handler, Instruction, Program, Real, free_slot
from minidynamo.cpython.simplify import Group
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

ON_A_VARIABLE = {
    "LOAD_FAST": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_FAST_AND_CLEAR": "LOAD_FAST_AND_CLEAR",
    "STORE_FAST": "STORE_FAST",
    "DELETE_FAST": "DELETE_FAST",
    "MAKE_CELL": "MAKE_CELL",
    "LOAD_DEREF": "LOAD_DEREF",
    "STORE_DEREF": "STORE_DEREF",
    "DELETE_DEREF": "DELETE_DEREF",
}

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

BINARY_OPERATORS = {
    "ADD": "add",
    "AND": "and",
    "FLOOR_DIVIDE": "floordiv",
    "LSHIFT": "lshift",
    "MATRIX_MULTIPLY": "matmul",
    "MULTIPLY": "mul",
    "REMAINDER": "mod",
    "OR": "or",
    "POWER": "pow",
    "RSHIFT": "rshift",
    "SUBTRACT": "sub",
    "TRUE_DIVIDE": "truediv",
    "XOR": "xor",
    "SUBSCR": "getitem",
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

CONVERSIONS = (None, str, repr, ascii)
COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
JUMP_CONDITIONS: dict[str, bool | str] = {
    "TRUE": True,
    "FALSE": False,
    "NONE": "None",
    "NOT_NONE": "not None",
}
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
    groups: list[Group] = []
    blocks: list[Handler | None] = []
    labels: dict[int, int] = {}
    previous = None
    for offset, real, block in disassemble(code):
        labels[offset] = len(groups)
        for group in () if simplify.is_loop_cleanup(previous) else simplify.split(real):
            if groups and simplify.belong_together(groups[-1], group):
                groups[-1] += group
            else:
                groups.append(group)
                blocks.append(block)
        previous = real

    def handler_of(block: Handler | None) -> Handler | None:
        if block is None:
            return None
        target = labels[block.target]
        if name_of(groups[target][0]) in ("CLEANUP_THROW", "STOPITERATION_ERROR"):
            return handler_of(blocks[target])  # Part of how generators work; 3.11 has neither.
        return block._replace(target=target)

    handlers = {block: handler_of(block) for block in set(blocks)}
    instructions = []
    line = code.co_firstlineno
    for group, block in zip(groups, blocks, strict=True):
        line = group[-1].position[0] or line
        instructions.append(
            Instruction(*describe(group, labels), line, handlers[block], tuple(group))
        )
    return tuple(instructions)


def name_of(instr: Real) -> str:
    if instr.name.startswith("CALL_INTRINSIC"):
        return instr.arg.name.removeprefix("INTRINSIC_")
    return instr.name


def describe(group: Group, labels: dict[int, int]) -> tuple[str, Any]:
    """The neutral name and argument of a group of real instructions."""
    first: Any = group[0]
    name = first.name if first.name in ("LOAD_SPECIAL", "MAKE_FUNCTION") else name_of(group[-1])
    argument: Any = group[-1].arg
    if name in UNCHANGED:
        return name, argument
    if name in ON_A_VARIABLE:
        slot = argument if isinstance(argument, str) else argument.name
        return ON_A_VARIABLE[name], free_slot(slot) if isinstance(argument, FreeVar) else slot
    if name in OPERATORS:
        return "OPERATOR", OPERATORS[name]
    if name in NEVER_TRACED:
        return "NATIVE", NEVER_TRACED[name]
    if name.startswith("POP_JUMP"):
        return "POP_JUMP_IF", Branch(labels[argument], JUMP_CONDITIONS[name.partition("_IF_")[2]])
    match name:
        case "JUMP_FORWARD" | "JUMP_BACKWARD" | "JUMP_BACKWARD_NO_INTERRUPT":
            return "JUMP", Branch(labels[argument])
        case "FOR_ITER" | "SEND":
            return name, Branch(labels[argument])
        case "POP_ITER":
            return "POP_TOP", None
        case "LOAD_SMALL_INT":
            return "LOAD_CONST", argument
        case "LOAD_ASSERTION_ERROR":
            return "LOAD_CONST", AssertionError
        case "LOAD_COMMON_CONSTANT":
            return "LOAD_CONST", COMMON_CONSTANTS[argument]
        case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_SUPER_ATTR":
            return name, argument if isinstance(argument, str) else argument[-1]
        case "LOAD_SPECIAL":
            return name, SPECIAL_METHODS[first.arg]
        case "BINARY_OP":
            plain = argument.name.removeprefix("INPLACE_")
            prefix = "i" if plain != argument.name else ""
            return "OPERATOR", (getattr(operator, f"__{prefix}{BINARY_OPERATORS[plain]}__"), 2)
        case "COMPARE_OP":
            return "OPERATOR", (getattr(operator, argument.name.lower()), 2)
        case "BUILD_SLICE":
            return "OPERATOR", (slice, argument)
        case "CONVERT_VALUE":
            return "OPERATOR", (CONVERSIONS[argument], 1)
        case "FORMAT_VALUE":
            return name, (CONVERSIONS[argument & 3], bool(argument & 4))
        case "CALL" | "CALL_KW":
            return "CALL", (argument, first.arg if first.name in ("KW_NAMES", "LOAD_CONST") else ())
        case "CALL_FUNCTION_EX":
            return name, VERSION >= (3, 14) or bool(argument & 1)
        case "WITH_EXCEPT_START":
            return name, 5 if VERSION >= (3, 14) else 4
        case "MAKE_FUNCTION":
            flags = first.arg if VERSION < (3, 13) else sum(part.arg for part in group[1:])
            return name, tuple(part for bit, part in FUNCTION_PARTS.items() if flags & bit)
    raise NotImplementedError(f"the opcode {name} is neither decoded nor listed in NEVER_TRACED")
