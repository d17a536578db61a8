"""Flatten guards into instructions for runtime/guards.c, and read back why they failed.

Sources form a tree, since most are a step from another. Equal steps become one instruction, so
a shared prefix such as `self._modules['mlp']` is loaded once. Dynamo: `GuardManager`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minidynamo import _runtime
from minidynamo.events.tracing import GuardFailure, GuardRecord
from minidynamo.guards.checks import Distinct, Equal, Guard, Same
from minidynamo.guards.sources import Known, Source, TypeOf


class GuardProgram:
    """Guards in the order in which the tracer needed them: a type before what lies behind it."""

    def __init__(self, guards: Iterable[Guard], outputs: Sequence[Source] = ()) -> None:
        self.instructions: list[tuple[str, tuple[int, ...], Any]] = []
        self.guards: dict[int, Guard] = {}
        self.registers: dict[Source, int] = {}
        self._numbers: dict[object, int] = {}
        for guard in without_implied(list(guards)):
            check = guard.check
            number = self.add(check.operation, check.sources, check.constant)
            self.guards.setdefault(number, guard)
        self.outputs = tuple(map(self.load, outputs))
        self._numbers.clear()
        self._weak = [target for name, _, target in self.instructions if name == "weak"]

    def add(self, operation: str, sources: Iterable[Source], constant: Any) -> int:
        operands = tuple(map(self.load, sources))
        key = (operation, operands, (constant,) if type(constant) in (str, int) else id(constant))
        if key not in self._numbers:
            self._numbers[key] = len(self.instructions)
            self.instructions.append((operation, operands, constant))
        return self._numbers[key]

    def load(self, source: Source) -> int:
        if source not in self.registers:
            self.registers[source] = self.add(source.operation, source.operands, source.constant)
        return self.registers[source]

    def entry(self, key: object, rewritten: Callable[..., Any] | None) -> _runtime.Entry:
        return _runtime.Entry(key, tuple(self.instructions), self.outputs, rewritten)

    def records(self) -> tuple[GuardRecord, ...]:
        return tuple(guard.record() for guard in self.guards.values())

    @property
    def is_stale(self) -> bool:
        """Whether an object that the guards name has died, so that they can never pass again."""
        return any(target() is None for target in self._weak)

    def distance(self, report: dict[int, Any]) -> int:
        """How many guards failed or could not be tried, given a report from `Entry.diagnose`."""
        failed = sum(not report.get(number) for number in self.guards)
        return failed + sum(number not in report for number in self.outputs)

    def failures(self, report: dict[int, Any]) -> list[GuardFailure]:
        found = [
            GuardFailure(guard.record(), *difference)
            for number, guard in self.guards.items()
            if report.get(number) is False
            for difference in guard.check.differences(lambda at: report[self.registers[at]])
        ]
        untried = [guard for number, guard in self.guards.items() if number not in report]
        if untried and not found:  # A load failed, and no check had said why.
            subject = untried[0].check.sources[0].name
            found.append(GuardFailure(untried[0].record(), subject, "readable", "gone"))
        return found


def without_implied(guards: list[Guard]) -> list[Guard]:
    """Drop "the key is there" where another guard says what is there."""
    pinned = set()
    for check in (guard.check for guard in guards):
        subject = check.sources[0]
        if isinstance(check, Equal) or (
            isinstance(check, Same) and isinstance(check.sources[1], Known)
        ):
            if not isinstance(subject, TypeOf):
                pinned.add(subject)
            elif check.sources[1].value is not object:  # type: ignore[attr-defined]
                pinned.add(subject.operands[0])  # MISSING is a bare `object`.
    return [
        guard
        for guard in guards
        if not (isinstance(guard.check, Distinct) and guard.check.asks_for_presence)
        or guard.check.sources[0] not in pinned
    ]
