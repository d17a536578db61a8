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
from minidynamo.guards.sources import Apply, InstanceDict, Known
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.lifetimes import may_finalize
from minidynamo.tracer.values import Constant, Lazy, Number, Object, Variable, serial_numbers

if TYPE_CHECKING:
    from minidynamo.events.tracing import Location
    from minidynamo.tracer.trace import Trace

Place = tuple[Object, Hashable]
"""An object, and a key, an index or a name in it."""
LENGTH = object()
"""In a `Place`: how many items the object has."""


class DeferredCall(NamedTuple):
    function: Any
    """Written in C, so that it bypasses what a subclass overrides. That was traced already."""
    arguments: tuple[Variable, ...]


class Moment(NamedTuple):
    last_op: int
    irreversible_ops: int


@dataclass(eq=False)
class Premise:
    old: Variable
    load: DeferredCall
    """What must still give `old` when the journal is committed."""
    is_atomic: bool
    """Whether eager reads and writes with no op in between, so that threads can rely on it."""
    moment: Moment
    serial: int
    stack: tuple[Location, ...]
    is_in_a_local: bool
    is_removed: bool = False
    writes: int = 1


class Journal:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.writes: dict[Object, dict[Any, DeferredCall]] = {}
        """The writes of each object, in order. One replaces an earlier one with its label."""
        self.premises: dict[Place, Premise | None] = {}
        """Each place that has lost its value. None if the trace had not read that."""
        self.reads: dict[Place, list[Moment]] = {}
        self.drops = 0
        self.cache_hits: list[DeferredCall] = []
        """Calls that only tell an `lru_cache` what was used."""

    def allow_write(self, target: Object) -> None:
        target.need_original()
        limit = self.trace.read_only_before
        if limit and (target.source or target.serial < limit):
            what = (
                "an object" if type(target.source) is InstanceDict else f"a {target.cls.__name__}"
            )
            raise Unsupported(Break.CHECKPOINT, f"it changes {what} that is not its own")

    def record(
        self, target: Object, function: Any, *arguments: Variable, label: Any = None
    ) -> None:
        """Note a write. A new object needs none: it is built from what it holds in the end."""
        self.allow_write(target)
        if target.source:
            writes = self.writes.setdefault(target, {})
            writes[label or object()] = DeferredCall(function, arguments)

    def forget(self, target: Object, *labels: Hashable) -> None:
        """Drop writes that a later one makes pointless, so that their values need not be made."""
        for label in labels:
            self.writes.get(target, {}).pop(label, None)

    def now(self) -> Moment:
        return Moment(self.trace.last_progress, len(self.trace.irreversible))

    def note_read(self, place: Place) -> None:
        """torch's own reads do not count: `Module.__setattr__` looks before each write."""
        if place[0].source and not self.trace.frames[-1].program.code.co_filename.startswith(TORCH):
            self.reads.setdefault(place, []).append(self.now())

    def overwrite(self, place: Place, old: Variable, load: DeferredCall | None) -> None:
        """A place loses its value. `load` is None if the trace has not read that."""
        if premise := self.premises.get(place):
            premise.writes += 1
        if place in self.premises:
            return
        if isinstance(old, Lazy) and not isinstance(old.known, Constant | Number):
            self.refuse_finalizer(old)
        self.premises[place] = load and Premise(
            old,
            load,
            is_atomic=self.now() in self.reads.get(place, ())[-1:],
            moment=self.now(),
            serial=next(serial_numbers),
            stack=self.trace.user_stack(),
            is_in_a_local=self.is_in_a_local(old),
        )

    def is_in_a_local(self, old: Variable) -> bool:
        """Whether a local of the user's holds the value, or a sum that starts from it."""
        known = getattr(old, "known", None) or old
        values = (
            x for each in self.trace.frames if not each.is_library for x in each.slots.values()
        )
        return any(each is old or (each.counted_from or each) is known for each in values)

    def remove(self, place: Place, old: Variable, load: DeferredCall) -> None:
        """A value is taken from its place, which only one thread may do."""
        self.overwrite(place, old, load)
        if premise := self.premises[place]:
            premise.is_atomic = premise.is_removed = True

    def refuse_finalizer(self, old: Lazy, is_key: bool = False) -> None:
        """It would run after the graph, and not where eager drops the last reference."""
        self.drops += 1
        # Each emptied place may have held it, and the guard on that, and copies of the keys.
        spare = 2 * self.drops + 4 * is_key
        held_by_the_tracer = id(old.real) in self.trace.objects
        may_run = may_finalize(old.real, spare + held_by_the_tracer)
        test = Apply(may_finalize, old.source, Known(spare))
        guard = self.trace.guard(is_exactly(test, may_run))
        if may_run:
            self.trace.break_guards.append(guard)
            raise Unsupported(Break.FINALIZER, f"dropping {old.source.name} may run a finalizer")
