"""A local that nobody reads again need not outlive the graph, and so may be fused away."""

import weakref

import torch

from minidynamo.cheap_breaks.liveness import live_locals
from minidynamo.cheap_breaks.onlookers import has_onlooker
from minidynamo.rewrite.hand_off import HAND_OFFS
from minidynamo.rewrite.rebuild import LITERALS
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import Iterator, Lazy, Tensor, Variable, reachable


def needed_locals(frame: RootFrame, bound: list[str]) -> list[str]:
    live = live_locals(frame.program, frame.current)
    names = [x for x in bound if x in live or keeps_something_alive(frame.slots[x], frame.stack)]
    return bound if names != bound and has_onlooker(frame) else names


HAND_OFFS["locals"] = needed_locals


def keeps_something_alive(value: Variable, stack: list[Variable]) -> bool:
    """Whether a local that nobody reads again must be kept all the same.

    An object from outside may have a finalizer, as a temporary directory does, and eager would
    not run that before the function returns. Numbers and strings can go. So can a tensor, unless
    it has a weak reference, or the instruction at the break might give it one.
    """
    if isinstance(value, Tensor) and any(value is each for each in stack):
        return True
    if isinstance(value, Lazy) and type(value.real) is torch.Tensor:
        return weakref.getweakrefcount(value.real) > 0 or any(value is each for each in stack)
    parts = list(reachable(value))
    if any(isinstance(part, Iterator) for part in parts):
        return False
    kinds = (
        type(part.real) if isinstance(part, Lazy) else part.cls for part in parts if part.source
    )
    return any(kind not in (*LITERALS, torch.Tensor) for kind in kinds)
