"""Branches on data that need no graph break.

One that only raises, as an `assert` does, is a guard that is checked late: the tracer takes the
other side, and the graph checks that it should have. The side that raises is never traced.

And torch's own code sometimes branches on a count that it keeps in a tensor, as RAdam does. A user
could not mend that break. There a guard forecasts the way (`forecasts.py`), and the graph checks.
"""

from minidynamo.cpython.instructions import Program
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply
from minidynamo.scalars import checks, variable
from minidynamo.scalars.forecasts import forecast
from minidynamo.scalars.variable import Scalar
from minidynamo.tracer.kinds import SCALARS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Variable


def decide(trace: Trace, value: Variable) -> bool | None:
    frame = trace.frames[-1]
    if frame.instruction.name != "POP_JUMP_IF" or trace.graph.parent:
        return None
    if not (isinstance(value, Scalar) or variable.can_read(trace, value)):
        return None
    if "StopIteration" in frame.program.code.co_names:
        return None  # That is how a loop ends. Taken for a check, it would be unrolled for ever.
    branch = frame.instruction.argument
    if only_raises(frame.program, frame.next):
        answer = branch.when
    elif only_raises(frame.program, branch.target):
        answer = not branch.when
    elif frame.is_library and isinstance(value, Scalar) and (known := forecast(trace, value.node)):
        answer = bool(known.value)
        source = known.source if value.cls is bool else Apply(bool, known.source)
        trace.guard(is_exactly(source, answer))
    else:
        return None
    scalar = value if isinstance(value, Scalar) else variable.item(trace, value)
    checks.add_node(trace, checks.expect, (scalar.node, answer), None, may_fail=True)
    return answer


def only_raises(program: Program, start: int) -> bool:
    """Whether every way on from an instruction ends in a `raise`."""
    pending, seen = [start], set()
    while pending:
        index = pending.pop()
        instruction = program.instructions[index]
        if index < start or instruction.name in ("RETURN_VALUE", "YIELD_VALUE"):
            return False
        if index not in seen:
            seen.add(index)
            pending += program.successors(index)
    return True


SCALARS["branches"] = decide
