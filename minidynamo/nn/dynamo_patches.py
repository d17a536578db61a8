"""Once the real torch.compile has run, `Module.__init__` and `__setstate__` are its wrappers.

They are inlined like the originals. All that they add is a tag that only Dynamo reads.
"""

import sys

from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Variable


def tag(trace: Trace, tracker: Variable, module: Variable, /) -> None:
    pass


# The tracer loads this file when it meets a wrapper, so we need not import Dynamo.
if patcher := sys.modules.get("torch._dynamo.mutation_guard"):
    model(patcher.GenerationTracker.tag.__func__)(tag)
