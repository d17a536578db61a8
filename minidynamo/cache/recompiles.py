"""A cache has entries, and none fitted: why not, and whether to compile once more.

Dynamo: `cache_size.py`, and the reasons for recompiling in `guards.py`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from minidynamo import _runtime, events
from minidynamo.cache import fallbacks
from minidynamo.cache.code_cache import CacheEntry, Callers, has_died
from minidynamo.cache.skip_rules import MINIDYNAMO
from minidynamo.errors import GraphBreakError, RecompileLimitWarning
from minidynamo.events.tracing import Fallback, GuardFailure, Recompiled
from minidynamo.guards.names import with_short_paths
from minidynamo.settings import Switches, config, name_of

if TYPE_CHECKING:
    from minidynamo.cache.requests import CompileRequest

# The limit is for one thing that keeps changing. Flags such as `training` combine, so there may be
# this many times as many entries for one recompile key, and for all the keys of a cache.
COMBINATIONS, KEYS_PER_CACHE = 8, 32

Report = dict[int, Any]


def find_fit(request: CompileRequest) -> CacheEntry | None:
    """Record why the nearest entry missed. One may fit after all, if another thread made it."""
    misses: dict[CacheEntry, Report] = {}
    for entry in request.earlier:
        report = entry.diagnose(request.function, request.values)
        if entry.guards.distance(report) == 0 and entry.switches == request.switches:
            return entry
        if entry.compiled and entry.dynamic_key == request.callers.dynamic_key:
            misses[entry] = report
    if misses and (entry := nearest_of(misses, request.switches)).compiled:
        number, report = entry.compiled.entry, misses[entry]
        failures = (*switched_since(request, entry), *entry.failures(report))
        request.causes = tuple(dict.fromkeys(with_short_paths(x.subject) for x in failures))
        events.emit(Recompiled(request.cache.name, number, failures, request.cache.unique_name))
    return None


def nearest_of(misses: dict[CacheEntry, Report], switches: Switches) -> CacheEntry:
    """Counting failures is not enough: an entry for `cache=None` has only one, whatever is in the
    cache. But what another entry accepts is no news, so first count the failures on such things."""
    if len(misses) == 1:
        return next(iter(misses))
    verdicts = {entry: entry.guards.verdicts(report) for entry, report in misses.items()}
    accepted = {name for each in verdicts.values() for name in each if each[name]}

    def distance(entry: CacheEntry) -> tuple[bool, int, int]:
        no_news = sum(not verdicts[entry].get(name, True) for name in accepted)
        return entry.switches != switches, no_news, entry.guards.distance(misses[entry])

    return min(reversed(misses), key=distance)


def switched_since(request: CompileRequest, entry: CacheEntry) -> Iterator[GuardFailure]:
    for field, before, now in zip(Switches._fields, entry.switches, request.switches, strict=True):
        if before != now:
            name, old, new = f"config.{field}", name_of(before), name_of(now)
            guard = events.described("switch", name, old, request.cache.location)
            yield GuardFailure(guard, name, old, new)


def check_limit(request: CompileRequest) -> CacheEntry | None:
    """Past the limit, an entry that leaves the frame uncompiled."""
    if len(request.earlier) >= config.recompile_limit * KEYS_PER_CACHE:
        drop_an_orphan(request)
    if len(request.earlier) >= config.recompile_limit * KEYS_PER_CACHE:
        request.callers = Callers()
        return reach_limit(request, request.earlier)
    key = request.callers.recompile_key, request.switches
    own = [entry for entry in request.earlier if (entry.recompile_key, entry.switches) == key]
    is_full = len(own) >= config.recompile_limit * COMBINATIONS
    return reach_limit(request, own) if is_full or keeps_changing(request, own) else None


def keeps_changing(request: CompileRequest, entries: list[CacheEntry]) -> bool:
    """Whether one thing has had as many values as the limit allows, and now has yet another."""
    values = defaultdict(set)
    for entry in entries if len(entries) >= config.recompile_limit else ():
        for failure in entry.failures(entry.diagnose(request.function, request.values)):
            look_alike = failure.old == failure.new.removeprefix("another ")
            values[failure.subject].add(entry.serial if look_alike else failure.old)
    return any(len(each) >= config.recompile_limit for each in values.values())


def drop_an_orphan(request: CompileRequest) -> None:
    """An entry outlives the module that it was made for, since it may fit the next one. It gives
    way when the cache is full, unless the compiled function that made it is still in use: one
    that makes a new module on each call would never stop compiling."""
    for entry in request.earlier:
        if entry.requester() is None and has_died(entry.recompile_key):
            request.earlier.remove(entry)
            request.cache.all_entries.remove(entry)
            return request.cache.refresh()


def reach_limit(request: CompileRequest, entries: list[CacheEntry]) -> CacheEntry:
    counts = Counter(request.causes + sum((entry.causes for entry in entries), ()))
    ranking = "".join(f"\n  {count} x {cause}" for cause, count in counts.most_common(10))
    message = (
        f"{subject_of(request)} has reached config.recompile_limit "
        f"({config.recompile_limit}); calls that fit none of its compiled versions now run "
        f"uncompiled, with all that they call. What kept changing:{ranking}"
    )
    if request.compiler.fullgraph:
        raise GraphBreakError(f"fullgraph=True, but {message}")
    reason = "it has reached config.recompile_limit"
    if not request.is_requested and not any(x.compiled and x.compiled.graph for x in entries):
        return request.give_up(reason)  # Nothing is lost: its callees have the graphs.
    last_resort = request.give_up(reason, instead=lambda: _runtime.RUN_UNHOOKED)
    events.emit(Fallback(request.cache.name, message))
    fallbacks.warn(message, RecompileLimitWarning)
    return last_resort


def subject_of(request: CompileRequest) -> str:
    cache, members = request.cache, request.callers.members
    if cache.location.filename.startswith(MINIDYNAMO) and members:
        return f"The compiled {type(members[0][0]).__name__}"
    return f"{cache.name} ({cache.location})"
