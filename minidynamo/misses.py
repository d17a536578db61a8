"""A call that no cache entry fitted: why not, and whether to compile for it at all.

Dynamo: `cache_size.py`, and the reasons for recompiling in `guards.py`.
"""

import types
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from minidynamo import _runtime, events, fallbacks, families
from minidynamo.errors import GraphBreakError, RecompileLimitWarning
from minidynamo.events.tracing import Fallback, FrameSkipped, Recompiled
from minidynamo.guards.checks import Check, Guard, has_type
from minidynamo.guards.program import GuardProgram
from minidynamo.libraries import MINIDYNAMO
from minidynamo.rewrite.sites import Site, Version
from minidynamo.settings import config
from minidynamo.tracer.root import argument_sources

# All the families of one site together may have this many times the recompile limit.
FAMILIES_PER_SITE = 32


class Miss:
    def __init__(
        self,
        compiler: Any,
        site: Site,
        function: types.FunctionType,
        values: tuple[Any, ...],
        root_code: types.CodeType | None,
    ) -> None:
        self.compiler, self.site, self.function, self.values = compiler, site, function, values
        self.is_requested = site.is_resume_point or function.__code__ is root_code
        """False for a frame that uncompiled code merely happens to call."""
        site.set_versions([v for v in site.versions if v.owner() and not v.guards.is_stale])
        self.earlier = [version for version in site.versions if version.owner() is compiler]
        self.family = families.Family([])
        self.causes: tuple[str, ...] = ()
        self.obstacles: list[Guard] = []
        """Guards from attempts at tracing that were given up, on what made them fail."""

    @property
    def inputs(self) -> list[tuple[Any, Any]]:
        sources = argument_sources(self.site.program, self.site.point)
        return list(zip(self.values, sources, strict=True))

    @property
    def history(self) -> dict[str, set[Any]]:
        return self.site.histories.setdefault(self.compiler, {}).setdefault(self.family.kin, {})

    def settle_without_compiling(self) -> _runtime.Entry | None:
        self.family = families.family_of(self.function, self.inputs)
        if entry := self.diagnose():
            return entry
        own = [version for version in self.earlier if version.family == self.family.key]
        if len(self.earlier) >= config.recompile_limit * FAMILIES_PER_SITE:
            self.family = families.Family([])
            return self.reach_limit(self.earlier)
        if len(own) >= config.recompile_limit:
            return self.reach_limit(own)
        if not self.is_requested and not families.may_touch_tensors(self.function, self.values):
            return self.skip("it has nothing to do with tensors")
        return None

    def diagnose(self) -> _runtime.Entry | None:
        """Record why the nearest entry missed. One may fit after all, if another thread made it."""
        nearest = None
        for number, version in enumerate(self.earlier):
            with torch._C.DisableTorchFunction():  # This goes on where the guard on modes stops.
                report = version.entry.diagnose(self.function, self.values)
            distance = version.guards.distance(report)
            if distance == 0:
                return version.entry
            is_comparable = version.kin == self.family.kin and version.is_compiled
            if is_comparable and (nearest is None or distance <= nearest[0]):
                nearest = distance, number, version, report
        if nearest:
            _, number, version, report = nearest
            with torch._C.DisableTorchFunction():
                failures = tuple(version.guards.failures(report))
            self.causes = tuple(dict.fromkeys(failure.subject for failure in failures))
            events.emit(Recompiled(self.site.name, number, failures))
        return None

    def reach_limit(self, versions: list[Version]) -> _runtime.Entry:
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
        entry = self.give_up()
        if self.is_requested or any(version.has_graph for version in versions):
            events.emit(Fallback(self.site.name, message))
            fallbacks.warn(message, RecompileLimitWarning)
        return entry

    def skip(self, reason: str) -> _runtime.Entry:
        """Leave uncompiled the calls that meet the same obstacles, or else have the same types."""
        events.emit(FrameSkipped(self.site.name, reason))
        checks = [has_type(source, type(real)) for real, source in self.inputs]
        return self.install(GuardProgram(self.obstacles or self.guards_of(checks)), None)

    def give_up(self) -> _runtime.Entry:
        """Leave uncompiled every call of this family that no other entry fits."""
        guards = GuardProgram(self.guards_of(self.family.checks()))
        return self.install(guards, None, is_last_resort=True)

    def guards_of(self, checks: list[Check]) -> list[Guard]:
        return [Guard(check, self.site.location, False) for check in checks]

    def install(
        self, guards: GuardProgram, rewritten: Callable[..., Any] | None, **flags: bool
    ) -> _runtime.Entry:
        entry = guards.entry(self.compiler.key, rewritten)
        if rewritten and guards.distance(report := entry.diagnose(self.function, self.values)):
            failures = ", ".join(map(str, guards.failures(report)))
            raise AssertionError(f"guards fail on the call that they were made for: {failures}")
        owner, family, is_compiled = weakref.ref(self.compiler), self.family, bool(rewritten)
        version = Version(
            entry, guards, owner, family.key, family.kin, self.causes, is_compiled, **flags
        )
        self.site.set_versions([*self.site.versions, version])
        return entry
