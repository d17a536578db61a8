"""Recursion and `map` repeat NumPy calls without a loop that could be left to NumPy.

So where they have made a long graph on small arrays, the whole function is left.
"""

import math
import weakref

from minidynamo import _runtime
from minidynamo.cheap_breaks import payoff
from minidynamo.cheap_breaks.native_loops import may_reach_torch
from minidynamo.settings import config
from minidynamo.tracer.breaks import LeaveUncompiled
from minidynamo.tracer.frame import LOOPS
from minidynamo.tracer.trace import Trace

LARGE = 2**16
"""An op on this many elements takes about a tenth as long as compiling it does."""

_judged: weakref.WeakSet[Trace] = weakref.WeakSet()


class TooManyCalls(LeaveUncompiled):
    instead = staticmethod(lambda: _runtime.RUN_UNHOOKED)


def before_call(trace: Trace) -> None:
    # Up to here, a loop may yet be compiled one turn at a time.
    is_long = trace.graph.op_count > 1.5 * config.max_unrolled_ops
    if not is_long or trace in _judged or not payoff.is_weighed(trace):
        return
    _judged.add(trace)
    nodes = [node for node in trace.graph.graph.nodes if node.op != "placeholder"]
    if payoff.has_other_ops(nodes) or may_reach_torch(trace.frames[0]):
        return
    elements = sum(math.prod(shape) for node in nodes for shape in payoff.shapes_of([node]))
    if elements < LARGE * len(nodes):
        trace.break_guards += trace.guards
        raise TooManyCalls("it makes too many NumPy calls on small arrays for compiling to pay")


LOOPS["calls"] = before_call
