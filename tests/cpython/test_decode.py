import argparse
import asyncio.base_events
import dataclasses
import dis
import enum
import inspect
import types
import typing

import pytest
from bytecode import UNSET, Instr, Label
from bytecode import instr as operands

from minidynamo.cpython import decode, simplify
from minidynamo.cpython.instructions import JUMPS
from minidynamo.cpython.version import VERSION
from minidynamo.tracer.frame import HANDLERS

OPCODES = sorted(
    name for name, code in dis.opmap.items() if code < 256 and not name.startswith("INSTRUMENTED")
)
LABEL = Label()


def possible_arguments(name):
    """Every argument that changes what an opcode means, and one of the others."""
    code = dis.opmap[name]
    enums = {
        "BINARY_OP": operands.BinaryOp,
        "COMPARE_OP": operands.Compare,
        "CALL_INTRINSIC_1": operands.Intrinsic1Op,
        "CALL_INTRINSIC_2": operands.Intrinsic2Op,
        "CONVERT_VALUE": operands.FormatValue,
        "LOAD_SPECIAL": operands.SpecialMethod,
        "LOAD_COMMON_CONSTANT": operands.CommonConstant,
    }
    if name in enums:
        return list(enums[name])
    if name == "BUILD_INTERPOLATION":
        return [(False, operands.FormatValue.STR)]
    if not operands.opcode_has_argument(code):
        return [UNSET]
    if code in operands.HAS_JUMP:
        return [LABEL]
    if code in operands.BITFLAG_OPCODES:
        return [(False, "x"), (True, "x")]
    if code in operands.BITFLAG2_OPCODES:
        return [(False, False, "x"), (True, True, "x")]
    if code in operands.DUAL_ARG_OPCODES:
        return [("x", "y")]
    if code in dis.hasfree:
        return [operands.CellVar("x")]
    return ["x"] if code in dis.haslocal or code in dis.hasname else [1]


@pytest.mark.parametrize("name", OPCODES)
@pytest.mark.needs("polyfills")
def test_every_opcode_is_handled_or_a_deliberate_break(name):
    if name in decode.NEVER_TRACED or name in simplify.DROPPED:
        assert not HANDLERS.find(name)
        return
    if name in simplify.PREFIXES or name == "SET_FUNCTION_ATTRIBUTE":
        assert simplify.belongs_to([Instr(name, 1)], Instr(name, 1))
        return
    for argument in possible_arguments(name):
        groups = []
        for instr in simplify.split(Instr(name, argument)):
            assert instr.encoded().name == instr.name
            if groups and simplify.belongs_to(groups[-1], instr):
                groups[-1].append(instr)
            else:
                groups.append([instr])
        assert groups
        for group in groups:
            assert HANDLERS.find(decode.describe(group, {LABEL: 0})[0])


def code_objects(module):
    pending = [compile(inspect.getsource(module), module.__file__, "exec")]
    while pending:
        code = pending.pop()
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        yield code


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, dataclasses, enum, typing])
@pytest.mark.needs("polyfills")
def test_the_standard_library_decodes(module):
    for code in code_objects(module):
        instructions = decode.decode(code).instructions
        for instruction in instructions:
            assert HANDLERS.find(instruction.name)
            if instruction.name in JUMPS:
                assert instruction.argument.target < len(instructions)


def test_the_tracer_sees_the_same_instructions_on_every_version():
    def function(a, b):
        return a.method(b[1:a], key=not b)

    names = [each.name for each in decode.decode(function.__code__).instructions]
    if VERSION < (3, 13):  # NULL goes below the callable there, and above it later.
        names.remove("SWAP")
    assert names == [
        *("LOAD_FAST", "LOAD_ATTR", "PUSH_NULL", "LOAD_FAST", "LOAD_CONST", "LOAD_FAST"),
        *("OPERATOR", "OPERATOR", "LOAD_FAST", "OPERATOR", "CALL", "RETURN_VALUE"),
    ]
