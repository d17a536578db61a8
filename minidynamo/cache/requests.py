"""A call that no cache entry fitted: why not, and whether to compile for it at all.

Dynamo: `cache_size.py`, and the reasons for recompiling in `guards.py`.
"""

import types
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from minidynamo import _runtime, events
from minidynamo.cache import fallbacks, recompile_keys, screening
from minidynamo.cache.code_cache import CacheEntry, CodeCache, serials
from minidynamo.cache.skip_rules import MINIDYNAMO
from minidynamo.errors import GraphBreakError, RecompileLimitWarning
from minidynamo.events.tracing import (
    Fallback,
    FrameSkipped,
    GuardFailure,
    GuardOrigin,
    GuardRecord,
    Recompiled,
)
from minidynamo.guards.checks import Check, Guard, has_type
from minidynamo.guards.program import GuardProgram
from minidynamo.settings import config, switches
from minidynamo.tracer.root import argument_sources

# All the families of one site together may have this many times the recompile limit.
FAMILIES_PER_SITE = 32


class CompileRequest:
    def __init__(
        self,
        compiler: Any,
        site: CodeCache,
        function: types.FunctionType,
        values: tuple[Any, ...],
        hooked: _runtime.Hooked,
    ) -> None:
        self.compiler, self.site, self.function, self.values = compiler, site, function, values
        self.requester, self.is_root = hooked._function, function.__code__ is hooked._root_code
        self.is_requested = site.is_resume_point or self.is_root
        """False for a frame that uncompiled code merely happens to call."""
        self.earlier = site.versions_of(compiler)
        self.family = recompile_keys.Family([])
        self.serial, self.switches = next(serials), switches()
        self.causes: tuple[str, ...] = ()
        self.obstacles: list[Guard] = []
        """Guards from attempts at tracing that were given up, on what made them fail."""

    @property
    def inputs(self) -> list[tuple[Any, Any]]:
        sources = argument_sources(self.site.program, self.site.point)
        return list(zip(self.values, sources, strict=True))

    @property
    def entry_number(self) -> int:
        return max((each.compiled.entry + 1 for each in self.earlier if each.compiled), default=0)

    @property
    def history(self) -> dict[str, set[Any]]:
        return self.site.histories.setdefault(self.compiler, {}).setdefault(self.family.kin, {})

    def reuse_or_skip(self) -> CacheEntry | None:
        self.family = recompile_keys.family_of(self.function, self.inputs, self.is_root)
        if version := self.diagnose():
            return version
        self.forget_the_dead()
        key = self.family.key, self.switches
        own = [version for version in self.earlier if (version.family, version.switches) == key]
        if len(self.earlier) >= config.recompile_limit * FAMILIES_PER_SITE:
            self.family = recompile_keys.Family([])
            return self.reach_limit(self.earlier)
        if len(own) >= config.recompile_limit:
            return self.reach_limit(own)
        if not self.is_requested and not screening.may_touch_tensors(self.function, self.values):
            return self.skip("it has nothing to do with tensors")
        if not self.is_requested and self.site.shared.work.is_idle:
            return self.skip("it has a graph break, and computes only on single elements")
        return None

    def forget_the_dead(self) -> None:
        """An entry outlives the module that it was made for, since it may fit the next one. It
        gives way when the site is full, unless the compiled function that made it is still in use:
        one that makes a new module on each call would never stop compiling."""
        histories = self.site.histories.get(self.compiler, {})
        for kin in [*filter(recompile_keys.has_died, histories)]:
            del histories[kin]
        if len(self.earlier) >= config.recompile_limit * FAMILIES_PER_SITE:
            abandoned = (each for each in self.earlier if each.requester() is None)
            if oldest := next(
                (each for each in abandoned if recompile_keys.has_died(each.family)), None
            ):
                self.site.drop(oldest)
                self.earlier.remove(oldest)

    def diagnose(self) -> CacheEntry | None:
        """Record why the nearest entry missed. One may fit after all, if another thread made it."""
        nearest = None
        for version in self.earlier:
            with torch._C.DisableTorchFunction():  # This goes on where the guard on modes stops.
                report = version.entry.diagnose(self.function, self.values)
            distance = version.guards.distance(report) + (version.switches != self.switches)
            if distance == 0:
                return version
            is_nearer = nearest is None or distance <= nearest[0]
            if version.compiled and version.kin == self.family.kin and is_nearer:
                nearest = distance, version.compiled.entry, version, report
        if nearest:
            _, number, version, report = nearest
            with torch._C.DisableTorchFunction():
                failures = (*self.switched_since(version), *version.guards.failures(report))
            self.causes = tuple(dict.fromkeys(failure.subject for failure in failures))
            events.emit(Recompiled(self.site.name, number, failures, self.site.unique_name))
        return None

    def switched_since(self, version: CacheEntry) -> Iterator[GuardFailure]:
        for name, old, new in version.switches.differences(self.switches):
            guard = GuardRecord(
                f"{name} is {old}",
                (name,),
                self.site.location,
                False,
                origin=GuardOrigin.STATE,
                expected=old,
            )
            yield GuardFailure(guard, name, old, new)

    def reach_limit(self, versions: list[CacheEntry]) -> CacheEntry:
        """Past the limit, calls that miss run uncompiled. What they call is still compiled."""
        counts = Counter(self.causes + sum((version.causes for version in versions), ()))
        ranking = "".join(f"\n  {count} x {cause}" for cause, count in counts.most_common(10))
        subject = f"{self.site.name} ({self.site.location})"
        if self.site.location.filename.startswith(MINIDYNAMO) and self.family.members:
            subject = f"The compiled {type(self.family.members[0][0]).__name__}"
        message = (
            f"{subject} has reached config.recompile_limit "
            f"({config.recompile_limit}); calls that fit none of its compiled versions now run "
            f"uncompiled. What kept changing:{ranking}"
        )
        if self.compiler.fullgraph:
            raise GraphBreakError(f"fullgraph=True, but {message}")
        last_resort = self.give_up("it has reached config.recompile_limit")
        if self.is_requested or any(each.compiled and each.compiled.graph for each in versions):
            events.emit(Fallback(self.site.name, message))
            fallbacks.warn(message, RecompileLimitWarning)
        return last_resort

    def skip(self, reason: str) -> CacheEntry:
        """Leave uncompiled the calls that meet the same obstacles, or else have the same types."""
        events.emit(FrameSkipped(self.site.name, reason, self.site.unique_name))
        checks = [has_type(source, type(real)) for real, source in self.inputs]
        return self.install(GuardProgram(self.obstacles or self.guards_of(checks)), reason=reason)

    def give_up(self, reason: str) -> CacheEntry:
        """Leave uncompiled every call of this family that no other entry fits."""
        guards = GuardProgram(self.guards_of(self.family.checks()))
        return self.install(guards, reason=reason, is_last_resort=True)

    def guards_of(self, checks: list[Check]) -> list[Guard]:
        return [Guard(check, self.site.location, False) for check in checks]

    def install(self, guards: GuardProgram, **fields: Any) -> CacheEntry:
        rewritten = fields.get("rewritten")
        entry = guards.entry(self.compiler.key, rewritten)
        if rewritten and guards.distance(report := entry.diagnose(self.function, self.values)):
            # Another thread may have written while this one compiled. But not the same each time.
            failures = ", ".join(map(str, guards.failures(report)))
            self.history.setdefault(failures, set()).add(self.serial)
            if len(self.history[failures]) > 2:
                raise AssertionError(f"guards fail on the call that they were made for: {failures}")
        owner, family = weakref.ref(self.compiler), self.family
        version = CacheEntry(
            entry,
            guards,
            owner,
            weakref.ref(self.requester),
            family.key,
            family.kin,
            self.causes,
            self.serial,
            self.switches,
            **fields,
        )
        self.site.refresh(version)
        return version
