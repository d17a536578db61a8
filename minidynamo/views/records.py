"""Cache entries, break stubs and resume points as plain data, with the source around them."""

import ast
import contextlib
import dataclasses
import dis
import functools
import linecache
import re
import textwrap
import tokenize
import warnings
import weakref
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from minidynamo.cache.code_cache import BreakStub, CacheEntry, CodeCache
from minidynamo.cpython.instructions import JUMPS, NEVER_FALL_THROUGH
from minidynamo.events import DESCRIBERS
from minidynamo.events.tracing import FrameCompiled, Location
from minidynamo.guards.names import literal_of
from minidynamo.tracer.root import argument_sources
from minidynamo.views.guard_records import describe_guard


class BytecodeLine(NamedTuple):
    """One real instruction of generated code."""

    offset: int
    name: str
    argument: str
    line: int | None

    def __str__(self) -> str:
        return f"{self.offset:>4} {self.name:<22} {self.argument}".rstrip()


@dataclass(frozen=True)
class ResumeRecord:
    """A resume point, and the resume function that runs from there if nothing compiled does."""

    name: str
    location: Location
    live: tuple[str, ...]
    """The names of the values that it is handed: locals, then slots of the stack."""
    source: str
    """The original function's source, with comments that mark the entry point and live values."""
    bytecode: tuple[BytecodeLine, ...]


@dataclass(frozen=True)
class BreakStubRecord:
    """The one instruction that runs natively at a graph break."""

    name: str
    """As in the rewritten frame. No other stub of that function has it."""
    location: Location
    instruction: str
    bytecode: tuple[BytecodeLine, ...]
    exits: tuple[tuple[str, ResumeRecord], ...]
    """Each way out ("next", "jump" or "exception"), and where it leads."""


_resume_records: weakref.WeakKeyDictionary[CodeCache, ResumeRecord] = weakref.WeakKeyDictionary()


def describe_entry(cache: CodeCache, entry: CacheEntry) -> FrameCompiled:
    assert entry.compiled and entry.rewritten
    return dataclasses.replace(
        entry.compiled,
        guards=tuple(map(describe_guard, entry.guards.guards.values())),
        rewritten_bytecode=bytecode_of(entry.rewritten.__code__),
        start=resume_record(cache) if cache.is_resume_point else None,
        stub=stub_record(entry.stub) if entry.stub else None,
    )


DESCRIBERS["entry"] = describe_entry


def bytecode_of(code: CodeType) -> tuple[BytecodeLine, ...]:
    def line(each: dis.Instruction) -> BytecodeLine:
        argument = each.argrepr or ("" if each.arg is None else str(each.arg))
        if each.opcode in dis.hasjrel:
            argument = f"to {each.argval}"
        elif isinstance(each.argval, CodeType):  # Its own text has an address.
            argument = literal_of(each.argval)
        number = each.positions and each.positions.lineno
        return BytecodeLine(each.offset, each.opname, argument, number or None)

    return tuple(map(line, dis.get_instructions(code)))


def stub_record(stub: BreakStub) -> BreakStubRecord:
    instruction = stub.instruction
    ways = {
        "next": instruction.name not in NEVER_FALL_THROUGH,
        "jump": instruction.name in JUMPS,
        "exception": instruction.handler is not None,
    }
    name, taken = instruction.name, list(filter(ways.get, ways))
    if stub.is_loop:
        name, taken = "the loop", [f"exit {number + 1}" for number in range(len(stub.exits))]
    exits = zip(taken, map(resume_record, stub.exits), strict=True)
    return BreakStubRecord(stub.name, stub.location, name, bytecode_of(stub.code), (*exits,))


def resume_record(cache: CodeCache) -> ResumeRecord:
    if cache not in _resume_records:
        live = tuple(source.label for source in argument_sources(cache.program, cache.point))
        source, bytecode = marked_source(cache, live), bytecode_of(cache.resume_code(False))
        _resume_records[cache] = ResumeRecord(cache.name, cache.location, live, source, bytecode)
    return _resume_records[cache]


def marked_source(cache: CodeCache, live: tuple[str, ...]) -> str:
    """The function as the user wrote it, with comments above the line at which it is entered."""
    code, count = cache.program.code, len(cache.point.locals)
    instruction = cache.program.instructions[cache.point.index]
    marks = [
        f"# ==> {cache.name} starts here, at the instruction {instruction.name}",
        f"#     live locals: {', '.join(live[:count]) or 'none'}",
        *([f"#     on the stack: {', '.join(live[count:])}"] if live[count:] else []),
    ]
    is_lambda = code.co_name == "<lambda>"
    span = lines_around(code.co_filename, instruction.line if is_lambda else code.co_firstlineno)
    lines = linecache.getlines(code.co_filename)[span.start - 1 : span.stop - 1]
    entry = cache.location.line - span.start
    if not 0 <= entry < len(lines):
        return "\n".join([f"# The source of {code.co_name!r} is not available.", *marks, ""])
    lines = [f"{line}\n" for line in textwrap.dedent("".join(lines)).rstrip("\n").split("\n")]
    entry = line_for_a_comment(lines, min(entry, len(lines) - 1))
    indent = lines[entry][: -len(lines[entry].lstrip())]
    return "".join([*lines[:entry], *(f"{indent}{mark}\n" for mark in marks), *lines[entry:]])


def line_for_a_comment(lines: list[str], wanted: int) -> int:
    """The last line up to `wanted` that neither begins inside a string nor follows a backslash."""
    found = 0
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # A lambda's lines are a fragment.
        for token in tokenize.generate_tokens(iter(lines[:wanted]).__next__):
            if token.type in (tokenize.NEWLINE, tokenize.NL):
                found = token.start[0]
    return found


@functools.lru_cache(maxsize=64)
def function_spans(source: str) -> list[range]:
    without_magics = re.sub(r"(?m)^( *)(\w+ *= *)?[%!].*", r"\1pass", source)  # A notebook's cell
    for text in (source, without_magics):
        # It may have been edited since. And Python has given its warnings once already.
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [
                range([*node.decorator_list, node][0].lineno, (node.end_lineno or 0) + 1)
                for node in ast.walk(ast.parse(text))
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            ]
    return []


def lines_around(filename: str, line: int) -> range:
    """The source that is embedded for a line's sake: the innermost function that holds it."""
    spans = function_spans("".join(linecache.getlines(filename)))
    return min((span for span in spans if line in span), key=len, default=range(line, line + 1))
