"""Cache entries, steps and resume points as plain data for the views. Only made for a watcher."""

import contextlib
import dataclasses
import dis
import linecache
import textwrap
import tokenize
from types import CodeType

from minidynamo.cache.code_cache import BreakStub, CacheEntry, CodeCache
from minidynamo.cpython.instructions import JUMPS, NEVER_FALL_THROUGH
from minidynamo.events.tracing import BytecodeLine, FrameCompiled, ResumeRecord, StepRecord
from minidynamo.guards.names import spell
from minidynamo.tracer.root import argument_sources


def in_full(site: CodeCache, version: CacheEntry) -> FrameCompiled:
    assert version.compiled and version.rewritten
    return dataclasses.replace(
        version.compiled,
        guards=version.guards.records(),
        rewritten_bytecode=bytecode_of(version.rewritten.__code__),
        start=resume_record(site) if site.is_resume_point else None,
        step=step_record(version.step) if version.step else None,
    )


def bytecode_of(code: CodeType) -> tuple[BytecodeLine, ...]:
    def line(each: dis.Instruction) -> BytecodeLine:
        is_jump = each.opcode in dis.hasjrel
        argument = each.argrepr or ("" if each.arg is None else str(each.arg))
        if is_jump:
            argument = f"to {each.argval}"
        elif isinstance(each.argval, CodeType):  # Its own text has an address.
            argument = spell(each.argval)
        number = each.positions and each.positions.lineno
        target = each.argval if is_jump else None
        return BytecodeLine(each.offset, each.opname, argument, number or None, target)

    return tuple(map(line, dis.get_instructions(code)))


def step_record(step: BreakStub) -> StepRecord:
    instruction = step.instruction
    ways = {
        "next": instruction.name not in NEVER_FALL_THROUGH,
        "jump": instruction.name in JUMPS,
        "exception": instruction.handler is not None,
    }
    name, taken = instruction.name, list(filter(ways.get, ways))
    if step.is_loop:
        name, taken = "the loop", [f"exit {number + 1}" for number in range(len(step.exits))]
    exits = zip(taken, map(resume_record, step.exits), strict=True)
    return StepRecord(step.name, step.location, name, bytecode_of(step.code), (*exits,))


def resume_record(site: CodeCache) -> ResumeRecord:
    if site.record is None:
        live = tuple(source.label for source in argument_sources(site.program, site.point))
        source, bytecode = marked_source(site, live), bytecode_of(site.resume_code(False))
        site.record = ResumeRecord(site.name, site.location, live, source, bytecode)
    return site.record


def marked_source(site: CodeCache, live: tuple[str, ...]) -> str:
    """The function as the user wrote it, with comments above the line at which it is entered."""
    code, count = site.program.code, len(site.point.locals)
    instruction = site.program.instructions[site.point.index]
    marks = [
        f"# ==> {site.name} starts here, at the instruction {instruction.name}",
        f"#     live locals: {', '.join(live[:count]) or 'none'}",
        *([f"#     on the stack: {', '.join(live[count:])}"] if live[count:] else []),
    ]
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    entry = site.location.line - code.co_firstlineno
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
