"""Read the real instructions of a code object.

The `bytecode` package can do this too, and a test holds the two equal. But it takes five times as
long, and the tracer reads every function that it inlines. Arguments are in that package's form,
so that it can assemble them again.
"""

import dis
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from bytecode import UNSET, CellVar, FreeVar, Instr, Label
from bytecode import instr as forms

from minidynamo.cpython.instructions import Handler, Real
from minidynamo.cpython.version import VERSION

CACHE, EXTENDED_ARG = dis.opmap["CACHE"], dis.opmap["EXTENDED_ARG"]


class Placed(NamedTuple):
    """A real instruction. Its offset, and the targets of its jump and handler, count code units."""

    offset: int
    real: Real
    handler: Handler | None


def disassemble(code: CodeType) -> Iterator[Placed]:
    opcodes, numbers = code.co_code[::2], code.co_code[1::2]
    positions = list(code.co_positions())
    handlers = {
        offset: Handler(entry.target // 2, entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for offset in range(entry.start // 2, entry.end // 2)
    }
    starts = [offset for offset, opcode in enumerate(opcodes) if opcode != CACHE]
    first, number = None, 0
    for offset, following in zip(starts, [*starts[1:], len(opcodes)], strict=True):
        opcode = opcodes[offset]
        first, number = offset if first is None else first, number << 8 | numbers[offset]
        if opcode == EXTENDED_ARG:
            continue
        name = dis.opname[opcode]
        if opcode in forms.HAS_JUMP:
            argument = following - number if "BACKWARD" in name else following + number
        else:
            argument = READERS[opcode](code, number)
        yield Placed(first, Real(name, argument, positions[offset]), handlers.get(offset))
        first, number = None, 0


def variable(code: CodeType, number: int) -> Any:
    """Locals, cells and free variables are numbered in one row. An argument may also be a cell."""
    names = code.co_varnames
    if number < len(names):
        return names[number]
    cells = [CellVar(name) for name in code.co_cellvars if name not in names]
    return [*cells, *map(FreeVar, code.co_freevars)][number - len(names)]


def cell(code: CodeType, number: int) -> Any:
    found = variable(code, number)
    return CellVar(found) if isinstance(found, str) else found


def comparison(code: CodeType, number: int) -> Any:
    if VERSION >= (3, 13):
        return forms.Compare(number >> 5 | number & 16)  # The bit asks for a bool.
    return forms.Compare(number >> 4 if VERSION == (3, 12) else number)


def reader_for(opcode: int) -> Callable[[CodeType, int], Any]:
    """The function from an instruction's number to what that stands for."""
    name = dis.opname[opcode]
    if not forms.opcode_has_argument(opcode):
        return lambda code, n: UNSET
    if opcode in dis.hasconst:
        return lambda code, n: code.co_consts[n]
    if opcode in forms.DUAL_ARG_OPCODES:
        return lambda code, n: (variable(code, n >> 4), variable(code, n & 15))
    if opcode in dis.haslocal:
        return variable
    if opcode in dis.hasfree:
        return cell
    if name == "BUILD_INTERPOLATION":
        return lambda code, n: (bool(n & 1), forms.FormatValue(n >> 1))
    if opcode in forms.BITFLAG2_OPCODES:
        return lambda code, n: (bool(n & 1), bool(n & 2), code.co_names[n >> 2])
    if opcode in forms.BITFLAG_OPCODES:
        return lambda code, n: (bool(n & 1), code.co_names[n >> 1])
    if opcode in dis.hasname:
        return lambda code, n: code.co_names[n]
    if opcode in dis.hascompare:
        return comparison
    kind = ENUMERATED.get(name, int)
    return lambda code, n: kind(n)


ENUMERATED: dict[str, Any] = {
    "BINARY_OP": forms.BinaryOp,
    "CALL_INTRINSIC_1": forms.Intrinsic1Op,
    "CALL_INTRINSIC_2": forms.Intrinsic2Op,
    "CONVERT_VALUE": forms.FormatValue,
    "LOAD_COMMON_CONSTANT": forms.CommonConstant,
    "LOAD_SPECIAL": forms.SpecialMethod,
}
READERS = [reader_for(opcode) for opcode in range(256)]


def assemblable(real: Real, target: Label | None = None, name: str | None = None) -> Instr:
    """The instruction as the `bytecode` package has it. A jump needs a label for its target."""
    is_jump = dis.opmap[real.name] in forms.HAS_JUMP
    location = forms.InstrLocation.from_positions(dis.Positions(*real.position))
    return Instr(name or real.name, (target or Label()) if is_jump else real.arg, location=location)
