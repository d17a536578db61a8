"""What traced code did to objects from outside, to be done for real after the graph.

The journal keeps the operations, such as `list.append(log, y)`, and not the final state, so what
other threads have written meanwhile stays. A write that replaces what the trace had read has a
*premise*: that the value is still there. `rewrite/commit.py` checks it. Dynamo: `SideEffects`.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from minidynamo.cache.skip_rules import TORCH
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.lifetimes import has_finalizer
from minidynamo.tracer.values import Constant, Lazy, Number, Object, Variable, serial_numbers

if TYPE_CHECKING:
    from minidynamo.events.tracing import Location
    from minidynamo.tracer.frame import Frame
    from minidynamo.tracer.trace import Trace

Place = tuple[Object, Hashable]
"""An object, and a key, an index or a name in it."""
LENGTH = object()
"""In a `Place`: how many items the object has."""


class Call(NamedTuple):
    function: Any
    """Written in C, so that it bypasses what a subclass overrides. That was traced already."""
    arguments: tuple[Variable, ...]


@dataclass(eq=False)
class Premise:
    old: Variable
    load: Call
    """What must still give `old` when the journal is committed."""
    is_atomic: bool
    """Whether eager reads and writes with no op in between, so that threads can rely on it."""
    serial: int
    stack: tuple[Location, ...]
    is_removed: bool = False


class Journal:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.writes: dict[Object, dict[Any, Call]] = {}
        """The writes of each object, in order. One replaces an earlier one with its label."""
        self.premises: dict[Place, Premise | None] = {}
        """Each place that has lost its value. None if the trace had not read that."""
        self.last_reads: dict[Place, tuple[Frame, int]] = {}
        self.cache_hits: list[Call] = []
        """Calls that only tell an `lru_cache` what was used."""

    def allow_write(self, target: Object) -> None:
        limit = self.trace.read_only_before
        if limit and (target.source or target.serial < limit):
            reason = f"it changes a {target.cls.__name__} that is not its own"
            raise Unsupported(Break.CHECKPOINT, reason)

    def record(
        self, target: Object, function: Any, *arguments: Variable, label: Any = None
    ) -> None:
        """Note a write. A new object needs none: it is built from what it holds in the end."""
        self.allow_write(target)
        if target.source:
            writes = self.writes.setdefault(target, {})
            writes[label or object()] = Call(function, arguments)

    def forget(self, target: Object, *labels: Hashable) -> None:
        """Drop writes that a later one makes pointless, so that their values need not be made."""
        for label in labels:
            self.writes.get(target, {}).pop(label, None)

    def note_read(self, place: Place) -> None:
        self.last_reads[place] = self.trace.frames[-1], self.trace.last_progress

    def overwrite(self, place: Place, old: Variable, load: Call | None) -> None:
        """A place loses its value. `load` is None if the trace has not read that."""
        if place in self.premises:
            return
        if isinstance(old, Lazy) and not isinstance(old.known, Constant | Number):
            self.refuse_finalizer(old)
        self.premises[place] = load and Premise(
            old, load, self.was_just_read(place), next(serial_numbers), self.trace.user_stack()
        )

    def remove(self, place: Place, old: Variable, load: Call) -> None:
        """A value is taken from its place, which only one thread may do."""
        self.overwrite(place, old, load)
        if premise := self.premises[place]:
            premise.is_atomic = premise.is_removed = True

    def was_just_read(self, place: Place) -> bool:
        """torch's own reads do not count: `Module.__setattr__` looks before each write."""
        reader, progress = self.last_reads.get(place, (None, None))
        if reader is None or reader.location.filename.startswith(TORCH):
            return False
        return progress == self.trace.last_progress

    def refuse_finalizer(self, old: Lazy) -> None:
        """It would run after the graph, and not where eager drops the last reference."""
        may_run = has_finalizer(old.real)
        guard = self.trace.guard(is_exactly(Apply(has_finalizer, old.source), may_run))
        if may_run:
            self.trace.break_guards.append(guard)
            raise Unsupported(Break.FINALIZER, f"dropping {old.source.name} may run a finaliser")
