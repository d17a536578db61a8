"""A segment is a transaction: its guards read, its graph runs, and then its journal is committed.

Meanwhile another thread may have changed a value that the journal read and overwrites. If the
graph has changed nothing, the segment then runs again, uncompiled. If it has, say by writing to an
input, there is no way back. So such a graph is never in one segment with a `jobs.pop()`, and its
counters are added to rather than stored, so that no thread's `+=` is lost.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from minidynamo._runtime import MISSING, RUN_UNCOMPILED, commit, hold_interrupts
from minidynamo.errors import MinidynamoError
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tensors.custom_ops import state_named_by
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.journal import LENGTH, DeferredCall, Journal, Moment, Premise
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Lazy, Variable


class Counter(NamedTuple):
    """A number to which the segment has only added."""

    premise: Premise
    store: DeferredCall
    is_used: bool
    """Whether the count is also put to some use, for which each thread needs one of its own."""


@dataclass
class Commit:
    """The lines of the rewritten frame that make the journal's writes."""

    trace: Trace
    builder: Builder
    before_graph: list[str] = field(default_factory=list)
    on_error: list[str] = field(default_factory=list)
    after_graph: list[str] = field(default_factory=list)

    def replay_journal(self) -> None:
        writes, premises, counters = sort_out(self.trace.journal)
        for use in self.trace.journal.cache_hits:  # These run Python, which a commit must not.
            self.after_graph.append(self.builder.call(use.function, *use.arguments))
        if self.trace.irreversible:
            self.commit_for_good(writes, premises, counters)
        else:
            writes += [each.store for each in counters]
            self.after_graph += self.commit(writes, premises + [each.premise for each in counters])

    def commit_for_good(
        self, writes: list[DeferredCall], premises: list[Premise], counters: list[Counter]
    ) -> None:
        trace, builder = self.trace, self.builder
        if not trace.options.fullgraph:
            refuse_shared_state(trace)
        # A count that is in use may say where to write, so it is taken before the graph runs.
        done = len(trace.irreversible)
        early = [x for x in counters if x.is_used and x.premise.moment.irreversible_ops < done]
        early = [x for x in early if not isinstance(x.store.arguments[-1], Computed)]
        last = [x for x in counters if x.is_used and x not in early]
        atomic = [x for x in premises if x.is_atomic and not is_under_a_written_tensor(trace, x)]
        atomic += [each.premise for each in last]
        if atomic and not trace.options.fullgraph:
            raise keep_apart(trace, atomic[0])
        if (writes or counters) and not trace.custom_ops:
            self.before_graph.append(builder.call(hold_interrupts))
        self.before_graph += self.commit([x.store for x in early], [x.premise for x in early])
        writes += [each.store for each in last]
        self.after_graph += self.commit(writes, atomic, can_run_again=False)
        for counter in (each for each in counters if each not in last):
            (*place, new), old = counter.store.arguments, counter.premise.old
            store = builder.call_tuple(DeferredCall(counter.store.function, tuple(place)))
            start = f"{builder.helper(add_to)}({builder.call_tuple(counter.premise.load)}, {store}"
            if counter in early:
                self.on_error.append(f"{start}, {builder.join([new, old])})")
            else:
                self.after_graph.append(f"{start}, {builder.join([old, new])})")

    def commit(
        self, writes: list[DeferredCall], premises: list[Premise], can_run_again: bool = True
    ) -> list[str]:
        if not writes:
            return []
        builder = self.builder
        name, lines = self.listing("writes", [builder.call_tuple(each) for each in writes])
        if not premises:
            return [*lines, f"{builder.helper(commit)}({name})"]
        rows = [builder.call_tuple(each.load, first=each.old) for each in premises]
        unchanged, more = self.listing("unchanged", rows)
        if can_run_again:
            otherwise = f"return {builder.helper(RUN_UNCOMPILED, 'RUN_UNCOMPILED')}"
        else:
            otherwise = builder.call(raise_conflict)
        test = f"if not {builder.helper(commit)}({name}, {unchanged}):"
        return [*lines, *more, test, f"    {otherwise}"]

    def listing(self, hint: str, rows: list[str]) -> tuple[str, list[str]]:
        name = self.builder.fresh(hint)
        if len(rows) == 1:
            return name, [f"{name} = [{rows[0]}]"]
        return name, [f"{name} = [", *(f"    {row}," for row in rows), "]"]


def sort_out(journal: Journal) -> tuple[list[DeferredCall], list[Premise], list[Counter]]:
    """The writes and their premises, but for the counters, and for values that were put back."""
    writes = {target: dict(calls) for target, calls in journal.writes.items()}
    premises, counters = [], []
    for (target, key), premise in journal.premises.items():
        if premise is None:
            continue
        stays_in_place = not premise.is_removed and (target, LENGTH) not in journal.premises
        store = writes[target].get(("store", key)) if stays_in_place else None
        new, old = store and store.arguments[-1], premise.old
        if new and (new is old or (isinstance(old, Lazy) and new is old.known)):
            del writes[target]["store", key]
        elif new and counts_on(new, old):
            is_used = uses_count(premise, journal.reads.get((target, key), []))
            counters.append(Counter(premise, writes[target].pop(("store", key)), is_used))
        else:
            premises.append(premise)
    remaining = [call for calls in writes.values() for call in calls.values()]
    return remaining, premises, counters


def counts_on(new: Variable, old: Variable) -> bool:
    start = new.counted_from and new.counted_from.source
    return bool(start and old.source and start.name == old.source.name)


def uses_count(premise: Premise, reads: list[Moment]) -> bool:
    """Not if it was read before a write to a tensor, as in `rows[n] = row; n += 1`. Threads cannot
    share such a count in eager either, and one that watches it must find the row written."""
    if any(each.irreversible_ops < premise.moment.irreversible_ops for each in reads):
        return False
    return premise.is_in_a_local or len(reads) > premise.writes


def is_under_a_written_tensor(trace: Trace, premise: Premise) -> bool:
    """As an optimizer's `state[parameter]` is. Threads that share it race on the tensor anyway."""
    keys = (getattr(each, "known", None) or each for each in premise.load.arguments[1:2])
    return any(isinstance(x, Computed) and x.storage in trace.graph.written_inputs for x in keys)


def refuse_shared_state(trace: Trace) -> None:
    """A custom op may change what its code names, and the guards have read that before it runs."""
    for serial, op in trace.custom_ops:
        for real, key in state_named_by(op):
            known = trace.objects.get(id(real))
            if known and (key is None or (known, key) in trace.journal.reads):
                reason = "a custom op uses an object that the function uses too"
                raise Unsupported(Break.CUSTOM_OP, reason, trace.step_at(serial))


def keep_apart(trace: Trace, premise: Premise) -> Unsupported:
    """The break between an atomic update and the nearest op that cannot be undone."""
    own = trace.step_at(premise.serial)
    others = [trace.step_at(serial) for serial in trace.irreversible]
    earlier = [step for step in others if step <= own]
    step = min(earlier[-1] + 1, own) if earlier else own + 1
    name = premise.load.arguments[0].source.name  # type: ignore[union-attr]
    reason = f"{name} is read and changed, beside an op that cannot be undone"
    failure = Unsupported(Break.SHARED_STATE, reason, step)
    failure.stack = premise.stack
    return failure


def add_to(load: tuple[Any, ...], store: tuple[Any, ...], old: Any, new: Any) -> None:
    """Move a counter from `old` to `new`, or as far from where another thread has left it."""
    now, value = old, new
    while not commit([(*store, value)], [(now, *load)]):
        now = load[0](*load[1:])
        if now is not MISSING and not isinstance(now, int | float):
            return
        value = (0 if now is MISSING else now) + (new - old)


def raise_conflict() -> NoReturn:
    raise MinidynamoError(
        "another thread changed what this function updates, while its graph ran and wrote to a "
        "tensor. Guard the call with a lock, or compile it without fullgraph=True"
    )
