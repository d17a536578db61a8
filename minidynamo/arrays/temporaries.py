"""NumPy writes `a * 2 + b` over the product, if that is large and nothing else refers to it.

The sum then has the product's order in memory and its C type, which may not be those of a new
array. A program can see both: `ravel()` is a view in one order, and a copy in the other.
"""

import functools
import operator
from typing import Any

from minidynamo.arrays.fake_array import FakeArray
from minidynamo.arrays.functions import IN_PLACE
from minidynamo.arrays.probes import Operand, probe
from minidynamo.guards.sources import StackSlot
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.kinds import PluginVariable
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, reachable

REUSING = IN_PLACE.keys() - {operator.matmul, operator.pow}
LEAST_BYTES = 2**18


def overwritten(
    trace: Trace, function: Any, args: Any, operands: dict[Any, Operand], fresh: FakeArray
) -> int | None:
    """The place of the argument that gets the result, if that makes it differ from `fresh`."""
    if function not in REUSING or fresh.nbytes < LEAST_BYTES:
        return None
    arrays, layouts = list(operands), [each.layout for each in operands.values()]
    if len(arrays) != 2 or not all(isinstance(each, PluginVariable) for each in arrays):
        return None
    if all(each.shape != fresh.shape or each.is_like(fresh) for each in layouts):
        return None
    temporaries = tuple(_is_temporary(trace, each) for each in arrays)
    if not any(temporaries):
        return None
    result = probe(_on_copies(function, *temporaries), args, {}, [*operands.values()]).layout
    if result.is_like(fresh):
        return None
    return 0 if temporaries[0] and layouts[0].is_like(result) else 1


@functools.cache
def _on_copies(function: Any, copies_left: bool, copies_right: bool) -> Any:
    """Real NumPy is asked, since it depends on the dtypes, the operator and the platform."""
    return lambda left, right: function(
        left.copy("K") if copies_left else left, right.copy("K") if copies_right else right
    )


def _is_temporary(trace: Trace, array: PluginVariable) -> bool:
    """Whether nothing refers to it. Where the tracer cannot count that, CPython has to."""
    if array.fake.nbytes < LEAST_BYTES or not (array.source or array.fake.owns_data):
        return False
    frames = [*trace.frames, *(generator.frame for generator in trace.generators)]
    roots = (value for frame in frames for value in (*frame.slots.values(), *frame.stack))
    parts = (part for root in roots for part in reachable(root))
    is_held = any(
        isinstance(part, PluginVariable) and part.storage is array.storage for part in parts
    )
    # The locals of a polyfill are not those of the C function that it stands for.
    is_in_polyfill = isinstance(trace.frames[-1].globals_of, Constant)
    may_be_held_outside = not is_held and (
        trace.journal.writes or isinstance(array.source, StackSlot)
    )
    if (is_in_polyfill or may_be_held_outside) and not trace.options.fullgraph:
        reason = "NumPy may write the result over an operand, which lies in another order"
        raise Unsupported(Break.ARRAY_OP, reason)
    return not array.source and (is_in_polyfill or not is_held)
